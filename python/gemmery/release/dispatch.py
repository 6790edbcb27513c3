"""The source of a release's dispatch tables. dispatch.hpp explains how they are used."""

import ctypes
import math
from collections.abc import Sequence

from gemmery.model.cases import Case
from gemmery.release.rendering import render
from gemmery.release.selection import Table, Timing
from gemmery.runtime.abi import View


def as_dispatch_sees(table: Table, case: Case) -> tuple[Sequence[View], int]:
    """A call's operands, dense and at the address 0, and its setting, such as an activation."""
    signature = table.operation.signature
    views, arguments = signature.call(case, [each.view(0) for each in signature.operands(case)])
    offset = signature.setting_offset
    setting = ctypes.c_uint32.from_buffer(arguments, offset).value if offset and arguments else 0
    return views, setting


def _key(table: Table, case: Case) -> str:
    """As `DispatchTable::key_of` reads it from a call."""
    views, fingerprint = as_dispatch_sees(table, case)
    sizes = [source.read(views) for source in table.operation.signature.size_sources]
    for extent in (extent for view in views for extent in view.shape):
        fingerprint = (fingerprint * 0x100000001B3 + extent + 1) % 2**64
    logs = ", ".join(f"{math.log(size + 8):.4f}f" for size in sizes)
    return f"{{{{{', '.join(map(str, sizes))}}}, {{{logs}}}, {fingerprint}u}}"


def _log_ratio(timing: Timing | None) -> str:
    return f"{math.log(timing.screen_ms / timing.cost):.4f}f" if timing else "NAN"


def dispatch_source(tables: Sequence[Table], kernels: Sequence[str]) -> str:
    """All that a release adds to its kernels."""
    return render("dispatch.cpp", kernels=kernels, tables=tables, key=_key, log_ratio=_log_ratio)
