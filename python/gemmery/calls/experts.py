"""`Library.experts`. The kernels check the shapes too, so that C and Python agree."""

import math
from numbers import Integral, Real
from typing import Any

from ..runtime.abi import ABSENT, Binary, View, declared_arguments
from ..runtime.errors import OperandError, UnsupportedError
from ..runtime.plans import Arrays, Call, describes
from .caller import Caller
from .gemm_abi import activation_code
from .kernels import find_kernels
from .operands import as_matrix, is_symbolic, rows_of
from .quantized import PackedWeight

DENSE = "dense"  # the variant whose weights have the tokens' dtype
SETTINGS = {"skew": 0}
# Each scalar's default and dtype. A limit of 0 is none.
SCALARS = {
    "activation": (activation_code("silu"), "int32"),
    "interleaved": (0, "int32"),
    "alpha": (1.0, "fp32"),
    "limit": (0.0, "fp32"),
    "up_offset": (0.0, "fp32"),
}
_GATE_UP, _DOWN, _IDS, _WEIGHTS, _OUT, _GATE_UP_BIAS, _DOWN_BIAS = range(1, 8)  # positions
_ALIGNMENT = 16  # bytes, which a GPU's copies need of an address and of each stride


def operation_name(weights: str, is_transposed: bool) -> str:
    if weights != DENSE:
        return f"experts_{weights}"
    return "experts_transposed" if is_transposed else "experts"


class ExpertsCalls(Caller):
    """The method for a mixture of experts."""

    def experts(
        self,
        x: Any,
        gate_up: Any,
        down: Any,
        ids: Any,
        weights: Any,
        activation: str | None = "silu",
        *,
        gate_up_bias: Any = None,
        down_bias: Any = None,
        interleaved: bool = False,
        alpha: float = 1.0,
        limit: float | None = None,
        up_offset: float = 0.0,
        skew: int = 0,
        out: Any = None,
        kernel: str | None = None,
        options: str | None = None,
    ) -> Any:
        """Returns each token's weighted sum of down[e] @ (activation(gate) * up), for its ids e.

        x is (tokens, H), gate_up is (experts, 2 I, H) and down is (experts, H, I). ids and weights
        are (tokens, top_k), and an id of -1 skips its slot. The gate's rows come first, or
        alternate with the up's if `interleaved`. In full, an expert's activations are
        activation(alpha * min(gate, limit)) / alpha * (clip(up, -limit, limit) + up_offset).
        """
        packing: tuple[Any, ...] = ()
        if type(gate_up) is PackedWeight or type(down) is PackedWeight:
            if type(gate_up) is not type(down) or gate_up.format != down.format:
                raise OperandError("down: it must be packed as gate_up is")
            if len(gate_up.shape) != 3 or len(down.shape) != 3:
                raise OperandError("rank: a packed weight of experts must be (experts, N, K)")
            packing = (gate_up.format, *gate_up.shape, *down.shape)
            gate_up, down = gate_up.array, down.array
        arrays = (x, gate_up, down, ids, weights, out, gate_up_bias, down_bias)
        settings = (activation, interleaved, alpha, limit, up_offset, skew, kernel, options)
        return self._call("experts", arrays, (_OUT,), (*settings, *packing))[0]


