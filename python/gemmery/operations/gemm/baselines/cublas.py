"""cuBLAS as the GEMM baseline, loaded at run time."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_size_t, c_void_p

from gemmery.contracts.cases import Case
from gemmery.contracts.device import Device
from gemmery.contracts.operation import Launch
from gemmery.runtime import DeviceError

DATA_TYPES = {"fp32": 0, "fp16": 2, "bf16": 14}  # cudaDataType
COMPUTE_32F = 68
WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper, and PyTorch gives it there
ONE, ZERO = c_float(1), c_float(0)
_DEFAULT_ALGORITHM = -1


@functools.cache
def library(stem: str = "cublas") -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib(stem).abs_path)


def check(status: int) -> None:
    if status:
        raise DeviceError(f"cublas: status {status}")


@functools.cache
def name() -> str:
    from cuda.pathfinder import DynamicLibNotFoundError

    try:
        cublas = library()
    except DynamicLibNotFoundError:
        return ""
    version = [c_int() for _ in range(3)]
    for index, part in enumerate(version):
        check(cublas.cublasGetProperty(index, byref(part)))
    return "cuBLAS " + ".".join(str(part.value) for part in version)


@functools.cache
def _handle(device: Device) -> c_void_p:
    handle = c_void_p()
    check(library().cublasCreate_v2(byref(handle)))
    check(library().cublasSetStream_v2(handle, c_void_p(device.stream)))
    workspace = c_void_p(device.allocate(WORKSPACE_BYTES))
    check(library().cublasSetWorkspace_v2(handle, workspace, c_size_t(WORKSPACE_BYTES)))
    return handle


def column_major_form(case: Case) -> tuple[tuple[int, int], tuple[int, int]]:
    """cuBLAS computes C transposed, as B' A'. Gives (transpose, leading dimension) of B and A."""
    return (
        (0, case.n) if case.layout[1] == "r" else (1, case.k),
        (0, case.k) if case.layout[0] == "r" else (1, case.m),
    )


def gemm(device: Device, case: Case, sets: Sequence[Sequence[int]]) -> Launch:
    handle, dtype = _handle(device), DATA_TYPES[case.dtype]
    (transpose_b, ldb), (transpose_a, lda) = column_major_form(case)

    def launch(index: int) -> None:
        a, b, c = map(c_void_p, sets[index])
        status = library().cublasGemmEx(
            handle, transpose_b, transpose_a, case.n, case.m, case.k,
            byref(ONE), b, dtype, ldb, a, dtype, lda,
            byref(ZERO), c, dtype, case.n, COMPUTE_32F, _DEFAULT_ALGORITHM,
        )  # fmt: skip
        check(status)

    return launch
