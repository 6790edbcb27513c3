"""The modules that are one product: nn.Linear, Hugging Face's Conv1D, and packed ones."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils.parametrize import is_parametrized

from ..quantized.formats import PackedWeight
from ..torch_repeats import repeat
from ..torch_tensors import PLAIN_TYPES
from .packed import PackedLinear, QuantizedLinear
from .products import Product, Router

# An eager call and its backward pass cost the host 150 to 200 us more than PyTorch's, whose
# autograd is in C++. A GPU hides that only behind a product of this many operations.
LEAST_TRAINED_FLOPS = {"cuda": 5e10, "cpu": 0}


def original_class(module: Any) -> Any:
    return vars(type(module)).get("_gemmery_original", type(module))


def _is_conv1d(cls: type) -> bool:
    """By its name, since transformers need not be installed."""
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def is_linear(module: Any) -> bool:
    """Whether the module is a dense linear layer."""
    if isinstance(module, QuantizedLinear):
        return False
    return isinstance(module, torch.nn.Linear) or any(map(_is_conv1d, type(module).__mro__))


def obstacle_in(linear: Any) -> str:
    """Why its product cannot be taken over, if it cannot."""
    owner = next(cls for cls in original_class(linear).__mro__ if "forward" in vars(cls))
    if "forward" in vars(linear) or not (owner is torch.nn.Linear or _is_conv1d(owner)):
        return "it has a forward of its own"
    if isinstance(linear, NonDynamicallyQuantizableLinear):
        return "the module that holds it uses its weight directly"
    if is_parametrized(linear) or type(linear.weight) is not torch.nn.Parameter:
        return "its weight is not a plain parameter"
    return ""


def is_plain_linear(module: Any) -> bool:
    return type(module) is PackedLinear or (is_linear(module) and not obstacle_in(module))


def weight_of(linear: Any) -> Any:
    """As (N, K). Conv1D keeps its transpose."""
    if type(linear) is PackedLinear:
        return linear.packed
    return linear.weight if isinstance(linear, torch.nn.Linear) else linear.weight.T


def parameters_of(linear: Any) -> tuple[Any, ...]:
    """Its weight as it is stored, and its bias if it has one."""
    try:  # A module takes a microsecond to find each as an attribute.
        weight, bias = linear._parameters["weight"], linear._parameters["bias"]
    except KeyError:
        weight = linear.packed_weight if type(linear) is PackedLinear else linear.weight
        bias = linear.bias
    return (weight,) if bias is None else (weight, bias)


def layout_with(weight: Any) -> str:
    """For a packed weight, its format."""
    if type(weight) is PackedWeight:
        return weight.format
    return "rcr" if weight.stride(-1) == 1 else "rrr"


def product_of(linear: Any) -> Product:
    weight = weight_of(linear)
    n, k = weight.shape
    return Product("linear", layout_with(weight), n, k, linear.bias is not None)


def trained_by_pytorch(router: Router, linear: Any, tensors: tuple[Any, ...]) -> Any:
    """PyTorch's result, if the call needs a gradient and is too small to gain; or else None.

    `tensors` are the input and the parameters. The host bounds such steps, so this precedes all
    routing, and spares the module's own forward from finding the parameters again.
    """
    if not torch.is_grad_enabled() or router.everywhere or torch.compiler.is_dynamo_compiling():
        return None
    x, weight = tensors[:2]
    if type(x) not in PLAIN_TYPES or not (x.requires_grad or weight.requires_grad):
        return None
    least = LEAST_TRAINED_FLOPS["cuda" if x.is_cuda else "cpu"]
    if type(linear) is PackedLinear:
        return None
    if isinstance(linear, torch.nn.Linear):
        return F.linear(*tensors) if 2 * x.numel() * linear.out_features < least else None
    if 2 * x.numel() * weight.shape[1] < least:
        return original_class(linear).forward(linear, x)
    return None


class LinearRunner:
    def __init__(self, router: Router) -> None:
        self.router = router

    def run(self, linear: Any, x: Any) -> Any:
        """Gives None where the module's own forward is to run."""
        tensors = (x, *parameters_of(linear))
        if (y := trained_by_pytorch(self.router, linear, tensors)) is not None:
            return y
        return repeat((self.router, type(linear)), tensors, self._route, linear, x)

    def _route(self, linear: Any, x: Any) -> Any:
        weight, bias = weight_of(linear), linear.bias
        n, k = weight.shape
        product = ("linear", layout_with(weight), n, k, bias is not None)
        operation = self.router.operation_for(product, x, weight, bias)
        if operation == "gemm" and (weight.is_contiguous() or weight.T.is_contiguous()):
            return self.router.library.gemm(x.contiguous(), weight.T)
        return self.router.library.linear(x, weight, bias) if operation else None
