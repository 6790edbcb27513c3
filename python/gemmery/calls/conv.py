"""`Library.conv2d`. The call itself has its channels last, so the method only moves axes."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from ..runtime.abi import ABSENT, Binary, View, declared_arguments
from ..runtime.errors import OperandError, UnsupportedError
from ..runtime.plans import Arrays, Call, describes
from .caller import Caller
from .gemm_abi import activation_code
from .kernels import find_kernels
from .operands import folded, is_symbolic

# The sizes that no tensor reveals, with their defaults. The extra padding is below and right.
SETTINGS = {
    "stride_h": 1, "stride_w": 1, "padding_h": 0, "padding_w": 0, "dilation_h": 1, "dilation_w": 1,
    "groups": 1, "extra_h": 0, "extra_w": 0,
}  # fmt: skip
_X, _WEIGHT, _BIAS, _RESIDUAL, _OUT = range(5)
_LARGEST = 2**31 - 1


class ConvCalls(Caller):
    """The method for convolution."""

    def conv2d(
        self,
        x: Any,
        weight: Any,
        bias: Any = None,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        activation: str | None = None,
        residual: Any = None,
        *,
        kernel: str | None = None,
        options: str | None = None,
    ) -> Any:
        """Returns activation(conv2d(x, weight) + bias) + residual, with `F.conv2d`'s arguments.

        As in PyTorch, the result is channels-last if x or the weight is. Other formats are copied.
        """
        rank = _rank("x", x, (3, 4), "(batch, channels, height, width), with or without the batch")
        _rank("weight", weight, (4,), "(out_channels, in_channels / groups, height, width)")
        if residual is not None:
            missing = 4 - _rank(
                "residual", residual, range(rank + 1), "broadcastable to the result"
            )
            residual = _moved(residual[(None,) * missing] if missing else residual, (0, 2, 3, 1))
        x = x if rank == 4 else x[None]
        arrays = (_moved(x, (0, 2, 3, 1)), _moved(weight, (0, 2, 3, 1)), bias, residual, None)
        window = _frozen(stride), _frozen(padding), _frozen(dilation)
        [out] = self._call(
            "conv2d", arrays, (_OUT,), (*window, groups, activation, kernel, options)
        )
        out = _moved(out, (0, 3, 1, 2))
        if not (has_channels_last(x) or has_channels_last(weight)):
            out = out.contiguous() if hasattr(out, "permute") else out.copy(order="C")
        return out if rank == 4 else out[0]


def _rank(name: str, array: Any, ranks: Sequence[int], form: str) -> int:
    if not hasattr(array, "ndim"):
        raise OperandError(
            f"type: {name} is a {type(array).__name__}, not a NumPy, PyTorch or CuPy array"
        )
    if array.ndim not in ranks:
        raise OperandError(f"rank: {name} has rank {array.ndim}, and must be {form}")
    return int(array.ndim)


def _moved(array: Any, axes: tuple[int, ...]) -> Any:
    return array.permute(axes) if hasattr(array, "permute") else array.transpose(axes)


def has_channels_last(array: Any) -> bool:
    _, channel, row, column = array.stride() if hasattr(array, "permute") else array.strides
    return bool(channel < row or channel < column)


def _frozen(setting: Any) -> Any:
    return tuple(setting) if isinstance(setting, list | tuple) else setting


def _pair(name: str, given: Any, least: int) -> tuple[int, int]:
    values = given if isinstance(given, tuple) else (given,)
    if len(values) not in (1, 2) or not all(
        isinstance(each, Integral) and least <= int(each) <= _LARGEST for each in values
    ):
        raise OperandError(
            f"{name}: it is {given!r:.60}, and must be one or two whole numbers from {least} to "
            f"{_LARGEST}" + ', or "same" or "valid"' * (name == "padding")
        )
    return int(values[0]), int(values[-1])


def window_settings(
    kernel: Sequence[int], stride: Any, padding: Any, dilation: Any, groups: Any
) -> dict[str, int]:
    """The values of SETTINGS that `F.conv2d`'s arguments mean, for a kernel of that size."""
    if not isinstance(groups, Integral) or not 1 <= int(groups) <= _LARGEST:
        raise OperandError(f"groups: it is {groups!r:.60}, and must be a whole number from 1")
    strides, dilations, extras = _pair("stride", stride, 1), _pair("dilation", dilation, 1), (0, 0)
    if isinstance(padding, str) and padding == "same":
        if strides != (1, 1):
            raise OperandError(f'padding: "same" needs a stride of 1, and it is {stride}')
        totals = (d * max(int(k) - 1, 0) for d, k in zip(dilations, kernel, strict=True))
        padding, extras = zip(*(divmod(total, 2) for total in totals), strict=True)
    paddings = _pair(
        "padding", 0 if isinstance(padding, str) and padding == "valid" else padding, 0
    )
    return dict(zip(SETTINGS, (*strides, *paddings, *dilations, int(groups), *extras), strict=True))


