"""The source of a release's dispatch tables. dispatch.hpp explains how they are used."""

import ctypes
import json
import math
from collections.abc import Iterator, Sequence

from gemmery.contracts.cases import Case
from gemmery.contracts.limits import Limits
from gemmery.release.contents import render
from gemmery.release.selection import Table
from gemmery.runtime.abi import AXES_IN_A_STRUCT, View
from gemmery.runtime.dtypes import DTYPES


def as_dispatch_sees(table: Table, case: Case) -> tuple[Sequence[View], int]:
    """A case's operands, dense and at address 0, and its setting, such as an activation."""
    signature = table.operation.signature
    views, arguments = signature.call(case, [each.view(0) for each in signature.operands(case)])
    offset = signature.setting_offset
    setting = ctypes.c_uint32.from_buffer(arguments, offset).value if offset and arguments else 0
    return views, setting


def _key(table: Table, case: Case) -> str:
    """The C++ initialiser of the `Key` that `DispatchTable::key_of` would read from this call."""
    views, fingerprint = as_dispatch_sees(table, case)
    signature = table.operation.signature
    call = signature.call(case, [each.view(0) for each in signature.operands(case)])
    sizes = [source.read(call) for source in signature.size_sources]
    for extent in (extent for view in views for extent in view.shape[:AXES_IN_A_STRUCT]):
        fingerprint = (fingerprint * 0x100000001B3 + extent + 1) % 2**64
    logs = ", ".join(f"{math.log(size + 8):.4f}f" for size in sizes)
    return f"{{{{{', '.join(map(str, sizes))}}}, {{{logs}}}, {fingerprint}u}}"


def _log_ratios(table: Table, case: Case) -> str:
    return "".join("NAN, " if x is None else f"{x:.4f}f, " for x in table.log_ratios(case))


def _checks(table: Table, limits: Limits) -> Iterator[str]:
    """The calls of limits.hpp that hold a kernel to its limits."""
    signature, case = table.operation.signature, next(iter(table.timings))
    for (name, most), at in zip(limits.sizes.items(), signature.size_sources, strict=False):
        least = int(name in limits.positive)
        yield f'check_size(call, {{"{name}", {at.as_cpp}, {least}, {most}}})'
    views, arguments = signature.call(case, [each.view(0) for each in signature.operands(case)])
    most_rank = max(AXES_IN_A_STRUCT, *(len(view.shape) for view in views))
    yield f"check_elements(call, {limits.elements}, {most_rank})"
    for scalar in (each for each in signature.scalars if each.name in limits.scalars):
        allowed, name = limits.scalars[scalar.name], scalar.name
        is_unsigned = not scalar.is_float and scalar.bounds[1] >= 2**63
        number = "uint64_t" if is_unsigned else DTYPES[scalar.dtype].storage
        ends = (
            (">=", None if is_unsigned and not allowed.least else allowed.least),
            ("<=", allowed.most),
        )
        # A long double holds every int64, and the cast rounds a float as the caller's was rounded.
        inside = " && ".join(f"x {op} {number}({_real(x)})" for op, x in ends if x is not None)
        test = " || ".join(
            [f"({inside or 'true'})", *(f"x == {number}({_real(x)})" for x in allowed.others)]
        )
        yield (
            f'check_scalar<{number}>(call, "{name}", {getattr(type(arguments), name).offset}, '
            f"{json.dumps(str(allowed))}, []({number} x) {{ return {test}; }})"
        )


def _real(value: float) -> str:
    return repr(value) if isinstance(value, float) else f"{int(value)}.0L"


def dispatch_source(tables: Sequence[Table], kernels: Sequence[str]) -> str:
    """The C++ source that a release links with its kernels: their tables and their limits."""
    checks = {name: [*_checks(t, its)] for t in tables for name, its in sorted(t.limits.items())}
    return render(
        "dispatch.cpp",
        kernels=kernels,
        tables=tables,
        checks=checks,
        key=_key,
        log_ratios=_log_ratios,
    )
