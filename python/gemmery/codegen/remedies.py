"""Flags with which a user's source is compiled again, after an error that they may cure."""

import re
from collections.abc import Sequence
from itertools import chain

from gemmery.toolchains.pytorch import ALL_OF_PYTORCH, NO_HALF_OPERATORS

_EXTENSION = "\n// This is a PyTorch extension.\n"
_JOINED = "GEMMERY_JOINED"
# Each remedy has a text that marks the headers that it suits, a pattern in the log, and its flags.
_REMEDIES = (
    # Device code calls into another source, so all the GPU's sources become one.
    (
        f"defined({_JOINED})",
        r"Unresolved extern function|undefined (\w+ )?symbol: |treated as a static definition",
        (f"-D{_JOINED}",),
    ),
    # The extension's own build script allows the operators of half types.
    (
        _EXTENSION,
        r"error: (no operator|no suitable|no viable|invalid operands to binary expression)",
        tuple(f"-U{macro}" for macro in chain(*NO_HALF_OPERATORS.values())),
    ),
    (_EXTENSION, r"(?<!collect2): (fatal )?error: (?!static.assert|#error)", (ALL_OF_PYTORCH,)),
)


def has_lean_headers(header: str, flags: Sequence[str]) -> bool:
    return _EXTENSION in header and ALL_OF_PYTORCH not in flags


def remedy_for(header: str, flags: Sequence[str], log: str) -> tuple[str, ...]:
    """Return the flags of the first remedy that suits the log and has not been tried, if any."""
    for mark, pattern, added in _REMEDIES:
        if mark in header and not set(added) <= set(flags) and re.search(pattern, log):
            return added
    return ()
