"""`Library.linear` and `Library.gated_linear`, which take arrays as PyTorch's layers do.

A weight is (N, K), so the kernels get its transpose as B. Any strides are accepted: an operand
that none of the library's kernels can read in place is copied on each call.
"""

from collections.abc import Sequence
from typing import Any

from ..runtime.abi import Binary, View
from ..runtime.dtypes import bytes_of
from ..runtime.errors import OperandError, UnsupportedError
from ..runtime.plans import Arrays, Call, describes
from .caller import Caller
from .gemm_abi import activation_code, fitted_scales, gemm_arguments, variant_arguments
from .kernels import Kernel, find_kernels, listing, only_variant
from .operands import (
    addends,
    as_matrix,
    check_out_dtype,
    dtype_argument,
    folded,
    has_order,
    is_symbolic,
    rows_of,
    transposed,
)
from .quantized import PackedWeight, in_order_of, without_order


class LayerCalls(Caller):
    """The methods for a network's linear and gated layers, with dense or packed weights."""

    def linear(
        self,
        x: Any,
        weight: Any,
        bias: Any = None,
        activation: str | None = None,
        residual: Any = None,
        *,
        out: Any = None,
        scale_x: Any = None,
        scale_weight: Any = None,
        out_dtype: Any = None,
        accumulation: str | None = None,
        kernel: str | None = None,
        options: str | None = None,
    ) -> Any:
        """Returns activation(x @ weight.T + bias) + residual, for a `weight` of (N, K).

        `activation` is relu, silu, gelu or gelu_tanh. The scales, `out_dtype` and `accumulation`
        are for fp8, as in `scaled_gemm`, but `scale_weight` is transposed like the weight.
        """
        weight = getattr(weight, "packed", weight)  # A packed layer's `weight` has this.
        if type(weight) is PackedWeight:
            if any([x is not None for x in (scale_x, scale_weight, out_dtype, accumulation)]):  # noqa: C419
                raise OperandError("weight: a packed one has its own scales, and keeps x's dtype")
            if weight.is_reordered:
                x, weight = in_order_of(weight, x), without_order(weight)
            packed = (activation, kernel, options, weight.format, *weight.shape)
            tensors = (x, weight.array, bias, residual, out)
            return self._call("quantized_linear", tensors, (4,), packed)[0]
        is_vector = getattr(weight, "ndim", 2) == 1
        if is_vector:
            weight = weight[None]
            bias, residual, out = [_as_column(each) for each in (bias, residual, out)]
        arrays, settings = (x, weight, bias, residual, out), (activation, kernel, options)
        if scale_x is None and scale_weight is None and out_dtype is None and accumulation is None:
            [y] = self._call("linear", arrays, (4,), settings)
        else:
            given = (*settings, dtype_argument(out_dtype), accumulation)
            [y] = self._call("scaled_linear", (*arrays, scale_x, scale_weight), (4,), given)
        return y[..., 0] if is_vector else y

    def gated_linear(
        self,
        x: Any,
        gate_weight: Any,
        up_weight: Any = None,
        activation: str | None = "silu",
        *,
        out: Any = None,
        kernel: str | None = None,
        options: str | None = None,
    ) -> Any:
        """Returns activation(x @ gate_weight.T) * (x @ up_weight.T), for weights of (N, K).

        Without `up_weight`, `gate_weight` is (2 N, K): the gate's rows, and then the up's.
        """
        gate_weight = getattr(gate_weight, "packed", gate_weight)
        up_weight = getattr(up_weight, "packed", up_weight)
        settings = (activation, kernel, options)
        if type(gate_weight) is not PackedWeight and type(up_weight) is not PackedWeight:
            return self._call("gated_linear", (x, gate_weight, up_weight, out), (3,), settings)[0]
        up = gate_weight if up_weight is None else up_weight
        if type(gate_weight) is not type(up) or gate_weight[1:] != up[1:]:
            raise OperandError("up_weight: it must be packed as gate_weight is, and have its shape")
        if up_weight is None and up.is_reordered:
            x, gate_weight = in_order_of(up, x), without_order(up)
        elif gate_weight.is_reordered or up.is_reordered:  # Each may need x in another order.
            if kernel is not None or options is not None:
                raise UnsupportedError("kernel: two reordered weights run as two linear layers")
            gate = self.linear(x, gate_weight, None, activation, out=out)
            if out is None:
                return gate * self.linear(x, up)
            gate *= self.linear(x, up)
            return gate
        arrays = (x, gate_weight.array, None if up_weight is None else up.array, out)
        return self._call(
            "quantized_gated_linear", arrays, (3,), (*settings, up.format, *up.shape)
        )[0]


def _as_column(array: Any) -> Any:
    """Adds a last dimension of 1. Anything but an array is left for the call to refuse."""
    return array[..., None] if hasattr(array, "ndim") else array


def result_shape(x: View, weight: View, name: str) -> tuple[int, ...]:
    if not x.shape or len(weight.shape) != 2 or x.shape[-1] != weight.shape[-1]:
        raise OperandError(
            f"shape: x is {x.shape} and {name} is {weight.shape}; they must be (..., K) and (N, K)"
        )
    if weight.dtype != x.dtype:
        raise OperandError(f"dtype: x is {x.dtype}, and {name} is {weight.dtype}")
    return (*x.shape[:-1], weight.shape[0])


