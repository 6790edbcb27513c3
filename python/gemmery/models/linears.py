"""The modules that are one matrix product: nn.Linear, Hugging Face's Conv1D, and packed ones."""

from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from ..calls.quantized import PackedWeight
from ..pickles import PickledByName
from ..pytorch.repeats import repeat
from ..pytorch.tensors import PLAIN_TYPES
from .bytecode import name_of
from .classes import is_ordinary, original_class, running
from .packed_layers import PackedLinear, QuantizedLinear
from .products import Product, Router

# An eager call and its backward pass cost the host 150 to 200 us more than PyTorch's, whose
# autograd is in C++. A GPU hides that only behind a product of this many operations.
LEAST_TRAINED_FLOPS = {"cuda": 5e10, "cpu": 0}
_FORWARDS = ("torch.nn.modules.linear.Linear.forward", "transformers.pytorch_utils.Conv1D.forward")
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_is_grad_enabled, _Linear, _linear = torch.is_grad_enabled, torch.nn.Linear, torch._C._nn.linear


def _is_conv1d(cls: type) -> bool:
    """Whether the class is Conv1D, judged by name since transformers may not be installed."""
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def is_linear(module: Any) -> bool:
    """Whether the module is a dense linear layer."""
    if isinstance(module, QuantizedLinear):
        return False
    return isinstance(module, torch.nn.Linear) or any(map(_is_conv1d, type(module).__mro__))


def obstacle_in(linear: Any) -> str:
    """Why the release cannot take over the layer's product, or "" if it can."""
    cls, own = original_class(linear), vars(linear)
    weight = own.get("_parameters", {}).get("weight")
    if "_hf_hook" in own:
        return "a hook of Hugging Face's accelerate moves or offloads it"
    if "forward" in own or name_of(cls.forward) not in _FORWARDS:
        return "it has a forward of its own"
    if F.linear is not _linear:
        return "torch.nn.functional.linear has been replaced"
    if isinstance(linear, NonDynamicallyQuantizableLinear):
        return "the module that holds it uses its weight directly"
    if type(weight) is not torch.nn.Parameter or hasattr(cls, "weight") or hasattr(cls, "bias"):
        return "its weight is not a plain parameter"
    if cls.__call__ is not torch.nn.Module.__call__ or not is_ordinary(linear):
        return "its class has special methods of its own"
    return "" if has_usual_shapes(linear) else "its weight or its bias has an unusual shape"


def has_usual_shapes(linear: Any) -> bool:
    """Whether the weight is a matrix and the bias one row. PyTorch also takes other shapes."""
    if type(linear) is PackedLinear:
        return True
    weight, bias = linear.weight, linear.bias
    if weight.dim() != 2:
        return False
    return bias is None or bias.shape == (weight.shape[0 if isinstance(linear, _Linear) else 1],)


def is_plain_linear(module: Any) -> bool:
    return type(module) is PackedLinear or (is_linear(module) and not obstacle_in(module))


def weight_of(linear: Any) -> Any:
    """The layer's weight as (N, K). Conv1D stores the transpose.

    A packed layer's is for an input that the layer has gathered.
    """
    if type(linear) is PackedLinear:
        return linear.for_gathered()
    return linear.weight if isinstance(linear, torch.nn.Linear) else linear.weight.T


def parameters_of(linear: Any) -> tuple[Any, ...]:
    """The layer's weight as it is stored, and its bias if it has one."""
    if type(linear) is PackedLinear:
        return linear.tensors()
    try:  # A module takes a microsecond to find each as an attribute.
        parameters = linear._parameters
        weight, bias = parameters["weight"], parameters["bias"]
    except KeyError:
        weight, bias = linear.weight, linear.bias
    return (weight,) if bias is None else (weight, bias)


def layout_with(weight: Any) -> str:
    """The GEMM layout of a layer with this weight, or a packed weight's format."""
    if type(weight) is PackedWeight:
        return weight.format
    return "rcr" if weight.stride(-1) == 1 else "rrr"


def product_of(linear: Any) -> Product:
    weight = weight_of(linear)
    n, k = weight.shape
    return Product("linear", layout_with(weight), n, k, linear.bias is not None)


def trained_by_pytorch(router: Router, linear: Any, tensors: tuple[Any, ...]) -> Any:
    """PyTorch's result, in grad mode, if the call needs a gradient and is too small to gain.

    `tensors` are the input and the parameters. Such calls are bound by the host, so this comes
    before any routing, and reuses the parameters that were already looked up.
    """
    x, weight = tensors[0], tensors[1]
    if router.everywhere or type(x) not in PLAIN_TYPES or _is_dynamo_compiling():
        return None
    if type(linear) is PackedLinear or not (weight.requires_grad or x.requires_grad):
        return None
    least = LEAST_TRAINED_FLOPS["cuda" if x.is_cuda else "cpu"]
    if isinstance(linear, _Linear):
        return _linear(*tensors) if 2 * x.numel() * linear.out_features < least else None
    is_small = 2 * x.numel() * weight.shape[1] < least
    return original_class(linear).forward(linear, x) if is_small else None


class LinearRunner(PickledByName):
    """Takes the place of a linear layer's forward."""

    forward: Any = None  # The forward that it replaces. A copy has none until it is renewed.
    is_projection = False  # whether another layer's call may compute its result

    def __init__(self, router: Router, linear: Any, is_projection: bool = False) -> None:
        forward = original_class(linear).forward
        self.router, self.forward = router, forward if name_of(forward) in _FORWARDS else None
        self.is_projection = is_projection
        # The key of this layer's launches. Conv1D reads a weight of the same shape transposed.
        self.site = (router, isinstance(linear, _Linear))

    def __getstate__(self) -> dict[str, Any]:
        return {"router": self.router, "is_projection": self.is_projection}

    def renewed(self, linear: Any) -> "LinearRunner":
        """The runner for a copy of the layer."""
        return LinearRunner(self.router, linear, self.is_projection)

    def identity(self) -> Hashable:
        return self.router.identity(), id(self.forward), self.is_projection

    def run(self, linear: Any, forward: Any, arguments: tuple[Any, ...]) -> Any:
        if forward is not self.forward or F.linear is not _linear or len(arguments) != 1:
            return forward(linear, *arguments)
        if self.is_projection and (outer := running.forward) is not None:  # noqa: SIM102
            if (y := outer.result_of(linear, arguments[0])) is not None:
                return y
        try:
            parameters = linear._parameters
            weight, bias = parameters["weight"], parameters["bias"]
        except KeyError:
            if "parametrizations" in linear._modules:  # Each reading of a weight runs its code.
                return forward(linear, *arguments)
            weight, bias = linear.weight, linear.bias
        x, y = arguments[0], None
        tensors = (x, weight) if bias is None else (x, weight, bias)
        if _is_grad_enabled():
            y = trained_by_pytorch(self.router, linear, tensors)
        if y is None:
            y = repeat(self.site, tensors, self._route, linear, x)
        return forward(linear, x) if y is None else y

    def _route(self, linear: Any, x: Any) -> Any:
        if not has_usual_shapes(linear):
            return None
        weight, bias = weight_of(linear), linear.bias
        n, k = weight.shape
        product = ("linear", layout_with(weight), n, k, bias is not None)
        operation = self.router.operation_for(product, x, weight, bias)
        if operation == "gemm" and (weight.is_contiguous() or weight.T.is_contiguous()):
            return self.router.library.gemm(x.contiguous(), weight.T)
        return self.router.library.linear(x, weight, bias) if operation else None
