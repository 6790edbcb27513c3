"""A layer's product, and whether the release or PyTorch runs a call of it. Dynamo traces this."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ..calls.kernels import find_kernels
from ..calls.quantized import PackedWeight
from ..pickles import PickledByName, library_from
from ..pytorch.coverage import Ranges, Span, spans, winning_ranges
from ..pytorch.custom_op import is_transformed
from ..pytorch.gradients import DTYPE_NAMES, is_among
from ..pytorch.rules import autocast_dtype
from ..pytorch.tensors import PLAIN_TYPES, check_device
from ..pytorch.tracing import constant_when_compiling
from ..runtime.errors import DeviceError
from ..runtime.release import Release
from .summary import EVERY_COUNT

# Tracers put the last two in the place of plain tensors. Other subclasses have their own products.
SERVED_TYPES = (*PLAIN_TYPES, FakeTensor, FunctionalTensor)
_FEW_TOKENS = ((1, 16),)  # for which packed projections are one launch
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_is_compiling = torch.compiler.is_compiling
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


class Product(NamedTuple):
    """A layer's GEMM problem, without the dtype and M."""

    layer: str  # linear or gated
    layout: str  # or the format of a packed weight
    n: int
    k: int
    bias: bool = False
    activation: str = "none"
    residual: bool = False
    parts: tuple[int, ...] = ()  # the widths of the projections in N, if there are several

    @property
    def fusion(self) -> tuple[str, ...]:
        """What is fused into the product, as the words that follow a problem's sizes."""
        parts = "+".join(map(str, self.parts))
        words = ("bias" * self.bias, self.activation, "residual" * self.residual, parts)
        return tuple(word for word in words if word not in ("", "none"))

    @property
    def is_packed(self) -> bool:
        return self.layout not in ("rcr", "rrr")


class Route(NamedTuple):
    """How one arch's release serves a product in one dtype."""

    operation: str  # empty if the release has no kernel
    spans: list[Span]
    rows: Ranges


def route_in(part: Release, product: Product, dtype: str, everywhere: bool) -> Route:
    """The best route among the layer's own kernels and, if nothing is fused, the plain GEMMs."""
    binary, layer, layout = part.binary, product.layer, product.layout
    if product.is_packed:
        kernels = find_kernels(binary, "quantized", dtype, weights=layout, layer=layer)
        if not kernels or kernels[0].projections < len(product.parts):
            return Route("", [], ())
        return Route(kernels[0].operation, [], _FEW_TOKENS if product.parts else EVERY_COUNT)
    kernels = find_kernels(binary, "gemm_layer", dtype, layer=layer, output=dtype, scales="")
    kernels = [each for each in kernels if each.projections >= len(product.parts)]
    if layer == "linear" and not product.fusion:
        kernels += find_kernels(binary, "gemm", dtype)
    routes, sizes = [], (None, product.n, product.k)
    for operation in dict.fromkeys(each.operation for each in kernels if each.layout == layout):
        tuned = spans(part.choices, operation, dtype, layout, sizes, product.fusion)
        routes.append(Route(operation, tuned, EVERY_COUNT if everywhere else winning_ranges(tuned)))
    return max(routes, key=lambda r: (bool(r.rows), bool(r.spans)), default=Route("", [], ()))


def part_on(library: Any, device: Any) -> Release:
    """The part of the release that serves the device. Raises DeviceError if there is none."""
    part: Release = library._release.part_on(device)
    check_device(part.binary, device)
    return part


@functools.lru_cache(maxsize=4096)
def _routed(
    path: str, checksum: str, everywhere: bool, device: Any, dtype: Any, *product: Any
) -> tuple[str, Ranges]:
    try:
        part = part_on(library_from(path, checksum), device)
    except DeviceError:
        return "", ()
    route = route_in(part, Product(*product), DTYPE_NAMES.get(dtype, ""), everywhere)
    return route.operation, route.rows


@constant_when_compiling
def _routed_once(*arguments: Any) -> tuple[str, Ranges]:
    return _routed(*arguments)


def computed_in(tensor: Any) -> Any:
    """The dtype in which PyTorch would multiply the tensor."""
    if _is_dynamo_compiling() or _is_any_autocast_enabled():
        return autocast_dtype(tensor) or tensor.dtype
    return tensor.dtype


def is_served(tensor: Any) -> bool:
    """Whether this is a dense tensor of a type that the release may multiply."""
    return type(tensor) in SERVED_TYPES and tensor.layout is torch.strided and not tensor.is_nested


def is_intercepted() -> bool:
    """Whether a transform or a mode may give PyTorch's own operators another meaning.

    PyTorch's own modes, such as its tracers and its FLOP counter, know the release's operator.
    """
    modes = [
        torch._C._get_function_stack_at(i) for i in range(torch._C._len_torch_function_stack())
    ]
    if not _is_dynamo_compiling():
        modes += _get_current_dispatch_mode_stack()
    for mode in modes:
        if not type(mode).__module__.startswith(("torch.", "gemmery.")):
            return True
    return is_transformed()


class Router(PickledByName):
    """Decides, for the layers of one model, whether the release or PyTorch runs a call."""

    def __init__(self, library: Any, everywhere: bool) -> None:
        self.library, self.everywhere = library, everywhere

    def identity(self) -> Hashable:
        return self.library._origin, self.everywhere

    def could_run(self, product: Product) -> bool:
        """Whether any dtype and device would do, since a model may be cast or moved later."""
        return any(
            route_in(part, product, dtype, self.everywhere).rows
            for part in self.library._release.parts.values()
            for dtype in DTYPE_NAMES.values()
        )

    def operation_for(self, product: tuple[Any, ...], x: Any, weight: Any, *others: Any) -> str:
        """The release's operation for this call, or "" if PyTorch is to run or refuse it."""
        if not is_served(x) or is_intercepted():
            return ""
        if type(weight) is not PackedWeight and not is_served(weight):
            return ""
        device, dtype, k = x.device, computed_in(x), product[3]
        for tensor in (weight, *others):
            if (
                tensor is not None
                and type(tensor) is not PackedWeight
                and (
                    type(tensor) not in SERVED_TYPES
                    or computed_in(tensor) != dtype
                    or tensor.device != device
                )
            ):
                return ""
        if not k or not x.dim() or x.shape[-1] != k:
            return ""
        path, checksum = self.library._origin
        routed = _routed_once if _is_dynamo_compiling() else _routed
        operation, ranges = routed(path, checksum, self.everywhere, device, dtype, *product)
        rows = x.numel() // k
        if self.everywhere:
            return operation
        if _is_compiling() or type(rows) is not int:
            return operation if is_among(rows, ranges) else ""
        for first, last in ranges:
            if first <= rows <= last:
                return operation
        return ""