@describes("experts")
def _experts(
    binary: Binary, arrays: Arrays, activation: object, interleaved: object, alpha: object,
    limit: object, up_offset: object, skew: object, kernel: str | None, options: str | None,
    format: str = DENSE, *packed_shapes: int,
) -> Call:  # fmt: skip
    values = _scalars(activation, interleaved, alpha, limit, up_offset, skew)
    x, gate_up, down = (arrays.view(name, i) for i, name in enumerate(("x", "gate_up", "down")))
    shapes = (
        (packed_shapes[:3], packed_shapes[3:]) if packed_shapes else (gate_up.shape, down.shape)
    )
    _check_shapes(x.shape, *shapes)
    is_transposed = format == DENSE and _lies_transposed(gate_up)
    operation = _operation(binary, x.dtype, format, is_transposed)
    if format != DENSE:
        gate_up = _by_rows(gate_up, shapes[0][1] // 2)
    elif is_transposed:
        gate_up, down = _swapped(gate_up), _swapped(down)

    rows = rows_of(arrays, 0, "x")
    if binary.arch != "cpu" and not _is_aligned(rows):
        rows = as_matrix("x", arrays.contiguous(0))
    operands = [rows, gate_up, down]
    for position, name in ((_IDS, "ids"), (_WEIGHTS, "weights")):
        shape = arrays.view(name, position).shape
        if not shape or shape[:-1] not in (x.shape[:-1], rows.shape[:1]):
            raise OperandError(f"shape: x is {x.shape} and {name} is {shape}, not (tokens, top_k)")
        operands.append(rows_of(arrays, position, name))
    operands.append(as_matrix("out", arrays.output("out", _OUT, x.shape, x.dtype)))
    for position, name in ((_GATE_UP_BIAS, "gate_up_bias"), (_DOWN_BIAS, "down_bias")):
        bias = arrays.optional(name, position) or ABSENT
        is_strided = bias.shape and bias.strides[-1] != 1
        operands.append(arrays.contiguous(position) if is_strided else bias)
    dtypes = dict.fromkeys(SETTINGS, "int32") | {name: each[1] for name, each in SCALARS.items()}
    return Call(operation, operands, declared_arguments(dtypes, values), kernel, options)


def _scalars(
    activation: object, interleaved: Any, alpha: Any, limit: Any, up_offset: Any, skew: Any
) -> dict[str, float]:
    if not isinstance(interleaved, Real) or interleaved not in (False, True):
        raise OperandError(f"interleaved: it is {interleaved!r:.60}, and must be True or False")
    if not isinstance(skew, Integral) or not 0 <= int(skew) < 2**31:
        raise OperandError(f"skew: it is {skew!r:.60}, and must be a whole number from 0")
    numbers = {
        "alpha": alpha,
        "limit": math.inf if limit is None else limit,
        "up_offset": up_offset,
    }
    for name, value in numbers.items():
        if not isinstance(value, Real):
            raise OperandError(f"{name}: it is {value!r:.60}, and must be a number")
    if not numbers["limit"] > 1e-38:
        raise OperandError(f"limit: it is {limit}, and must be above 0, or None")
    flags = {"activation": activation_code(activation), "interleaved": int(bool(interleaved))}
    return {**numbers, **flags, "limit": limit or 0.0, "skew": int(skew)}


def _check_shapes(x: tuple[int, ...], gate_up: tuple[int, ...], down: tuple[int, ...]) -> None:
    if x and len(down) == 3 and down[1] == x[-1] and gate_up == (down[0], 2 * down[2], x[-1]):
        return
    is_swapped = len(down) == 3 and gate_up == (down[0], down[2], 2 * down[1])
    raise OperandError(
        f"shape: x is {x}, gate_up is {gate_up} and down is {down}; they must be (tokens, H), "
        "(experts, 2 I, H) and (experts, H, I)"
        + ("; pass transposed weights as gate_up.mT and down.mT" if is_swapped else "")
    )


def _lies_transposed(weight: View) -> bool:
    return bool(weight.strides[1] == 1 and weight.strides[2] != 1)


def _swapped(weight: View) -> View:
    shape, strides = ((each[0], each[2], each[1]) for each in (weight.shape, weight.strides))
    return weight._replace(shape=shape, strides=strides)


def _is_aligned(rows: View) -> bool:
    return is_symbolic(rows) or (rows.address | 2 * rows.strides[0]) % _ALIGNMENT == 0


def _by_rows(packed: View, intermediate: int) -> View:
    """A packed gate_up as the kernels take it: (experts, 2, intermediate, a row's bytes)."""
    if intermediate % 32:
        raise UnsupportedError(f"shape: packed experts need I to divide by 32, not {intermediate}")
    if len(packed.shape) != 3 or packed.shape[1] * 32 != intermediate:
        raise OperandError(f"shape: gate_up's bytes are {packed.shape}, unlike pack_weight's")
    experts, tiles, line = packed.shape
    if packed.strides[2] != 1 or (tiles > 1 and packed.strides[1] != line):
        raise OperandError("strides: a packed gate_up must have no gaps within an expert")
    share = line // 64
    strides = (packed.strides[0], intermediate * share, share, 1)
    return packed._replace(shape=(experts, 2, intermediate, share), strides=strides)


def _operation(binary: Binary, dtype: str, format: str, is_transposed: bool) -> str:
    if not (kernels := find_kernels(binary, "experts")):
        raise UnsupportedError(
            f"operation: this library for {binary.arch} has no experts; "
            "`scons sweep=experts package` builds them for sm_90a and cpu"
        )
    operation = operation_name(format, is_transposed)
    if not (dtypes := sorted({each.dtype for each in kernels if each.operation == operation})):
        raise UnsupportedError(
            "operation: this library lacks the variant "
            f"{{weights: {format}, transposed: {str(is_transposed).lower()}}} of experts"
        )
    if dtype not in dtypes:
        raise UnsupportedError(f"dtype: x is {dtype}; this library has {', '.join(dtypes)}")
    return operation
