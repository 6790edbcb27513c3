"""hipBLASLt's first heuristic for a product, which is what PyTorch runs on AMD's Instinct GPUs."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path

from gemmery.contracts.device import Device
from gemmery.operations.gemm.baselines.cublas import ONE, ZERO
from gemmery.runtime import DeviceError

OP_N = 111  # and HIPBLAS_OP_T is the next
COMPUTE_32F = 2
WORKSPACE_BYTES = 76 << 20  # what PyTorch gives it
_REAL_32F = 0
_TRANSPOSE_ATTRIBUTES = (0, 1)
_WORKSPACE_PREFERENCE = 1
_HEURISTIC_WORDS = 32  # more than any version's result takes; each begins with the algorithm


@dataclass(frozen=True)
class Matrix:
    """A column-major operand, with its rows and columns after any transpose."""

    rows: int
    columns: int
    transposed: int
    leading_dimension: int


class HipblasLt:
    def __init__(self, path: Path, device: Device) -> None:
        self._library = ctypes.CDLL(str(path))
        self._handle = self._create("Create")
        self._stream = c_void_p(device.stream)
        self._workspace = c_void_p(device.allocate(WORKSPACE_BYTES))
        self._preference = self._create("MatmulPreferenceCreate")
        limit = byref(c_uint64(WORKSPACE_BYTES)), c_size_t(8)
        self._call("MatmulPreferenceSetAttribute", self._preference, _WORKSPACE_PREFERENCE, *limit)
        self.product = functools.cache(self._product)  # so its descriptors are made only once

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"hipblasLt{function}")(*arguments):
            raise DeviceError(f"hipblaslt: status {status} from {function}")

    def _create(self, function: str, *arguments: object) -> c_void_p:
        created = c_void_p()
        self._call(function, byref(created), *arguments)
        return created

    def _layout(self, dtype: int, matrix: Matrix) -> c_void_p:
        stored = (matrix.rows, matrix.columns)[:: -1 if matrix.transposed else 1]
        sizes = *map(c_uint64, stored), c_int64(matrix.leading_dimension)
        return self._create("MatrixLayoutCreate", dtype, *sizes)

    def _product(self, dtype: int, a: Matrix, b: Matrix) -> Callable[[int, int, int], None] | None:
        """A function of the three operands' addresses, or None if hipBLASLt has no algorithm."""
        matmul = self._create("MatmulDescCreate", COMPUTE_32F, _REAL_32F)
        for attribute, matrix in zip(_TRANSPOSE_ATTRIBUTES, (a, b), strict=True):
            operation = byref(c_int(OP_N + matrix.transposed)), c_size_t(4)
            self._call("MatmulDescSetAttribute", matmul, attribute, *operation)
        c = Matrix(a.rows, b.columns, 0, a.rows)
        a_layout, b_layout, c_layout = (self._layout(dtype, matrix) for matrix in (a, b, c))
        heuristic, found = (c_uint64 * _HEURISTIC_WORDS)(), c_int()
        failed = self._library.hipblasLtMatmulAlgoGetHeuristic(
            self._handle, matmul, a_layout, b_layout, c_layout, c_layout, self._preference,
            1, heuristic, byref(found),
        )  # fmt: skip
        if failed or not found.value:
            return None

        def multiply(a: int, b: int, c: int) -> None:
            self._call(
                "Matmul", self._handle, matmul, byref(ONE), c_void_p(a), a_layout,
                c_void_p(b), b_layout, byref(ZERO), c_void_p(c), c_layout, c_void_p(c), c_layout,
                heuristic, self._workspace, c_size_t(WORKSPACE_BYTES), self._stream,
            )  # fmt: skip

        return multiply
