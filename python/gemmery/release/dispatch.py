"""The source of a release's dispatch tables. dispatch.hpp explains how they are used."""

import ctypes
import math
from collections.abc import Sequence

from gemmery.model.cases import Case
from gemmery.model.signature import Call
from gemmery.release.rendering import render
from gemmery.release.selection import Table, Timing
from gemmery.runtime.abi import View


def _call_on(table: Table, case: Case) -> Call:
    signature = table.operation.signature
    return signature.call(case, [operand.view(0) for operand in signature.operands(case)])


def call_views(table: Table, case: Case) -> Sequence[View]:
    """The operands of a call on that problem, dense and at the address 0."""
    return _call_on(table, case)[0]


def setting_of(table: Table, case: Case) -> int:
    """What dispatch reads from the call's arguments, such as a layer's activation."""
    offset, arguments = table.operation.signature.setting_offset, _call_on(table, case)[1]
    return ctypes.c_uint32.from_buffer(arguments, offset).value if offset and arguments else 0


def _key(table: Table, case: Case) -> str:
    """As `DispatchTable::key_of` reads it from a call."""
    views, fingerprint = call_views(table, case), setting_of(table, case)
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
