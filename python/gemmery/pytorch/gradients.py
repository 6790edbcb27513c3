"""The calls' gradients. The release runs those backward products on which it beat its baseline."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..calls.gemm_abi import activation_named
from ..calls.quantized import PackedWeight
from ..runtime.errors import DeviceError, OperandError
from .conv_gradients import conv_gradients
from .coverage import Ranges, spans, winning_ranges
from .tracing import is_exporting

DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_M, _K = 0, 2  # their positions among a product's sizes
ACTIVATE: dict[str, Callable[[Any], Any]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def dtype_name(dtype: Any) -> str:
    """A sweep's name for a 16-bit dtype, and PyTorch's for any other."""
    return DTYPE_NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def is_among(size: Any, ranges: Ranges) -> bool:
    """Whether a size, which may be symbolic, is in a range. A data-dependent size is in none."""
    shapes = torch.fx.experimental.symbolic_shapes
    for first, last in ranges:
        if is_exporting():
            # An exported program cannot be compiled again, so it may hold no guard on its sizes.
            known = shapes.statically_known_true
            if not known(size < first) and not known(size > last):
                return True
        elif shapes.guard_or_false(size >= first) and shapes.guard_or_false(size <= last):
            return True
    return False


def order_of(matrix: Any) -> str:
    """r if the matrix is row-major, or c, without putting a guard on symbolic strides."""
    down, across = (type(stride) is int and stride == 1 for stride in matrix.stride()[-2:])
    return "c" if down and not across else "r"


def _rows(tensor: Any) -> Any:
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _dense(matrix: Any) -> Any:
    return matrix.contiguous() if order_of(matrix) == "r" else matrix.T.contiguous().T


@functools.lru_cache(maxsize=4096)
def _gemm_ranges(library: Any, device: Any, dtype: Any, layout: str, *sizes: int | None) -> Ranges:
    try:
        choices = library._release.part_on(device).choices
    except DeviceError:
        return ()
    return winning_ranges(spans(choices, "gemm", DTYPE_NAMES.get(dtype, ""), layout, sizes))


def _product(library: Any, a: Any, b: Any, tokens: int) -> Any:
    """a @ b, by the release where it won. `tokens` says which of M, N and K counts tokens."""
    sizes = [a.shape[0], b.shape[1], a.shape[1]]
    count, sizes[tokens] = sizes[tokens], None
    if a.dtype == b.dtype and not any(isinstance(size, torch.SymInt) for size in sizes):
        ranges = _gemm_ranges(library, a.device, a.dtype, f"{order_of(a)}{order_of(b)}r", *sizes)
        if type(count) is int:
            is_ours = any(first <= count <= last for first, last in ranges)
        else:
            is_ours = bool(ranges) and is_among(count, ranges)
        if is_ours:
            return library.gemm(_dense(a), _dense(b))
    return a @ b


def _input_gradient(library: Any, gradient: Any, weight: Any, x: Any) -> Any:
    return _product(library, gradient, weight, _M).view(x.shape)


def _weight_gradient(library: Any, gradient: Any, x: Any, weight: Any) -> Any:
    """The (N, K) weight's gradient, in the weight's layout, which spares autograd a copy."""
    if order_of(weight) == "c":
        return _product(library, _rows(x).T, gradient, _K).T
    return _product(library, gradient.T, _rows(x), _K)


def _as_operand(gradient: Any) -> Any:
    """The gradient as a dense matrix. A sum's gradient arrives as one number, expanded."""
    return _dense(_rows(gradient))


def _gemm_gradients(
    library: Any, gradient: Any, tensors: Sequence[Any], needed: Sequence[Any], settings: Any
) -> list[Any]:
    (a, b, _), alpha = tensors, settings[0]
    gradient = _as_operand(gradient if alpha == 1 else gradient * alpha)
    return [
        _input_gradient(library, gradient, b.T, a) if needed[0] else None,
        _weight_gradient(library, gradient, a, b.T).T if needed[1] else None,
    ]


def _batched_gradients(
    library: Any, gradient: Any, tensors: Sequence[Any], needed: Sequence[Any], settings: Any
) -> list[Any]:
    (a, b, _), (warp_tile, alpha, *_) = tensors, settings
    if warp_tile:
        raise OperandError("grad: a product with a preshuffled B has no gradient")
    gradient = gradient if alpha == 1 else gradient * alpha
    return [
        (gradient @ b.mT).sum_to_size(a.shape) if needed[0] else None,
        (a.mT @ gradient).sum_to_size(b.shape) if needed[1] else None,
    ]


