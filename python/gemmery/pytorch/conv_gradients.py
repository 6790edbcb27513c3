"""The gradients of `conv2d`, which PyTorch computes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..calls.conv import window_settings


def conv_gradients(
    gradient: Any,
    tensors: Sequence[Any],
    needed: Sequence[Any],
    window: Sequence[Any],
    through_activation: Callable[[Any, Any], Any] | None,
) -> list[Any]:
    """The gradients of x, the weight, the bias and the residual, with their channels last.

    `through_activation` takes the gradient and the activation's input, which is recomputed.
    """
    x, weight, bias, residual, _ = tensors
    of_residual = gradient.sum_to_size(residual.shape) if needed[3] else None
    if not any(needed[:3]):
        return [None, None, None, of_residual]
    settings = window_settings(weight.shape[1:3], *window)
    stride, padding, dilation, extra = (
        [settings[f"{name}_h"], settings[f"{name}_w"]]
        for name in ("stride", "padding", "dilation", "extra")
    )
    _, height, width, _ = x.shape
    gradient, x, weight = (each.permute(0, 3, 1, 2) for each in (gradient, x, weight))
    if any(extra):
        x = F.pad(x, (0, extra[1], 0, extra[0]))
    groups = settings["groups"]
    if through_activation:
        sums = F.conv2d(x, weight, bias, stride, padding, dilation, groups)
        gradient = through_activation(gradient, sums)
    of_x, of_weight, of_bias = torch.ops.aten.convolution_backward(
        gradient, x, weight, weight.shape[:1], stride, padding, dilation, False, [0, 0], groups,
        [bool(each) for each in needed[:3]],
    )  # fmt: skip
    return [
        of_x[:, :, :height, :width].permute(0, 2, 3, 1) if needed[0] else None,
        of_weight.permute(0, 2, 3, 1) if needed[1] else None,
        of_bias if needed[2] else None,
        of_residual,
    ]
