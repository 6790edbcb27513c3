"""cuBLASLt's first heuristics for a problem, each as a launch."""

import ctypes
import functools
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_void_p

from gemmery.bench.workload import Workload
from gemmery.contracts.device import Device
from gemmery.contracts.operation import Launch
from gemmery.operations.gemm.baselines import cublas
from gemmery.operations.gemm.baselines.cublas import ONE, WORKSPACE_BYTES, ZERO, check

_REAL_32F = 0
_TRANSPOSE_ATTRIBUTES = (3, 4)
_WORKSPACE_PREFERENCE = 1


class _Heuristic(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("state", c_int),
        ("waves", ctypes.c_float),
        ("reserved", c_int * 4),
    )


def _create(function: str, *arguments: object) -> c_void_p:
    handle = c_void_p()
    check(cublas.library("cublasLt")[f"cublasLt{function}"](byref(handle), *arguments))
    return handle


@functools.cache
def _handle_and_workspace(device: Device) -> tuple[c_void_p, c_void_p]:
    return _create("Create"), c_void_p(device.allocate(WORKSPACE_BYTES))


def heuristic_launches(workload: Workload, count: int) -> list[Launch]:
    lt, case = cublas.library("cublasLt"), workload.case
    handle, workspace = _handle_and_workspace(workload.device)

    def layout(rows: int, columns: int, leading: int) -> c_void_p:
        sizes = c_uint64(rows), c_uint64(columns), c_int64(leading)
        return _create("MatrixLayoutCreate", cublas.DATA_TYPES[case.dtype], *sizes)

    matmul = _create("MatmulDescCreate", cublas.COMPUTE_32F, _REAL_32F)
    inputs = []
    shapes = (case.n, case.k), (case.k, case.m)
    for attribute, (transpose, leading), (rows, columns) in zip(
        _TRANSPOSE_ATTRIBUTES, cublas.column_major_form(case), shapes, strict=True
    ):
        check(
            lt.cublasLtMatmulDescSetAttribute(
                matmul, attribute, byref(c_int(transpose)), c_size_t(4)
            )
        )
        inputs.append(
            layout(columns, rows, leading) if transpose else layout(rows, columns, leading)
        )
    output = layout(case.n, case.m, case.n)
    preference = _create("MatmulPreferenceCreate")
    limit = c_uint64(WORKSPACE_BYTES)
    check(
        lt.cublasLtMatmulPreferenceSetAttribute(
            preference, _WORKSPACE_PREFERENCE, byref(limit), c_size_t(8)
        )
    )
    heuristics, found = (_Heuristic * count)(), c_int()
    check(
        lt.cublasLtMatmulAlgoGetHeuristic(
            handle, matmul, *inputs, output, output, preference, count, heuristics, byref(found)
        )
    )

    def launch(heuristic: _Heuristic, index: int) -> None:
        a, b, c = (c_void_p(view.address) for view in workload.sets[index])
        status = lt.cublasLtMatmul(
            handle, matmul, byref(ONE), b, inputs[0], a, inputs[1],
            byref(ZERO), c, output, c, output, byref(heuristic),
            workspace, c_size_t(WORKSPACE_BYTES), c_void_p(workload.device.stream),
        )  # fmt: skip
        check(status)

    return [functools.partial(launch, heuristic) for heuristic in heuristics[: found.value]]