def _activation_gradient(activation: str, gradient: Any, preactivation: Any) -> Any:
    """The gradient of the activation's input."""
    if activation == "relu":
        return torch.ops.aten.threshold_backward(gradient, preactivation, 0)
    if activation == "silu":  # PyTorch's own silu_backward has no second derivative.
        sigmoid = torch.sigmoid(preactivation.float())
        return (gradient * sigmoid * (1 + preactivation * (1 - sigmoid))).to(gradient.dtype)
    if activation == "none":
        return gradient
    approximation = "tanh" if activation == "gelu_tanh" else "none"
    return torch.ops.aten.gelu_backward(gradient, preactivation, approximate=approximation)


def _linear_gradients(
    library: Any, gradient: Any, tensors: Sequence[Any], needed: Sequence[Any], settings: Any
) -> list[Any]:
    """The gradients of `linear`. A fused call keeps no pre-activation, so that is recomputed."""
    (x, weight, bias, residual, _), activation = tensors, activation_named(settings[0])
    of_residual = gradient.sum_to_size(residual.shape) if needed[3] else None
    if activation != "none" and any(needed[:3]):
        row = None if bias is None else bias.reshape(-1)
        gradient = _activation_gradient(activation, gradient, F.linear(x, weight, row))
    of_bias = gradient.sum_to_size(bias.shape) if needed[2] else None
    gradient = _as_operand(gradient)
    return [
        _input_gradient(library, gradient, weight, x) if needed[0] else None,
        _weight_gradient(library, gradient, x, weight) if needed[1] else None,
        of_bias,
        of_residual,
    ]


def _gated_gradients(
    library: Any, gradient: Any, tensors: Sequence[Any], needed: Sequence[Any], settings: Any
) -> list[Any]:
    (x, first, second, _), activation = tensors, activation_named(settings[0])
    weights = first.chunk(2) if second is None else (first, second)
    gate, up = (F.linear(x, weight) for weight in weights)
    of_products = (
        _as_operand(_activation_gradient(activation, gradient * up, gate)),
        _as_operand(gradient * ACTIVATE[activation](gate)),
    )
    pairs = list(zip(of_products, weights, strict=True))
    of_x = None
    if needed[0]:
        through_gate, through_up = (_input_gradient(library, *pair, x) for pair in pairs)
        of_x = through_gate + through_up
    wanted = (needed[1], needed[1 if second is None else 2])
    of_weights = [
        _weight_gradient(library, of_product, x, weight) if is_wanted else None
        for (of_product, weight), is_wanted in zip(pairs, wanted, strict=True)
    ]
    if second is None and needed[1]:
        return [of_x, torch.cat(of_weights), None]
    return [of_x, *of_weights]


def _conv_gradients(
    library: Any, gradient: Any, tensors: Sequence[Any], needed: Sequence[Any], settings: Any
) -> list[Any]:
    activation = activation_named(settings[4])
    through = None if activation == "none" else functools.partial(_activation_gradient, activation)
    return conv_gradients(gradient, tensors, needed, settings[:4], through)


def _with_packed_weights(of_dense: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    """Adapts a rule to packed weights, which get no gradient and are unpacked for the others."""

    def gradients(
        library: Any, gradient: Any, tensors: Sequence[Any], needed: Sequence[Any], settings: Any
    ) -> list[Any]:
        format, n, k = settings[-3:]
        identity = torch.eye(k, dtype=gradient.dtype, device=gradient.device)
        dense = [
            library.linear(identity, PackedWeight(tensor, format, (n, k))).T
            if tensor is not None and tensor.dtype == torch.uint8
            else tensor
            for tensor in tensors
        ]
        return of_dense(library, gradient, dense, needed, settings)

    return gradients


def kept_for_backward(
    name: str, settings: Any, tensors: Sequence[Any], needed: Sequence[bool]
) -> Sequence[Any]:
    """The call's tensors, with only the shape of each one whose values no gradient reads.

    As with PyTorch's own products, the program may then overwrite or free those tensors.
    """
    is_layer = name in ("linear", "quantized_linear") and activation_named(settings[0]) == "none"
    if not is_layer and name != "gemm":
        return tensors
    read = (needed[1], needed[0] or name == "quantized_linear", *[False] * (len(tensors) - 2))
    return [
        tensor if tensor is None or is_read else torch.empty_like(tensor, device="meta")
        for tensor, is_read in zip(tensors, read, strict=True)
    ]


# A rule takes the library, the result's gradient, the call's tensors, which of those need a
# gradient, and the settings. It returns a gradient or None for each tensor but the last, `out`.
GRADIENTS: dict[str, Callable[..., list[Any]]] = {
    "gemm": _gemm_gradients,
    "batched_gemm": _batched_gradients,
    "conv2d": _conv_gradients,
    "linear": _linear_gradients,
    "gated_linear": _gated_gradients,
    "quantized_linear": _with_packed_weights(_linear_gradients),
    "quantized_gated_linear": _with_packed_weights(_gated_gradients),
}
