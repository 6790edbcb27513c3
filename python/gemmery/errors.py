"""The pipeline's errors. Each is shown as one message, with no traceback."""

import difflib
from collections.abc import Iterable

from gemmery.runtime.errors import GemmeryError


class InputError(GemmeryError):
    """A mistake in a sweep, a problem list or a variable."""


class NoKernels(InputError):
    """A sweep that has no kernel for the arch."""


class BuildError(GemmeryError):
    """Something that the build needs is missing or unfit."""


class Interrupted(GemmeryError):
    """The build was told to stop."""

    def __init__(self) -> None:
        super().__init__("interrupted; the next run goes on from here")


def unknown(what: str, given: object, allowed: Iterable[object]) -> str:
    """Word the error for an unknown name, suggesting the closest allowed one."""
    names = [str(name) for name in allowed]
    nearest = difflib.get_close_matches(str(given).lower()[:100], names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {what} {given!r:.100}.{hint} Allowed: {', '.join(names)}"
