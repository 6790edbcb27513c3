"""Describes `linear` and `gated_linear` on packed weights."""

from ..quantization.formats import TILE_ROWS, operation_name
from ..runtime.abi import Binary, View
from ..runtime.errors import OperandError, UnsupportedError
from ..runtime.plans import Arrays, Call, describes
from .gemm_abi import variant_arguments
from .layers import activation_code, addends, layouts_of, rows_of
from .operands import Settings, as_matrix, check_settings, is_symbolic


def _operation(binary: Binary, format: str, layer: str, x: View, n: int, k: int) -> str:
    if not x.shape or x.shape[-1] != k:
        raise OperandError(f"shape: x is {x.shape} and the weight is {(n, k)}, so x needs K = {k}")
    if x.dtype not in ("bf16", "fp16"):
        raise UnsupportedError(f"dtype: x is {x.dtype}, and a packed weight takes bf16 or fp16")
    if not layouts_of(binary, operation := operation_name(format, layer), x.dtype):
        raise UnsupportedError(
            f"variant: this library for {binary.arch} has no {layer} layer for {format} weights "
            f"and {x.dtype}; `scons sweep=quantized package` builds them for sm_90a and cpu"
        )
    return operation


@describes("quantized_linear")
def _linear(
    binary: Binary, arrays: Arrays, activation: object, kernel: str | None, options: str | None,
    format: str, n: int, k: int,
) -> Call:  # fmt: skip
    """Its arrays are x, the packed weight, the bias, the residual and out."""
    check_settings(Settings(kernel=kernel, options=options))
    code, x = activation_code(activation), arrays.view("x", 0)
    operation, shape = _operation(binary, format, "linear", x, n, k), (*x.shape[:-1], n)
    inputs = [rows_of(arrays, 0, "x"), arrays.view("weight", 1)]
    c = as_matrix("out", arrays.output("out", 4, shape, x.dtype))
    operands = [*inputs, *addends(arrays, shape, x.dtype, code), c]
    return Call(operation, operands, variant_arguments(activation=code), kernel, options)


@describes("quantized_gated_linear")
def _gated(
    binary: Binary, arrays: Arrays, activation: object, kernel: str | None, options: str | None,
    format: str, n: int, k: int,
) -> Call:  # fmt: skip
    """Its arrays are x, the gate's weight, the up's and out. With no up, the gate's holds both."""
    check_settings(Settings(kernel=kernel, options=options))
    code, x = activation_code(activation), arrays.view("x", 0)
    operation, gate = _operation(binary, format, "gated", x, n, k), arrays.view("gate_weight", 1)
    if arrays.has(2):
        up = arrays.view("up_weight", 2)
    elif n % (2 * TILE_ROWS):
        raise UnsupportedError(
            f"shape: a merged packed weight needs a multiple of {2 * TILE_ROWS} rows, and this has "
            f"{n}; pack its halves apart"
        )
    else:
        n, gate = n // 2, gate._replace(shape=(n // (2 * TILE_ROWS), gate.shape[1]))
        offset = 0 if is_symbolic(gate) else gate.shape[0] * gate.strides[0]
        up = gate._replace(address=gate.address + offset)
    c = as_matrix("out", arrays.output("out", 3, (*x.shape[:-1], n), x.dtype))
    operands = [rows_of(arrays, 0, "x"), gate, up, c]
    return Call(operation, operands, variant_arguments(activation=code), kernel, options)
