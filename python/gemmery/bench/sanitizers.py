"""Runs kernels that were built with -fsanitize, and reads a sanitizer's report."""

import ctypes
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gemmery.bench.verification.buffers import GUARD_BYTES
from gemmery.contracts.operation import Launch
from gemmery.runtime import GemmeryError
from gemmery.runtime.abi import Binary
from gemmery.runtime.dependencies import missing_sanitizer
from gemmery.runtime.elf import read_library
from gemmery.runtime.libtorch import load_pytorch, pytorch_requirement
from gemmery.toolchains.inputs import libraries_of

# Python leaks at exit, every kernel has its own copy of each global, and CUDA maps memory into
# the shadow gap. The user's own options come later, and so override these.
_OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:detect_odr_violation=0:protect_shadow_gap=0"
    ":allocator_may_return_null=1",
    "UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1:print_summary=1",
}
_POISON, _UNPOISON = (
    getattr(ctypes.CDLL(None), f"__asan_{verb}_memory_region", None)
    for verb in ("poison", "unpoison")
)
_FRAME = re.compile(r"^ +#\d+ 0x\w+ in (.+) (/.+?:\d+)(:\d+)?$", re.MULTILINE)


class NeedsRestart(GemmeryError):
    """A library can be loaded only in a process that starts with these environment variables."""

    def __init__(self, environment: dict[str, str]) -> None:
        super().__init__(f"the library's sanitizer did not start, with {environment}")
        self.environment = environment


def open_binary(library: Path) -> Binary:
    """Load a kernel's library. Raise NeedsRestart if its sanitizer needs set-up."""
    options = {name: f"{ours}:{os.getenv(name, '')}" for name, ours in _OPTIONS.items()}
    try:
        elf = read_library(content := library.read_bytes())
    except (OSError, ValueError):
        return Binary(str(library))  # which reports the damage
    if name := missing_sanitizer(elf):
        runtime = next((path for path in libraries_of(library) if Path(path).name == name), name)
        # The sanitizer intercepts C++ exceptions, so their runtime must be there from the start.
        preloaded = f"{runtime} libstdc++.so.6 {os.getenv('LD_PRELOAD', '')}".strip()
        raise NeedsRestart(options | {"LD_PRELOAD": preloaded})
    if any("ubsan" in name for name in elf.needed) and not _has_options("UBSAN_OPTIONS"):
        raise NeedsRestart(options)
    if pytorch := pytorch_requirement(elf, content):
        load_pytorch(library, pytorch)
    return Binary(str(library))


def _has_options(variable: str) -> bool:
    return os.getenv(variable, "").startswith(_OPTIONS[variable])


def fenced(launch: Launch, operands: Sequence[Sequence[tuple[int, int]]]) -> Launch:
    """Make AddressSanitizer, if it is loaded, report a launch's accesses to the guard bands.

    `operands` holds each launch's addresses and sizes. The bands lie inside larger allocations, so
    the sanitizer does not know of them.
    """
    if _POISON is None:
        return launch

    def mark(function: Any, index: int) -> None:
        for address, size in operands[index]:
            for band in (address - GUARD_BYTES, address + size):
                function(ctypes.c_void_p(band), ctypes.c_size_t(GUARD_BYTES))

    def fenced_launch(index: int) -> None:
        mark(_POISON, index)
        try:
            launch(index)
        finally:
            mark(_UNPOISON, index)

    return fenced_launch


def summary_of(output: str) -> str | None:
    """Condense a sanitizer's report to its finding and the innermost frame of the kernel."""
    if not (summary := re.search(r"SUMMARY: (\w+Sanitizer: \S+)", output)):
        return None
    access = re.search(r"(READ|WRITE)( of size \d+| memory access)|(?<=runtime error: ).*", output)
    stack = output[max(output.find(" #0 "), 0) :].partition("\n\n")[0]
    frames = [
        f"{function.partition('(')[0]:.80} at {place}"
        for function, place, _ in _FRAME.findall(f" {stack}")
        if "sanitizer" not in place
    ]
    finding = summary[1].replace("use-after-poison", "access outside an operand")
    finding += f" ({access[0]})" if access else ""
    return " in ".join([finding, *frames[:1]])
