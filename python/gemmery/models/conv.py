"""Runs nn.Conv2d on the release, and describes its calls for a recording. Dynamo traces this.

A layer's output pixels take the place of a linear layer's tokens, as the M that a tuned problem
stands for.
"""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..calls.conv import SETTINGS, has_channels_last, output_extents, window_settings
from ..calls.kernels import find_kernels
from ..pickles import PickledByName, library_from
from ..pytorch.coverage import Ranges, spans, winning_ranges
from ..pytorch.gradients import DTYPE_NAMES, dtype_name, is_among
from ..pytorch.tracing import constant_when_compiling
from ..runtime.errors import DeviceError
from ..runtime.release import Release
from .bytecode import name_of
from .classes import attach, is_ordinary, original_class
from .entries import entry_for
from .layer_kind import LayerKind, Recorded
from .linears import LEAST_TRAINED_FLOPS
from .products import Route, Router, computed_in, is_intercepted, is_served, part_on
from .summary import EVERY_COUNT, LayerUse

_conv2d, _is_dynamo_compiling = torch.conv2d, torch.compiler.is_dynamo_compiling
_forward, _conv_forward = torch.nn.Conv2d.forward, torch.nn.Conv2d._conv_forward
_STOCK = "torch.nn.modules.conv.Conv2d."
_NOT_CHANNELS_LAST = "the model is not channels-last; call .to(memory_format=torch.channels_last)"


class Layer(NamedTuple):
    """A convolution's problem, without its dtype and its images' sizes."""

    in_channels: int
    out_channels: int
    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    padding_h: int
    padding_w: int
    dilation_h: int
    dilation_w: int
    groups: int
    extra_h: int
    extra_w: int
    bias: bool

    def __str__(self) -> str:
        kind = f"{self.kernel_h}x{self.kernel_w} conv on M output pixels"
        channels = f"{self.in_channels} to {self.out_channels} channels"
        window = (f"{name} {x}" for name, x in self.unusual_settings().items())
        return ", ".join((kind, channels, *window, *["bias"] * self.bias))

    def unusual_settings(self) -> dict[str, int]:
        return {k: x for k, x in self._asdict().items() if x != SETTINGS.get(k, x)}


def _layer(weight: Sequence[int], has_bias: bool, *window: Any) -> Layer:
    """`window` has the stride, padding, dilation and groups, as F.conv2d takes them."""
    settings = window_settings(weight[2:], *window).values()
    return Layer._make((weight[1] * window[3], weight[0], *weight[2:], *settings, has_bias))


def _window(conv: Any) -> tuple[Any, ...]:
    """Padding of another kind than zeros is added beforehand."""
    return (
        conv.stride,
        conv.padding if conv.padding_mode == "zeros" else 0,
        conv.dilation,
        conv.groups,
    )


def layer_of(conv: Any) -> Layer:
    return _layer(conv.weight.shape, conv.bias is not None, *_window(conv))


def _has_conv(library: Any) -> bool:
    return any(find_kernels(part.binary, "conv") for part in library._release.parts.values())


def obstacle_in(conv: Any) -> str:
    """Why the release cannot take over the layer, or "" if it can."""
    cls, own = original_class(conv), vars(conv)
    if "_hf_hook" in own:
        return "a hook of Hugging Face's accelerate moves or offloads it"
    if any(
        name in own or name_of(getattr(cls, name)) != _STOCK + name
        for name in ("forward", "_conv_forward")
    ):
        return "it has a forward of its own"
    if type(conv._parameters.get("weight")) is not torch.nn.Parameter or conv.weight.dim() != 4:
        return "its weight is not a plain parameter"
    if cls.__call__ is not torch.nn.Module.__call__ or not is_ordinary(conv):
        return "its class has special methods of its own"
    return ""


def _pixels(problem: Mapping[str, int]) -> int:
    kernel = problem["kernel_h"], problem["kernel_w"]
    extents = output_extents((problem["height"], problem["width"]), kernel, problem)
    return problem["batch"] * math.prod(extents)


def _route_of(layer: Layer, everywhere: bool, part: Release, dtype: str) -> Route:
    """A problem without a bias stands for a layer with one too, since the release fuses it."""
    if not find_kernels(part.binary, "conv", dtype):
        return Route("", [], ())
    sizes = {k: x for k, x in layer._asdict().items() if k not in ("extra_h", "extra_w", "bias")}
    choices = [
        {"M": _pixels(each), "N": 0, "K": 0, "dtype": "", "layout": "", "speedup": each["speedup"]}
        for fusion in ([], ["bias"])[: 1 + layer.bias]
        for each in part.choices
        if each.items() >= {"operation": "conv", "dtype": dtype, **sizes}.items()
        and each["sizes"].split(":")[1:] == fusion
    ]
    tuned = spans(choices, "gemm", "", "", (None, 0, 0))
    return Route("conv", tuned, EVERY_COUNT if everywhere else winning_ranges(tuned))


def could_run(router: Router, conv: Any) -> bool:
    """Whether any dtype, device and format would do, since a model may be converted later."""
    return any(
        _route_of(layer_of(conv), router.everywhere, part, dtype).rows
        for part in router.library._release.parts.values()
        for dtype in DTYPE_NAMES.values()
    )


def format_obstacle(router: Router, weight: Any) -> str:
    """The release won on channels-last tensors, and would have to copy any others."""
    is_pointwise = weight.shape[1:].numel() == 1  # Such a weight has no format.
    return (
        "" if router.everywhere or is_pointwise or has_channels_last(weight) else _NOT_CHANNELS_LAST
    )


