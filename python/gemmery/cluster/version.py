"""The check that a worker runs the same Gemmery as the build.

`run_if_same` keeps its name and arguments, so that any version can refuse any other.
"""

import functools
import pickle
import sys
from typing import Any

import gemmery
from gemmery.errors import BuildError
from gemmery.files import digest
from gemmery.locations import PACKAGE

_NOT_RUN_BY_WORKERS = ("codegen", "data", "report")


class Refused(BuildError):
    """This build may not use the worker."""


@functools.cache
def version() -> str:
    """Describe this Gemmery, with a hash of its source since checkouts may share a version."""
    paths = [
        path
        for path in sorted(PACKAGE.rglob("*.py"))
        if path.relative_to(PACKAGE).parts[0] not in _NOT_RUN_BY_WORKERS
    ]
    code = digest([path.read_text(encoding="utf-8") for path in paths])[:8]
    python = f"{sys.version_info.major}.{sys.version_info.minor}"  # pickled code depends on it
    return f"Gemmery {gemmery.__version__} ({code}) on Python {python}"


def run_if_same(expected: str, call: bytes) -> Any:
    if version() != expected:
        raise Refused(f"it has {version()}, and this build has {expected}")
    function, arguments = pickle.loads(call)
    return function(*arguments)
