"""Convolution in fp64, how far a kernel may be from it, and PyTorch's own as the baseline."""

import itertools
import math
import sys
from typing import Any

import numpy as np

from gemmery.calls.gemm_abi import ACTIVATIONS
from gemmery.contracts.tolerance import Tolerance

_STEEPEST = 1.13  # the largest slope of any activation, which is GELU's


def reference(x: Any, weight: Any, bias: Any, residual: Any, activation: int, **sizes: Any) -> Any:
    """The output, from NumPy's arrays or from PyTorch's on any device, a tap at a time."""
    xp = np if isinstance(x, np.ndarray) else sys.modules["torch"]
    groups, batch, out_channels = sizes["groups"], x.shape[0], weight.shape[0]
    (rows, height, row_taps), (columns, width, column_taps) = (
        _axis(size, axis, sizes) for size, axis in zip(x.shape[1:3], "hw", strict=True)
    )
    padded = xp.zeros((batch, height, width, x.shape[3]), dtype=x.dtype, device=x.device)
    padded[:, rows, columns] = x
    out: Any = 0
    for (i, down), (j, across) in itertools.product(enumerate(row_taps), enumerate(column_taps)):
        pixels = padded[:, down, across]
        inputs = pixels.reshape(-1, groups, weight.shape[3]).swapaxes(0, 1)
        tap = weight[:, i, j].reshape(groups, -1, weight.shape[3]).swapaxes(1, 2)
        out = out + (inputs * tap if weight.shape[3] == 1 else inputs @ tap)
    out = out.swapaxes(0, 1).reshape(*pixels.shape[:3], out_channels)
    out = _activate(xp, ACTIVATIONS[activation], out if bias is None else out + bias)
    return out if residual is None else out + residual


def _axis(size: int, axis: str, sizes: dict[str, int]) -> tuple[slice, int, list[slice]]:
    """Where the image lies in its padding, the padded length, and what each tap reads."""
    kernel, stride, padding, dilation, extra = (
        sizes[f"{name}_{axis}"] for name in ("kernel", "stride", "padding", "dilation", "extra")
    )
    length = size + 2 * padding + extra
    starts = length - dilation * (kernel - 1)
    taps = [slice(tap * dilation, tap * dilation + starts, stride) for tap in range(kernel)]
    return slice(padding, padding + size), length, taps


def _activate(xp: Any, name: str, x: Any) -> Any:
    if name == "relu":
        return xp.where(x < 0, 0, x)
    if name == "silu":
        return x * (1 + xp.tanh(x / 2)) / 2
    if name == "gelu_tanh":
        return x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    if name == "gelu":
        import scipy.special  # It takes a while to import.

        return x * (scipy.special if xp is np else xp.special).ndtr(x)
    return x


def tolerance(
    dtype: str, in_channels: int, groups: int, kernel_h: int, kernel_w: int, activation: int
) -> Tolerance:
    """The bound of a GEMM's linear layer, with a K that is all that one output sums."""
    k = in_channels // groups * kernel_h * kernel_w
    error = 2**-23 * (k / 4 + 64) * math.sqrt(k)
    return Tolerance.one_rounding(dtype, 2**-21, error * (_STEEPEST if activation else 1))


def baseline(x: Any, weight: Any, bias: Any, residual: Any, activation: int, **sizes: Any) -> Any:
    """PyTorch's unfused operators, on channels-last tensors and with cuDNN's autotuning."""
    import torch
    import torch.nn.functional as F

    stride, padding, dilation, extra = (
        (sizes[f"{name}_h"], sizes[f"{name}_w"])
        for name in ("stride", "padding", "dilation", "extra")
    )
    x, weight = x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2)
    if any(extra):
        x = F.pad(x, (0, extra[1], 0, extra[0]))
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        out = F.conv2d(x, weight, bias, stride, padding, dilation, sizes["groups"])
    if ACTIVATIONS[activation] == "gelu_tanh":
        out = F.gelu(out, approximate="tanh")
    elif activation:
        out = getattr(F, ACTIVATIONS[activation])(out)
    return out if residual is None else out + residual.permute(0, 3, 1, 2)