def output_extents(
    image: Sequence[int], kernel: Sequence[int], settings: Mapping[str, int]
) -> list[int]:
    """The output's height and width, which are below 1 if the kernel does not fit."""
    extents = []
    for i, axis in enumerate("hw"):
        padded = image[i] + 2 * settings[f"padding_{axis}"] + settings[f"extra_{axis}"]
        reach = settings[f"dilation_{axis}"] * (kernel[i] - 1) + 1
        extents.append((padded - reach) // settings[f"stride_{axis}"] + 1)
    return extents


def _output_shape(x: View, weight: View, settings: dict[str, int]) -> tuple[int, ...]:
    groups, (out_channels, *kernel, per_group) = settings["groups"], weight.shape
    if not (per_group and all(kernel)):
        shape = (out_channels, per_group, *kernel)
        raise OperandError(f"shape: the weight is {shape}, which has no input channels or no taps")
    if x.shape[3] != groups * per_group:
        raise OperandError(
            f"shape: x has {x.shape[3]} channels, and the weight takes {per_group} for each of "
            f"{groups} groups"
        )
    if out_channels % groups:
        raise OperandError(f"groups: {groups} does not divide the {out_channels} output channels")
    extents = output_extents(x.shape[1:3], kernel, settings)
    for name, size, extent in zip(("height", "width"), x.shape[1:3], extents, strict=True):
        if extent < 1:
            raise OperandError(
                f"shape: the kernel, with its dilation, is larger than the {name} of {size} with "
                "its padding"
            )
    return (x.shape[0], *extents, out_channels)


def _in_place(view: View) -> bool:
    """Whether the channels are contiguous, and the other axes lie outside them in order."""
    if is_symbolic(view):
        return True
    least = 1
    for extent, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        if extent > 1 and stride < least:
            return False
        least = max(least, extent * stride * (extent > 1))
    return view.shape[-1] == 1 or view.strides[-1] == 1


def _residual(arrays: Arrays, shape: tuple[int, ...]) -> View:
    view = arrays.view("residual", _RESIDUAL)
    if any(own != 1 and own != whole for own, whole in zip(view.shape, shape, strict=True)):
        given, wanted = ((n, c, h, w) for n, h, w, c in (view.shape, shape))
        raise OperandError(f"shape: residual is {given}, and does not broadcast to {wanted}")
    is_matrix = view.shape == shape and _in_place(view) and folded(view)
    return view if is_matrix else arrays.contiguous(_RESIDUAL, shape)


@describes("conv2d")
def _conv2d(
    binary: Binary,
    arrays: Arrays,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    activation: str | None,
    kernel: str | None,
    options: str | None,
) -> Call:
    x, weight = arrays.view("x", _X), arrays.view("weight", _WEIGHT)
    settings = window_settings(weight.shape[1:3], stride, padding, dilation, groups)
    shape, bias = _output_shape(x, weight, settings), arrays.optional("bias", _BIAS)
    if bias and bias.shape != shape[3:]:
        raise OperandError(f"shape: bias is {bias.shape}, and there are {shape[3]} output channels")
    residual = _residual(arrays, shape) if arrays.has(_RESIDUAL) else None
    for name, view in (("weight", weight), ("bias", bias), ("residual", residual)):
        if view and view.dtype != x.dtype:
            raise OperandError(f"dtype: {name} is {view.dtype}, and x is {x.dtype}")
    dtypes = sorted({each.dtype for each in find_kernels(binary, "conv")})
    if not dtypes:
        raise UnsupportedError(
            f"operation: this library for {binary.arch} has no convolution; "
            "`scons sweep=conv package` builds it"
        )
    if x.dtype not in dtypes:
        raise UnsupportedError(f"dtype: x is {x.dtype}; this library has {', '.join(dtypes)}")

    operands = [
        ABSENT if view is None else view if _in_place(view) else arrays.contiguous(position)
        for position, view in enumerate((x, weight, bias))
    ]
    operands += [residual or ABSENT, arrays.output("out", _OUT, shape, x.dtype)]
    values = settings | {"activation": activation_code(activation)}
    arguments = declared_arguments(dict.fromkeys(values, "int32"), values)
    return Call("conv", operands, arguments, kernel, options)
