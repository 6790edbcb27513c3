"""`linear` and `gated_linear`. They take arrays as PyTorch's layers do, with any strides.

A weight is (N, K), so the kernels get its transpose as B. An operand that lies in a way that none
of the library's kernels takes is copied on each call.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..runtime.abi import Binary, View
from ..runtime.dtypes import bytes_of
from ..runtime.errors import OperandError, UnsupportedError
from ..runtime.plans import Arrays, Call, describes
from .gemm_abi import ACTIVATIONS, SCALINGS, absent, gemm_arguments, scale_shapes, variant_arguments
from .gemm_variants import fitted_to
from .operands import Settings, as_matrix, check_out_dtype, check_settings, folded, is_symbolic

Traits = Mapping[str, Any]
_BIAS, _RESIDUAL = 2, 3  # their positions in a call of linear
# Hugging Face's configs use these names.
_SYNONYMS = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


def activation_named(activation: object) -> str:
    """Gives one of ACTIVATIONS."""
    name = "none" if activation is None else activation
    if not isinstance(name, str) or _SYNONYMS.get(name, name) not in ACTIVATIONS:
        raise OperandError(
            f"activation: {activation!r:.60} is not None or one of {', '.join(ACTIVATIONS[1:])}"
        )
    return _SYNONYMS.get(name, name)


def activation_code(activation: object) -> int:
    """Gives the C ABI's gemmery_activation."""
    return ACTIVATIONS.index(activation_named(activation))


def _input_of(traits: Traits) -> object:
    return traits["layer"]["input"] if "layer" in traits else traits.get("dtype")


def layouts_of(binary: Binary, operation: str, dtype: str) -> set[str]:
    """The layouts that the library runs with no copy."""
    kernels = (each for each in binary.traits.values() if each["operation"] == operation)
    return {each["layout"] for each in kernels if _input_of(each) == dtype}


def _lies_by(order: str, matrix: View | None) -> bool:
    """As the kernels' `has_order`, for the order r or c."""
    if matrix is None:
        return False
    if is_symbolic(matrix) or not all(matrix.shape):
        return True
    step = 1 if order == "r" else -1
    (lines, length), (pitch, stride) = matrix.shape[::step], matrix.strides[::step]
    return (length == 1 or stride == 1) and (lines == 1 or pitch >= length)


def _transposed(matrix: View) -> View:
    return matrix._replace(shape=matrix.shape[::-1], strides=matrix.strides[::-1])


def rows_of(arrays: Arrays, position: int, name: str, order: str = "r") -> View:
    """An input with its leading dimensions as one, in that order. It is copied if need be."""
    view = arrays.view(name, position)
    if not _lies_by(order, folded(view)):
        view = arrays.contiguous(position, last_axis_first=order == "c")
    return as_matrix(name, view)


def _addend(arrays: Arrays, position: int, name: str, shape: Sequence[int], n: int) -> View:
    """An array that broadcasts to the result, as one row if it can be, or else as a matrix."""
    view = arrays.view(name, position)
    missing = len(shape) - len(view.shape)
    if missing < 0 or any(
        own != 1 and own != whole for own, whole in zip(view.shape, shape[missing:], strict=True)
    ):
        raise OperandError(
            f"shape: {name} is {view.shape}, which does not broadcast to the result's "
            f"{tuple(shape)}"
        )
    extents = (1,) * missing + view.shape
    is_one_row = all(extent == 1 for extent in extents[:-1])
    needed = (*extents[:-1], n) if is_one_row else tuple(shape)
    matrix = folded(view) if view.shape and extents == needed else None
    if matrix is None or not _lies_by("r", matrix):
        return as_matrix(name, arrays.contiguous(position, needed))
    return matrix


def addends(arrays: Arrays, shape: Sequence[int], dtype: str, activation: int) -> list[View]:
    """The bias and the residual as the C ABI takes them, for a result of (..., N)."""
    found = [absent(dtype), absent(dtype)]
    for index, (position, name) in enumerate(((_BIAS, "bias"), (_RESIDUAL, "residual"))):
        if arrays.has(position):
            found[index] = _addend(arrays, position, name, shape, shape[-1])
            if found[index].dtype != dtype:
                raise OperandError(f"dtype: {name} is {found[index].dtype}, and the result {dtype}")
    if not arrays.has(_BIAS) or found[0].shape[0] == 1:
        return found
    if activation or arrays.has(_RESIDUAL):
        raise OperandError("shape: a bias must be one row, if an activation or a residual follows")
    return found[::-1]


def _result_shape(x: View, weight: View, name: str) -> tuple[int, ...]:
    if not x.shape or len(weight.shape) != 2 or x.shape[-1] != weight.shape[-1]:
        raise OperandError(
            f"shape: x is {x.shape} and {name} is {weight.shape}; they must be (..., K) and (N, K)"
        )
    if weight.dtype != x.dtype:
        raise OperandError(f"dtype: x is {x.dtype}, and {name} is {weight.dtype}")
    return (*x.shape[:-1], weight.shape[0])


def _serving(
    binary: Binary, layer: str, dtype: str, kernel: str | None, or_plain: bool = False
) -> Sequence[Traits]:
    """The kernels of that layer for the dtype. Plain GEMMs may stand in where there are none."""
    forced = binary.traits.get(kernel or "")
    of_dtype = [each for each in binary.traits.values() if _input_of(each) == dtype]
    layers = [each for each in of_dtype if each.get("layer", {}).get("kind") == layer]
    plain = [each for each in of_dtype if or_plain and each["operation"] == "gemm"]
    if forced and forced in layers + plain:
        return [forced]
    if layers or plain:
        return layers or plain
    held = sorted({f"{each['operation']} ({_input_of(each)})" for each in binary.traits.values()})
    raise UnsupportedError(
        f"variant: this library has no {layer} layer for {dtype}, which a sweep with "
        f"`variant: {{layer: {layer}}}` builds; it has {', '.join(held)}"
    )