@functools.lru_cache(maxsize=4096)
def _routed(
    path: str, checksum: str, everywhere: bool, device: Any, dtype: Any, *described: Any
) -> tuple[Ranges, tuple[int, ...]]:
    """The values of M that the release runs, and then the layer's settings."""
    layer = _layer(*described)
    try:
        part = part_on(library_from(path, checksum), device)
    except DeviceError:
        return (), ()
    rows = _route_of(layer, everywhere, part, DTYPE_NAMES.get(dtype, "")).rows
    return rows, tuple(getattr(layer, name) for name in SETTINGS)


@constant_when_compiling
def _routed_once(*arguments: Any) -> tuple[Ranges, tuple[int, ...]]:
    return _routed(*arguments)


class ConvRunner(PickledByName):
    """Takes the place of nn.Conv2d's forward."""

    def __init__(self, router: Router) -> None:
        self.router = router

    def renewed(self, conv: Any) -> "ConvRunner":
        return self

    def identity(self) -> Hashable:
        return self.router.identity()

    def run(self, conv: Any, forward: Any, arguments: tuple[Any, ...]) -> Any:
        is_stock = forward is _forward and F.conv2d is _conv2d and len(arguments) == 1
        is_patched = "_conv_forward" in vars(conv) or type(conv)._conv_forward is not _conv_forward
        if is_patched or not is_stock:
            return forward(conv, *arguments)
        x, weight, bias = arguments[0], conv.weight, conv.bias
        if not is_served(x):
            return conv._conv_forward(x, weight, bias)
        if conv.padding_mode != "zeros":
            x = F.pad(x, conv._reversed_padding_repeated_twice, mode=conv.padding_mode)
        window = _window(conv)
        convolve = self.router.library.conv2d if self._takes(x, weight, bias, window) else F.conv2d
        return convolve(x, weight, bias, *window)

    def _takes(self, x: Any, weight: Any, bias: Any, window: tuple[Any, ...]) -> bool:
        """Whether the release runs this call. PyTorch gets the invalid ones, to refuse them."""
        router, dtype = self.router, computed_in(x)
        for tensor in (weight,) if bias is None else (weight, bias):
            if not is_served(tensor) or computed_in(tensor) != dtype or tensor.device != x.device:
                return False
        if x.dim() not in (3, 4) or weight.dim() != 4 or not (x.numel() and weight.numel()):
            return False
        if x.shape[-3] != weight.shape[1] * window[3] or is_intercepted():
            return False
        if format_obstacle(router, weight) or (bias is not None and bias.shape != weight.shape[:1]):
            return False
        routed = _routed_once if _is_dynamo_compiling() else _routed
        path, checksum = router.library._origin
        shape = tuple([int(extent) for extent in weight.shape])
        window = tuple([tuple(each) if isinstance(each, list) else each for each in window])
        rows, settings = routed(
            path, checksum, router.everywhere, x.device, dtype, shape, bias is not None, *window
        )
        if not rows:
            return False
        height, width = output_extents(x.shape[-2:], shape[2:], dict(zip(SETTINGS, settings)))  # noqa: B905
        if height < 1 or width < 1 or router.everywhere:
            return bool(height > 0 and width > 0)
        pixels = height * width * (x.shape[0] if x.dim() == 4 else 1)
        if torch.compiler.is_compiling() or type(pixels) is not int:
            return is_among(pixels, rows)
        is_trained = torch.is_grad_enabled() and (weight.requires_grad or x.requires_grad)
        if is_trained and 2 * pixels * weight.numel() < LEAST_TRAINED_FLOPS[x.device.type]:
            return False
        return any(first <= pixels <= last for first, last in rows)


def _install(router: Router, name: str, module: Any, obstacle: str) -> LayerUse | None:
    if not _has_conv(router.library):
        return None
    if obstacle := obstacle or obstacle_in(module):
        return LayerUse(name, type(module).__name__, (), obstacle)
    if could_run(router, module):
        attach(module, ConvRunner(router))
    layer = layer_of(module)
    route = functools.partial(_route_of, layer, router.everywhere)
    use = entry_for(router, name, str(layer), module.weight, route)
    obstacle = format_obstacle(router, module.weight)
    return replace(use, rows=(), reason=obstacle) if use.rows and obstacle else use


def _recorded(arguments: Sequence[Any]) -> Recorded | None:
    """A sweep's row for a call of aten.convolution, or None if it is no forward 2-D convolution."""
    x, weight, bias, stride, padding, dilation, is_transposed, _, groups = arguments
    if is_transposed or not (is_served(x) and is_served(weight)) or weight.dim() != 4:
        return None
    if not (x.numel() and weight.numel()):
        return None
    layer = _layer(weight.shape, bias is not None, *map(tuple, (stride, padding, dilation)), groups)
    images = {"batch": x.shape[0], "height": x.shape[2], "width": x.shape[3]}
    sizes = dict(zip(Layer._fields[:4], layer, strict=False))
    dtype = dtype_name(x.dtype)
    biased = {"bias": True} if layer.bias else {}
    problem = {**images, **sizes, **layer.unusual_settings(), **biased, "dtype": dtype}
    return Recorded("conv.yaml", problem, {})


KIND = LayerKind(
    lambda module: isinstance(module, torch.nn.Conv2d),
    _install,
    record_operators={torch.ops.aten.convolution: _recorded},
)
