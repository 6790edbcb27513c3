"""Turns a compiler's out-of-resources error into a stub library that declines every call.

The stub still includes the source, so it has the same dependencies and is cached as usual.
"""

import re

_MACRO = "GEMMERY_DECLINED"  # a header that tests this can be built to decline
_REFUSALS = (
    # ptxas then assembles only the header's empty kernel.
    (
        r"uses too much shared data \((0x\w+) bytes, (0x\w+) max\)",
        ("-Xptxas=--entry=_Z15gemmery_nothingILi0EEvv",),
    ),
    (r"local memory \((\d+)\) exceeds limit \((\d+)\)", ()),
)


def declining_stub(header: str, log: str) -> tuple[str, tuple[str, ...]] | None:
    """Return the stub's source and extra flags, or None if the log has no such error."""
    for pattern, flags in _REFUSALS if _MACRO in header else ():
        if found := re.search(pattern, log):
            needed, most = (int(number, 0) for number in found.groups())
            why = f"shared_memory: its static arrays need {needed} bytes, and the most is {most}"
            return f'#define {_MACRO} "{why}"\n{header}', flags
    return None