def _x_and_weight(arrays: Arrays, kernels: Sequence[Traits]) -> list[View]:
    """A and B, in the kernels' layout that needs the least copying. A weight's copy costs most."""
    a, b = folded(arrays.view("x", 0)), _transposed(arrays.view("weight", 1))
    layout = min(
        {each["layout"] for each in kernels},
        key=lambda each: (not _lies_by(each[1], b), not _lies_by(each[0], a), each != "rcr", each),
    )
    weight = rows_of(arrays, 1, "weight", "r" if layout[1] == "c" else "c")
    return [rows_of(arrays, 0, "x", layout[0]), _transposed(weight)]


def _scales_as(kind: str, given: Sequence[View | None], a: View, b: View) -> list[View] | None:
    """None, unless the given scales are of that kind."""
    if [view is not None for view in given] != [bool(each) for each in SCALINGS[kind]]:
        return None
    shapes = scale_shapes(kind, a.shape[0], b.shape[1], a.shape[1])
    found = [fitted_to(view, shape) for view, shape in zip(given, shapes, strict=True) if view]
    return None if None in found else [view for view in found if view]


def _scaled_kernels(
    arrays: Arrays, kernels: Sequence[Traits], matrices: Sequence[View], wanted: Mapping[str, Any]
) -> tuple[Traits, list[View]]:
    """Any kernel of the one variant that fits the call, and the scales as that takes them."""
    given: list[View | None] = [None, None]
    for index, name in enumerate(("scale_x", "scale_weight")):
        if len(arrays) > 5 and (view := arrays.optional(name, 5 + index)):
            is_usable = not view.shape or (len(view.shape) == 2 and _lies_by("c", view))
            matrix = view if is_usable else rows_of(arrays, 5 + index, name)
            given[index] = _transposed(matrix) if index else matrix
    wanted = {key: value for key, value in wanted.items() if value is not None}
    found = [
        (each, scales)
        for each in kernels
        if each["layer"].items() >= wanted.items()
        and (scales := _scales_as(each["layer"]["scales"], given, *matrices)) is not None
    ]
    if not found:
        asked = "".join(f", {key}={value}" for key, value in wanted.items())
        shapes = [
            arrays.view("a scale", at).shape for at in range(5, len(arrays)) if arrays.has(at)
        ]
        raise UnsupportedError(
            f"variant: no linear layer takes scales of {shapes}{asked}; this library has "
            f"{', '.join(sorted({each['operation'] for each in kernels}))}"
        )
    # Kinds of scales that fit the same shapes compute the same.
    for key, argument in (("output", "out_dtype"), ("accumulation", "accumulation")):
        if len(values := {each["layer"][key] for each, _ in found}) > 1:
            raise OperandError(f"variant: pass {argument}=, as one of {', '.join(sorted(values))}")
    return min(found, key=lambda pair: str(pair[0]["operation"]))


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
    """Its arrays are x, the weight, the bias, the residual and out; and then the two scales."""
    check_settings(Settings(kernel=kernel, options=options))
    code, x = activation_code(activation), arrays.view("x", 0)
    shape = _result_shape(x, arrays.view("weight", 1), "weight")
    if out := arrays.optional("out", 4):
        check_out_dtype(out_dtype, out)
    is_plain = not (code or arrays.has(_BIAS) or arrays.has(_RESIDUAL) or len(arrays) > 5)
    kernels = _serving(binary, "linear", x.dtype, kernel, or_plain=is_plain)
    matrices = _x_and_weight(arrays, kernels)
    if "layer" not in kernels[0]:
        c = as_matrix("out", arrays.output("out", 4, shape, x.dtype))
        return Call("gemm", [*matrices, c], gemm_arguments(1, 0), kernel, options)

    wanted = {"output": out.dtype if out else out_dtype, "accumulation": accumulation}
    traits, scales = _scaled_kernels(arrays, kernels, matrices, wanted)
    dtype = traits["layer"]["output"]
    c = as_matrix("out", arrays.output("out", 4, shape, dtype))
    operands = [*matrices, *addends(arrays, shape, dtype, code), *scales, c]
    return Call(traits["operation"], operands, variant_arguments(activation=code), kernel, options)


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
    """Its arrays are x, the gate's weight, the up's and out. With no up, the gate's holds both."""
    check_settings(Settings(kernel=kernel, options=options))
    code, x = activation_code(activation), arrays.view("x", 0)
    shape = _result_shape(x, arrays.view("gate_weight", 1), "gate_weight")
    _serving(binary, "gated", x.dtype, kernel)
    if arrays.has(2):
        if _result_shape(x, up := arrays.view("up_weight", 2), "up_weight") != shape:
            raise OperandError(f"shape: up_weight has {up.shape[0]} rows, and the gate {shape[-1]}")
        weights = [rows_of(arrays, 1, "gate_weight"), rows_of(arrays, 2, "up_weight")]
    elif shape[-1] % 2:
        raise OperandError(f"shape: a merged weight has two halves, and this has {shape[-1]} rows")
    else:
        weights, shape = _halves(rows_of(arrays, 1, "gate_weight")), (*shape[:-1], shape[-1] // 2)
    c = as_matrix("out", arrays.output("out", 3, shape, x.dtype))
    operands = [rows_of(arrays, 0, "x"), *map(_transposed, weights), c]
    return Call("gemm_gated", operands, variant_arguments(activation=code), kernel, options)
