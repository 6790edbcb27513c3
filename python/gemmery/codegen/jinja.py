"""Jinja2, set up for C++."""

import functools
import json
from pathlib import Path

import jinja2

TEMPLATES = Path(__file__).parent / "templates"


@functools.cache
def environment(*folders: Path) -> jinja2.Environment:
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*folders, TEMPLATES]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    jinja.filters["cpp"] = json.dumps  # its strings, numbers and booleans are C++ literals too
    jinja.filters["title_case"] = lambda words: "".join(map(str.capitalize, words.split("_")))
    return jinja
