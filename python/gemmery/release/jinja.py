"""A release's generated text files."""

from pathlib import Path

from gemmery.codegen.jinja import environment


def render(template: str, **values: object) -> str:
    templates = environment(Path(__file__).parent / "templates")
    return templates.get_template(f"{template}.j2").render(**values)
