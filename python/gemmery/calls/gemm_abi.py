"""GEMM's part of gemmery.h: its argument structs, its activations and the shapes of its scales."""

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_int32, c_uint32, c_void_p

from ..runtime.abi import View, stated_size
from ..runtime.errors import OperandError

ACTIVATIONS = ("none", "relu", "silu", "gelu", "gelu_tanh")  # in gemmery_activation's order
# Hugging Face's configs use these names.
_SYNONYMS = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_FIRST_VARIANT_SIZE = 64  # of _VariantArguments, in the first release
SCALE_BLOCK = 128
MOST_PROJECTIONS = 4  # the linear layers of one input that a call may list
# For each kind of fp8 scales, what one scale of A covers, and what one of B covers.
SCALINGS = {
    "": ("", ""),
    "tensor": ("tensor", "tensor"),
    "rowcol": ("line", "line"),
    "block": ("block", "block"),
    "block_a": ("block", ""),
    "block_b": ("", "block"),
}


class _GemmArguments(ctypes.Structure):
    _fields_ = (("size", c_uint32), ("alpha", c_float), ("beta", c_float))


class _VariantArguments(ctypes.Structure):
    _fields_ = (
        ("gemm", _GemmArguments),
        ("op_scale", c_float),
        ("chunk_signals", c_void_p),
        ("status", c_void_p),
        ("tiles_per_chunk_m", c_uint32),
        ("tile_idx_pivot_m", c_int32),
        ("num_chunks", c_uint32),
        ("rows_per_chunk", c_uint32),
        ("pivot_rows", c_uint32),
        ("free_multiprocessors", c_uint32),
        ("timeout_ms", c_uint32),
        ("activation", c_int32),
    )


def gemm_arguments(alpha: float, beta: float) -> ctypes.Structure:
    return _GemmArguments(ctypes.sizeof(_GemmArguments), alpha, beta)


def variant_arguments(alpha: float = 1, beta: float = 0, **fields: float) -> ctypes.Structure:
    arguments = _VariantArguments(_GemmArguments(0, alpha, beta), **{"op_scale": 1, **fields})
    arguments.gemm.size = stated_size(arguments, _FIRST_VARIANT_SIZE)
    return arguments


def absent(dtype: str) -> View:
    """The operand that stands for a bias or a residual that a linear layer does not have."""
    return View(0, dtype, (0, 0), (0, 1))


def scale_shapes(scales: str, m: int, n: int, k: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The shapes of A's scales and of B's."""
    depth, across = -(-k // SCALE_BLOCK), -(-n // SCALE_BLOCK)
    if scales.startswith("block"):
        return (m, depth), (depth, across)
    return ((m, 1), (1, n)) if scales == "rowcol" else ((1, 1), (1, 1))


def activation_named(activation: object) -> str:
    """The one of ACTIVATIONS that a caller means."""
    name = "none" if activation is None else activation
    if not isinstance(name, str) or _SYNONYMS.get(name, name) not in ACTIVATIONS:
        raise OperandError(
            f"activation: {activation!r:.60} is not None or one of {', '.join(ACTIVATIONS[1:])}"
        )
    return _SYNONYMS.get(name, name)


def activation_code(activation: object) -> int:
    """The activation's value in the C ABI's gemmery_activation."""
    return ACTIVATIONS.index(activation_named(activation))


def fitted_scales(
    kind: str, given: Sequence[View | None], m: int, b_shape: Sequence[int]
) -> list[View] | None:
    """A's and B's scales in the shapes that the kernels take, or None if they are another kind."""
    if [view is not None for view in given] != [bool(each) for each in SCALINGS[kind]]:
        return None
    *stack, k, n = b_shape
    of_a, of_b = scale_shapes(kind, m, n, k)
    pairs = zip(given, (of_a, (*stack, *of_b)), strict=True)
    fitted = [_reshaped(view, shape) for view, shape in pairs if view]
    return None if None in fitted else [view for view in fitted if view]


def _reshaped(view: View, shape: tuple[int, ...]) -> View | None:
    """The view in that shape, if the two differ only in dimensions of 1."""
    given = [(n, stride) for n, stride in zip(view.shape, view.strides, strict=True) if n != 1]
    if [n for n, _ in given] != [n for n in shape if n != 1]:
        return None
    strides = iter(stride for _, stride in given)
    return View(
        view.address, view.dtype, shape, tuple(1 if n == 1 else next(strides) for n in shape)
    )
