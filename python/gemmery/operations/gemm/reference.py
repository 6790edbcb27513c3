"""The right result of one product: by NumPy in fp64, or on a GPU by the verifier's plain kernel."""

import math
import struct
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_float, c_int64, c_void_p
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gemmery.calls.gemm_abi import SCALE_BLOCK
from gemmery.calls.preshuffle import unshuffle
from gemmery.contracts.checker import OperationError
from gemmery.contracts.device import Device
from gemmery.contracts.operands import Array
from gemmery.contracts.ops import Op
from gemmery.operations.gemm.products import Product
from gemmery.operations.gemm.variant import Variant
from gemmery.runtime.abi import View
from gemmery.runtime.dtypes import DTYPES

_SAMPLED_ROWS = 4
_SLAB_ELEMENTS = 1 << 20
_WHOLE = 2**31 - 1  # the rows or columns that share a scale, where all do
_STRIDED = struct.Struct("<Q4q")  # the verifier's struct of that name
_EVERY = slice(None)


@dataclass(frozen=True)
class Reference:
    variant: Variant
    device: Device
    scalars: Mapping[str, float]
    activation: Op | None = None  # a layer's

    @property
    def on_device(self) -> bool:
        return self.device.kind != "cpu" and not (self.variant.multi_abd or self.variant.preshuffle)

    def write(self, product: Product) -> None:
        alpha, beta = self.scalars["alpha"], self.scalars["beta"]
        fused = self.variant.op, self.activation, product.bias, product.residual, product.up
        if self.on_device and not any(fused):
            self._multiply_on_device(product, product.result, alpha, beta)
            return
        result = self._multiply(product, alpha)
        if product.bias:
            result += self._widened(product.bias)
        if self.activation:
            result = self.activation.reference(result)
        if product.residual:
            result += self._widened(product.residual)
        if product.up:
            result *= self._multiply(replace(product, bs=[product.up]), alpha)
        if self.variant.op:
            result = self._apply(self.variant.op, [result, *map(self._widened, product.ds)])
        if product.old:
            result = result + beta * self._widened(product.old)
        self.device.write(product.result, result)

    def _multiply(self, product: Product, alpha: float) -> Array:
        if not self.on_device:
            return alpha * self._multiply_on_host(product)
        self._multiply_on_device(product, product.result, alpha, 0)
        return self._widened(product.result)

    def _widened(self, view: View) -> Array:
        return self.device.read(view).astype(np.float64)

    def _apply(self, op: Op, inputs: Sequence[Array]) -> Array:
        return op.apply(inputs, self.scalars.get("op_scale", 1))

    def _combined(self, op: Op | None, views: Sequence[View]) -> Array:
        """Applies the op on A or B, and rounds to their type, which the tensor cores need."""
        arrays = [self.device.read(view) for view in views]
        if op is None:
            return arrays[0]
        result = self._apply(op, [array.astype(np.float64) for array in arrays])
        return result.astype(np.float32).astype(arrays[0].dtype)

    def _factors(self, product: Product) -> list[tuple[Array, Array | None]]:
        """A and B, each with its scales."""
        a = self._combined(self.variant.a_op, product.as_)
        b = self._combined(self.variant.b_op, product.bs)
        if self.variant.preshuffle:
            b = unshuffle(b, *self.variant.preshuffle)
        scales = [self.device.read(view) if view else None for view in product.scales]
        return list(zip((a, b), scales, strict=True))

    def _multiply_on_host(self, product: Product) -> Array:
        a, b = self._factors(product)
        return self._scaled(0, *a, _EVERY, _EVERY) @ self._scaled(1, *b, _EVERY, _EVERY)

    def _scale_block(self, side: int) -> tuple[int, int]:
        """How many rows and columns of A (side 0) or of B share a scale."""
        line = (1, _WHOLE), (_WHOLE, 1)
        block = (1, SCALE_BLOCK), (SCALE_BLOCK, SCALE_BLOCK)
        by_scaling = {"line": line[side], "block": block[side]}
        return by_scaling.get(self.variant.scaling[side], (_WHOLE, _WHOLE))

    def _scaled(self, side: int, x: Array, scales: Array | None, rows: Any, columns: Any) -> Array:
        """Some rows and columns of A or B, in fp64 and with their scales applied."""
        part: Array = x[rows][:, columns].astype(np.float64)
        if scales is not None:
            down, across = self._scale_block(side)
            part *= scales[np.arange(x.shape[0])[rows] // down][
                :, np.arange(x.shape[1])[columns] // across
            ]
        return part

    def _multiply_on_device(self, product: Product, to: View, alpha: float, beta: float) -> None:
        [a], [b], old = product.as_, product.bs, product.old if beta else None
        blocks = (1, 1), (1, 1), self._scale_block(0), self._scale_block(1), (1, 1)
        operands = b"".join(
            _STRIDED.pack(view.address, *view.strides, *each) if view else bytes(_STRIDED.size)
            for view, each in zip((a, b, *product.scales, old), blocks, strict=True)
        )
        dtypes = (DTYPES[view.dtype].code for view in (a, old or a))
        sizes = map(c_int64, (*to.shape, a.shape[1]))
        self.device.run_verifier(
            "multiply",
            operands,
            c_void_p(to.address),
            *dtypes,
            *sizes,
            c_float(alpha),
            c_float(beta),
        )

    def audit(self, product: Product) -> None:
        """Compares the device's product with NumPy's, in its first, last and two sampled rows."""
        a, b = self._factors(product)
        (m, n), k = product.result.shape, a[0].shape[1]
        rows = sorted({0, m - 1, *np.random.default_rng(0).integers(m, size=_SAMPLED_ROWS - 2)})
        left = self._scaled(0, *a, rows, _EVERY)
        width = max(_SLAB_ELEMENTS // max(k, 1), 1)

        def slab(first: int) -> Any:
            right = self._scaled(1, *b, _EVERY, slice(first, first + width))
            return np.einsum("ik,kj->ij", left, right)

        self._multiply_on_device(product, product.result, 1, 0)
        with ThreadPoolExecutor() as pool:
            expected = np.hstack(list(pool.map(slab, range(0, n, width))))
        start = product.result.address
        found = [self.device.download(start + 4 * int(row) * n, n, "fp32") for row in rows]
        size = math.prod(2 for scaling in self.variant.scaling if scaling)
        if not np.allclose(found, expected, rtol=2**-23, atol=2**-19 * math.sqrt(k) * size):
            raise OperationError(f"the device's reference for {m}x{n}x{k} disagrees with NumPy's")
