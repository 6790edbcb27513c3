"""The GEMM baseline on AMD, loaded at run time: hipBLASLt, or else hipBLAS, as in PyTorch."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_void_p
from pathlib import Path

from gemmery.contracts.cases import Case
from gemmery.contracts.device import Device
from gemmery.contracts.operation import Launch
from gemmery.locations import rocm_roots
from gemmery.operations.gemm.baselines.cublas import DATA_TYPES, ONE, ZERO, column_major_form
from gemmery.operations.gemm.baselines.hipblaslt import COMPUTE_32F, OP_N, HipblasLt, Matrix
from gemmery.runtime import DeviceError

_DEFAULT_ALGORITHM = 160


def _path(library: str) -> Path | None:
    paths = (root / f"lib/lib{library.lower()}.so" for root in rocm_roots())
    return next((path.resolve() for path in paths if path.exists()), None)


def name() -> str:
    """The library's name and version, from its file name, since asking it needs a device."""
    for library in ("hipBLASLt", "hipBLAS"):
        if path := _path(library):
            return f"{library} {path.name.partition('.so.')[2]}".strip()
    return ""


def _check(status: int) -> None:
    if status:
        raise DeviceError(f"hipblas: status {status}")


@functools.cache
def _open(device: Device) -> tuple[ctypes.CDLL, c_void_p]:
    if not (path := _path("hipBLAS")):
        raise DeviceError("hipblaslt: it has no algorithm for this problem, and hipBLAS is absent")
    library, handle = ctypes.CDLL(str(path)), c_void_p()
    _check(library.hipblasCreate(byref(handle)))
    _check(library.hipblasSetStream(handle, c_void_p(device.stream)))
    return library, handle


@functools.cache
def _open_lt(device: Device) -> HipblasLt | None:
    path = _path("hipBLASLt")
    return HipblasLt(path, device) if path else None


def gemm(device: Device, case: Case, sets: Sequence[Sequence[int]]) -> Launch:
    b_form, a_form = column_major_form(case)
    b, a = Matrix(case.n, case.k, *b_form), Matrix(case.k, case.m, *a_form)
    if (lt := _open_lt(device)) and (multiply := lt.product(DATA_TYPES[case.dtype], b, a)):
        return lambda index: multiply(sets[index][1], sets[index][0], sets[index][2])
    return _gemm_ex(device, case, sets)


def _gemm_ex(device: Device, case: Case, sets: Sequence[Sequence[int]]) -> Launch:
    library, handle = _open(device)
    # The form that takes a hipDataType, whose codes are CUDA's, has the suffix until ROCm 7.
    function = getattr(library, "hipblasGemmEx_v2", None) or library.hipblasGemmEx
    dtype = DATA_TYPES[case.dtype]
    (transpose_b, ldb), (transpose_a, lda) = column_major_form(case)

    def launch(index: int) -> None:
        a, b, c = map(c_void_p, sets[index])
        status = function(
            handle, OP_N + transpose_b, OP_N + transpose_a, case.n, case.m, case.k,
            byref(ONE), b, dtype, ldb, a, dtype, lda,
            byref(ZERO), c, dtype, case.n, COMPUTE_32F, _DEFAULT_ALGORITHM,
        )  # fmt: skip
        _check(status)

    return launch