def layer_kernels(
    binary: Binary, layer: str, dtype: str, forced: str | None, or_plain: bool = False
) -> list[Kernel]:
    """The layer's kernels. With `or_plain`, plain GEMMs serve if forced or if there are none."""
    found = find_kernels(binary, "gemm_layer", dtype, forced=forced, layer=layer)
    plain = find_kernels(binary, "gemm", dtype, forced=forced) if or_plain else []
    if plain and (not found or plain[0].name == forced):
        return plain
    if not found:
        raise UnsupportedError(
            f"variant: this library has no {layer} layer for {dtype}, which a sweep with "
            f"`variant: {{layer: {layer}}}` builds; it has {listing(find_kernels(binary))}"
        )
    return found


def _x_and_weight(arrays: Arrays, kernels: Sequence[Kernel]) -> list[View]:
    """A and B in whichever of the kernels' layouts needs the least copying, of B above all."""
    a, b = folded(arrays.view("x", 0)), transposed(arrays.view("weight", 1))
    layout = min(
        {each.layout for each in kernels},
        key=lambda each: (
            not has_order(each[1], b),
            not has_order(each[0], a),
            each != "rcr",
            each,
        ),
    )
    weight = rows_of(arrays, 1, "weight", "r" if layout[1] == "c" else "c")
    return [rows_of(arrays, 0, "x", layout[0]), transposed(weight)]


def _kernel_and_scales(
    arrays: Arrays, kernels: Sequence[Kernel], a: View, b: View, **wanted: str | None
) -> tuple[Kernel, list[View]]:
    """A kernel of the one variant that fits the call, and the scales as that kernel takes them."""
    given: list[View | None] = [None, None]
    for index, name in enumerate(("scale_x", "scale_weight")):
        if len(arrays) > 5 and (view := arrays.optional(name, 5 + index)):
            is_usable = not view.shape or (len(view.shape) == 2 and has_order("c", view))
            matrix = view if is_usable else rows_of(arrays, 5 + index, name)
            given[index] = transposed(matrix) if index else matrix
    wanted = {key: value for key, value in wanted.items() if value is not None}

    def scales_for(kernel: Kernel) -> list[View] | None:
        return fitted_scales(kernel.variant["scales"], given, a.shape[0], b.shape)

    found = [
        each
        for each in kernels
        if each.variant.items() >= wanted.items() and scales_for(each) is not None
    ]
    if not found:
        asked = "".join(f", {key}={value}" for key, value in wanted.items())
        shapes = [
            arrays.view("a scale", at).shape for at in range(5, len(arrays)) if arrays.has(at)
        ]
        raise UnsupportedError(
            f"variant: no linear layer takes scales of {shapes}{asked}; this library has "
            + listing(kernels)
        )
    # Kinds of scales that fit the same shapes compute the same result.
    kernel = only_variant(found, "output", "accumulation")
    return kernel, scales_for(kernel) or []


@describes("linear")
@describes("scaled_linear")
def _linear(
    binary: Binary,
    arrays: Arrays,
    activation: object,
    kernel: str | None,
    options: str | None,
    out_dtype: str | None = None,
    accumulation: str | None = None,
) -> Call:
    """The arrays are x, the weight, the bias, the residual and out; and then the two scales."""
    code, x = activation_code(activation), arrays.view("x", 0)
    shape = result_shape(x, arrays.view("weight", 1), "weight")
    if out := arrays.optional("out", 4):
        check_out_dtype(out_dtype, out)
    is_plain = not (code or arrays.has(2) or arrays.has(3) or len(arrays) > 5)
    kernels = layer_kernels(binary, "linear", x.dtype, kernel, or_plain=is_plain)
    matrices = _x_and_weight(arrays, kernels)
    if kernels[0].kind == "gemm":
        c = as_matrix("out", arrays.output("out", 4, shape, x.dtype))
        return Call(kernels[0].operation, [*matrices, c], gemm_arguments(1, 0), kernel, options)

    output = out.dtype if out else out_dtype
    found, scales = _kernel_and_scales(
        arrays, kernels, *matrices, output=output, accumulation=accumulation
    )
    dtype = found.variant["output"]
    c = as_matrix("out", arrays.output("out", 4, shape, dtype))
    operands = [*matrices, *addends(arrays, shape, dtype, code), *scales, c]
    return Call(found.operation, operands, variant_arguments(activation=code), kernel, options)


def _halves(merged: View) -> list[View]:
    half = merged._replace(shape=(merged.shape[0] // 2, merged.shape[1]))
    if is_symbolic(merged):
        return [half, half]
    offset = bytes_of(half.dtype, half.shape[0] * half.strides[0]) if all(half.shape) else 0
    return [half, half._replace(address=half.address + offset)]


@describes("gated_linear")
def _gated(
    binary: Binary, arrays: Arrays, activation: object, kernel: str | None, options: str | None
) -> Call:
    """The arrays are x, the gate's weight, the up weight and out. The gate's may hold both."""
    code, x = activation_code(activation), arrays.view("x", 0)
    shape = result_shape(x, arrays.view("gate_weight", 1), "gate_weight")
    operation = layer_kernels(binary, "gated", x.dtype, kernel)[0].operation
    if arrays.has(2):
        if result_shape(x, up := arrays.view("up_weight", 2), "up_weight") != shape:
            raise OperandError(f"shape: up_weight has {up.shape[0]} rows, and the gate {shape[-1]}")
        weights = [rows_of(arrays, 1, "gate_weight"), rows_of(arrays, 2, "up_weight")]
    elif shape[-1] % 2:
        raise OperandError(f"shape: a merged weight has two halves, and this has {shape[-1]} rows")
    else:
        weights, shape = _halves(rows_of(arrays, 1, "gate_weight")), (*shape[:-1], shape[-1] // 2)
    c = as_matrix("out", arrays.output("out", 3, shape, x.dtype))
    operands = [rows_of(arrays, 0, "x"), *map(transposed, weights), c]
    return Call(operation, operands, variant_arguments(activation=code), kernel, options)
