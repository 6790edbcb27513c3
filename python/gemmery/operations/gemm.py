"""C = A B."""

from __future__ import annotations

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gemmery.errors import BuildError
from gemmery.operations import cublas
from gemmery.operations.operation import Case, Launch, Operand, Operation, Tolerance

if TYPE_CHECKING:
    from gemmery.bench.devices.device import Device

_HALF_A_LAST_PLACE = {"fp16": 2**-11, "bf16": 2**-8}
_SAMPLED_ROWS = 4
_SLAB_ELEMENTS = 1 << 20


class Gemm(Operation):
    name = "gemm"
    dtypes = ("fp16", "bf16")
    layouts = ("rcr", "rrr", "crr", "ccr")

    def operands(self, case: Case) -> tuple[Operand, ...]:
        return (
            Operand("A", case.dtype, (case.m, case.k), case.layout[0] == "r"),
            Operand("B", case.dtype, (case.k, case.n), case.layout[1] == "r"),
            Operand("C", case.dtype, (case.m, case.n)),
        )

    def flops(self, case: Case) -> int:
        return 2 * case.m * case.n * case.k

    def reference(self, inputs: Sequence[NDArray[Any]]) -> NDArray[np.float64]:
        a, b = inputs
        product: NDArray[np.float64] = a.astype(np.float64) @ b.astype(np.float64)
        return product

    def tolerance(self, case: Case) -> Tolerance:
        """One rounding to the output type, plus the error of summing in fp32.

        Tensor cores truncate, so each of the K / 16 additions may lose a last place in the same
        direction, of a sum that stays within about four times its typical size, sqrt(K).
        """
        return Tolerance(
            _HALF_A_LAST_PLACE[case.dtype], 2**-23 * (case.k / 4 + 64) * math.sqrt(case.k)
        )

    def write_reference(self, device: Device, case: Case, inputs: Sequence[int], to: int) -> None:
        if device.kind == "cpu":
            super().write_reference(device, case, inputs, to)
            return
        a, b, _ = self.operands(case)
        device.multiply_plainly(a.view(inputs[0]), b.view(inputs[1]), to)
        self._check_sampled_rows(device, case, inputs, to)

    def _check_sampled_rows(
        self, device: Device, case: Case, inputs: Sequence[int], to: int
    ) -> None:
        a, b = self.download_inputs(device, case, inputs)
        rows = sorted(
            {0, case.m - 1, *np.random.default_rng(0).integers(case.m, size=_SAMPLED_ROWS - 2)}
        )
        left = a[rows].astype(np.float64)
        width = max(_SLAB_ELEMENTS // case.k, 1)

        def slab(first: int) -> Any:
            return np.einsum("ik,kj->ij", left, b[:, first : first + width].astype(np.float64))

        with ThreadPoolExecutor() as pool:
            expected = np.hstack(list(pool.map(slab, range(0, case.n, width))))
        found = [device.download(to + 4 * int(row) * case.n, case.n, "fp32") for row in rows]
        if not np.allclose(found, expected, rtol=2**-23, atol=2**-19 * math.sqrt(case.k)):
            raise BuildError(f"the device's reference for {case} disagrees with NumPy's")

    def baseline_name(self, kind: str) -> str:
        if kind == "cpu":
            blas = np.show_config(mode="dicts")["Build Dependencies"]["blas"]
            return f"NumPy {np.__version__} fp32 ({blas['name']} {blas.get('version', '')})"
        return cublas.name()

    def baseline(self, device: Device, case: Case, sets: Sequence[Sequence[int]]) -> Launch:
        if device.kind != "cpu":
            return cublas.gemm(device, case, sets)
        # BLAS has no 16-bit GEMM, so it gets fp32 copies, made outside the time.
        a, b = self.download_inputs(device, case, sets[0][:2])
        copies = [
            (a.astype(np.float32), b.astype(np.float32), np.ones((case.m, case.n), np.float32))
            for _ in sets
        ]
        return lambda index: np.matmul(*copies[index])


GEMM = Gemm()
