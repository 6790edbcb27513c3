"""Turns a compiler's refusal for lack of a resource into a library that declines every call.

The source is still read, so the library has its true dependencies and is cached like any other.
"""

import re

_MACRO = "GEMMERY_DECLINED"  # a header that tests this can be built to decline
_REFUSALS = (
    # ptxas then assembles only the header's empty kernel.
    (
        r"uses too much shared data \((0x\w+) bytes, (0x\w+) max\)",
        ("-Xptxas=--entry=gemmery_nothing",),
    ),
    (r"local memory \((\d+)\) exceeds limit \((\d+)\)", ()),
)


def declining_stub(header: str, log: str) -> tuple[str, tuple[str, ...]] | None:
    """The text and the further flags to compile with, if the log has such a refusal."""
    for pattern, flags in _REFUSALS if _MACRO in header else ():
        if found := re.search(pattern, log):
            needed, most = (int(number, 0) for number in found.groups())
            why = f"shared_memory: its static arrays need {needed} bytes, and the most is {most}"
            return f'#define {_MACRO} "{why}"\n{header}', flags
    return None
