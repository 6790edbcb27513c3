"""`Library.pack_weight`, and the calls of `linear` and `gated_linear` on packed weights.

A wheel with no quantised kernels lacks `quantization`, so that package is imported on first use.
"""

import sys
from typing import Any, NamedTuple

from ..pickles import STORED_PACKAGE
from ..runtime.abi import Binary, View
from ..runtime.errors import OperandError, UnsupportedError
from ..runtime.plans import Arrays, Call, describes
from .caller import Caller
from .gemm_abi import activation_code, variant_arguments
from .kernels import Kernel, find_kernels
from .operands import addends, as_matrix, is_symbolic, rows_of

_TILE_ROWS = 64  # as in kernels/common/packed.hpp


class PackedWeight(NamedTuple):
    """A quantised weight from `Library.pack_weight`, to be passed in place of an (N, K) one."""

    array: Any  # of bytes
    format: str
    shape: tuple[int, ...]  # (N, K), or for `experts` (experts, N, K)

    @property
    def is_reordered(self) -> bool:
        """Whether the columns are not in the inputs' order, as with GPTQ's `desc_act`.

        The array then has one more line, which starts with each column's input, as int32.
        """
        return getattr(self.array, "shape", ())[:-1] == (-(-self.shape[0] // _TILE_ROWS) + 1,)

    def to(self, device: Any) -> "PackedWeight":
        """Moves a weight that was packed from PyTorch's tensors to another device."""
        return self._replace(array=self.array.to(device=device))


PackedWeight.__module__ = f"{STORED_PACKAGE}.quantized.formats"  # the name that pickles hold


class QuantizedCalls(Caller):
    """The method that prepares a quantised weight for `LayerCalls`."""

    def pack_weight(self, tensors: Any, format: str | None = None, **config: Any) -> PackedWeight:
        """Packs one layer's quantised weight, once, for `linear` or `gated_linear`.

        `format` is gptq, awq or compressed-tensors, with the layer's tensors by name and the
        checkpoint's quantization_config. A format such as int4_g128 rounds an (N, K) array instead.
        For `experts`, pass an (experts, N, K) array, or a list with each expert's tensors.
        """
        from ..quantization.weights import pack_weight

        return PackedWeight(*pack_weight(tensors, format, config))


def merged_rows_unit() -> int:
    """What the rows of a merged gate and up weight must divide by, for each to start on a tile."""
    return 2 * _TILE_ROWS


def without_order(weight: PackedWeight) -> PackedWeight:
    """A reordered weight as the kernels take it, for inputs that `in_order_of` has gathered."""
    return PackedWeight(weight.array[:-1], weight.format, weight.shape)


def in_order_of(weight: PackedWeight, x: Any) -> Any:
    """A copy of x in the order of a reordered weight's columns."""
    k = weight.shape[1]
    if getattr(x, "shape", ())[-1:] != (k,):
        return x  # The call says what is wrong with it.
    order = weight.array[-1, : 4 * k]
    if hasattr(x, "index_select") and hasattr(order, "index_select") and order.device == x.device:
        return x.index_select(-1, order.view(sys.modules["torch"].int32))
    return x.take(order.view("int32"), -1) if hasattr(order, "flags") and hasattr(x, "flags") else x


def packed_kernel(binary: Binary, format: str, layer: str, x: View, n: int, k: int) -> Kernel:
    """One of the kernels for x and a packed weight of (N, K)."""
    if not x.shape or x.shape[-1] != k:
        raise OperandError(f"shape: x is {x.shape} and the weight is {(n, k)}, so x needs K = {k}")
    if x.dtype not in ("bf16", "fp16"):
        raise UnsupportedError(f"dtype: x is {x.dtype}, and a packed weight takes bf16 or fp16")
    if not (kernels := find_kernels(binary, "quantized", x.dtype, weights=format, layer=layer)):
        raise UnsupportedError(
            f"variant: this library for {binary.arch} has no {layer} layer for {format} weights "
            f"and {x.dtype}; `scons sweep=quantized package` builds them for sm_90a and cpu"
        )
    return kernels[0]


@describes("quantized_linear")
def _linear(
    binary: Binary, arrays: Arrays, activation: object, kernel: str | None, options: str | None,
    format: str, n: int, k: int,
) -> Call:  # fmt: skip
    """The arrays are x, the packed weight, the bias, the residual and out."""
    code, x = activation_code(activation), arrays.view("x", 0)
    operation, shape = (
        packed_kernel(binary, format, "linear", x, n, k).operation,
        (*x.shape[:-1], n),
    )
    inputs = [rows_of(arrays, 0, "x"), arrays.view("weight", 1)]
    c = as_matrix("out", arrays.output("out", 4, shape, x.dtype))
    operands = [*inputs, *addends(arrays, shape, x.dtype, code), c]
    return Call(operation, operands, variant_arguments(activation=code), kernel, options)


@describes("quantized_gated_linear")
def _gated(
    binary: Binary, arrays: Arrays, activation: object, kernel: str | None, options: str | None,
    format: str, n: int, k: int,
) -> Call:  # fmt: skip
    """The arrays are x, the gate's weight, the up weight and out. The gate's may hold both."""
    code, x = activation_code(activation), arrays.view("x", 0)
    operation = packed_kernel(binary, format, "gated", x, n, k).operation
    gate = arrays.view("gate_weight", 1)
    if arrays.has(2):
        up = arrays.view("up_weight", 2)
    elif n % (unit := merged_rows_unit()):
        raise UnsupportedError(
            f"shape: a merged packed weight needs a multiple of {unit} rows, and this has "
            f"{n}; pack its halves apart"
        )
    else:
        n, gate = n // 2, gate._replace(shape=(n // unit, gate.shape[1]))
        offset = 0 if is_symbolic(gate) else gate.shape[0] * gate.strides[0]
        up = gate._replace(address=gate.address + offset)
    c = as_matrix("out", arrays.output("out", 3, (*x.shape[:-1], n), x.dtype))
    operands = [rows_of(arrays, 0, "x"), gate, up, c]
    return Call(operation, operands, variant_arguments(activation=code), kernel, options)
