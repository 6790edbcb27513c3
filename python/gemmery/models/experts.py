"""Runs Hugging Face's mixtures of experts on the release. Dynamo traces this.

The modules look their function up in transformers' registry, so the usual ones are wrapped there.
The wrapper passes on every call that the release does not take.
"""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..calls.experts import DENSE, operation_name
from ..calls.kernels import find_kernels
from ..pickles import PickledByName, library_from
from ..pytorch.gradients import DTYPE_NAMES, dtype_name
from ..pytorch.tracing import constant_when_compiling
from ..runtime.errors import DeviceError
from .experts_gates import Gate, gate_of, gate_state
from .layer_kind import LayerKind, Recorded
from .products import Router, is_intercepted, is_served, part_on
from .summary import EVERY_COUNT, LayerUse

_WRAPPED = ("auto", "grouped_mm", "batched_mm")  # transformers' own functions
_MOST_ON_A_GPU = 4096  # experts
_ELSEWHERE = "a call that needs a gradient"
# Finding a module's gate takes milliseconds, so a recording does it once.
_is_computable: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


class Layer(NamedTuple):
    """A module of experts, as the kernels see it."""

    hidden: int
    intermediate: int
    experts: int
    format: str
    is_transposed: bool


def is_experts(module: Any) -> bool:
    """Whether the module is transformers' experts, or was before its weights were packed."""
    is_registered = hasattr(type(module), "_apply_gate") and "has_gate" in vars(module)
    return is_registered or is_packed(module)


def is_packed(module: Any) -> bool:
    return "packed_down" in module._buffers


def has_experts(library: Any, format: str | None = None) -> bool:
    parts = library._release.parts.values()
    return any(find_kernels(part.binary, "experts", weights=format) for part in parts)


def layer_of(module: Any) -> Layer:
    if is_packed(module):
        hidden, intermediate, experts = module.sizes
        return Layer(hidden, intermediate, experts, module.format, False)
    experts, *matrix = module.down_proj.shape
    hidden, intermediate = matrix[::-1] if module.is_transposed else matrix
    return Layer(hidden, intermediate, experts, DENSE, module.is_transposed)


def dense_weights(module: Any) -> list[Any]:
    """gate_up as (experts, 2 I, H), and down as (experts, H, I)."""
    return [x.mT if module.is_transposed else x for x in (module.gate_up_proj, module.down_proj)]


def biases_of(module: Any) -> list[Any]:
    return [module.gate_up_proj_bias, module.down_proj_bias] if module.has_bias else [None, None]


def gate_or_obstacle(module: Any) -> Gate | str:
    """The module's gate, or else why the kernels cannot compute the module."""
    if is_packed(module):
        return Gate(*module.gate)
    if not module.has_gate:
        return "its experts have no gate"
    if getattr(module, "has_post_expert_norm", False):
        return "it normalises each expert's output"
    weights: list[Any] = [getattr(module, name, None) for name in ("gate_up_proj", "down_proj")]
    if not all(is_served(x) and x.dim() == 3 and x.numel() for x in weights):
        return "its weights are not plain tensors"
    if any(x.itemsize == 1 for x in weights):
        return "transformers has quantised it; load it with gemmery.load_checkpoint"
    return gate_of(module, layer_of(module).intermediate) or "the kernels lack its activation"


def skipping_sentinels(module: Any, ids: Any, experts: int) -> Any:
    """Under expert parallelism, transformers gives another rank's slots an id past the last."""
    is_parallel = getattr(module, "_is_expert_parallel", None)
    if is_parallel is None:  # Older versions do not say.
        is_parallel = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.where(ids < experts, ids, -1) if is_parallel else ids


@functools.lru_cache(maxsize=256)
def _refusal(
    path: str, checksum: str, everywhere: bool, device: Any, dtype: Any, *fields: Any
) -> str:
    """Why PyTorch runs the layer, or "" if the release does."""
    layer, name = Layer(*fields), DTYPE_NAMES.get(dtype, "")
    try:
        part = part_on(library_from(path, checksum), device)
    except DeviceError:
        return f"the release does not run on {device}"
    operation = operation_name(layer.format, layer.is_transposed)
    if not (name and find_kernels(part.binary, "experts", name, operation=operation)):
        return f"the release has no {operation} for {name or dtype}"
    is_odd = layer.hidden % 8 or layer.intermediate % 8 or layer.experts > _MOST_ON_A_GPU
    if is_odd and device.type != "cpu":
        return f"a GPU takes multiples of 8, and at most {_MOST_ON_A_GPU} experts"
    if everywhere or layer.format != DENSE:
        return ""
    # The layer's own sizes decide if they were tuned, and otherwise all that were.
    sizes = {key: getattr(layer, key) for key in ("hidden", "intermediate", "experts")}.items()
    raced = [
        choice
        for choice in part.choices
        if (choice.get("operation"), choice["dtype"]) == (operation, name) and choice.get("speedup")
    ]
    logs = [math.log(x["speedup"]) for x in [x for x in raced if x.items() >= sizes] or raced]
    if not logs:
        return f"no baseline ran for {operation}"
    return "" if sum(logs) >= 0 else f"it was slower ({math.exp(sum(logs) / len(logs)):.2f}x)"


@constant_when_compiling
def _refusal_once(*arguments: Any) -> str:
    return _refusal(*arguments)


class ExpertsRunner(PickledByName):
    def __init__(self, router: Router, module: Any, gate: Gate) -> None:
        self.router, self.gate, self.gate_state = router, gate._asdict(), gate_state(module)
        _wrap_registry()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a pickled runner, and wraps the registry in the process that loads it."""
        vars(self).update(state)
        _wrap_registry()

    def refusal(self, device: Any, dtype: Any, layer: Layer) -> str:
        refusal = _refusal_once if torch.compiler.is_dynamo_compiling() else _refusal
        path, checksum = self.router.library._origin
        return refusal(path, checksum, self.router.everywhere, device, dtype, *layer)

    def run(self, module: Any, x: Any, ids: Any, weights: Any) -> Any:
        """The module's result, or None if PyTorch must compute it."""
        if is_packed(module):
            tensors, dtype = [module.packed_weight, module.packed_down], module.dtype_for(x)
        else:
            tensors, dtype = [module.gate_up_proj, module.down_proj], module.down_proj.dtype
            if not all([is_served(w) and w.dtype == dtype and w.is_contiguous() for w in tensors]):  # noqa: C419
                return None
        biases = biases_of(module)
        for tensor in (x, ids, weights, *tensors, *biases):
            if tensor is not None and (not is_served(tensor) or tensor.device != x.device):
                return None
            if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
                return None
        layer = layer_of(module)
        if is_intercepted() or gate_state(module) != self.gate_state or ids.shape != weights.shape:
            return None
        if x.dim() != 2 or not ids.numel() or self.refusal(x.device, dtype, layer):
            return None
        first, second = [bias if bias is None else bias.to(dtype) for bias in biases]
        y = self.router.library.experts(
            x.to(dtype), *(module.packed if is_packed(module) else dense_weights(module)),
            skipping_sentinels(module, ids, layer.experts),
            weights if weights.dtype == dtype else weights.float(),
            gate_up_bias=first, down_bias=second, **self.gate,
        )  # fmt: skip
        return y.to(x.dtype)


def _install(router: Router, name: str, module: Any, _: str) -> LayerUse:
    """Gives the module a runner if the release may run it, and returns its entry in the summary."""
    if isinstance(gate := gate_or_obstacle(module), str):
        return LayerUse(name, type(module).__name__, (), gate)
    layer = layer_of(module)
    weight = module.packed_down if is_packed(module) else module.down_proj
    dtype = module.compute_dtype if is_packed(module) else weight.dtype
    product = (
        f"{dtype_name(dtype)} "
        f"{operation_name(layer.format, layer.is_transposed)} "
        f"Mx{layer.hidden}x{layer.intermediate}x{layer.experts}"
    )
    if not has_experts(router.library):
        return LayerUse(
            name, product, (), "the release has no experts; `sweep=experts` builds them"
        )
    module._gemmery = runner = ExpertsRunner(router, module, gate)
    chosen = _WRAPPED[0] if is_packed(module) else module.config._experts_implementation
    if chosen not in _WRAPPED:
        return LayerUse(name, product, (), f"the model's experts_implementation is {chosen}")
    reason = runner.refusal(weight.device, dtype, layer)
    return LayerUse(name, product, () if reason else EVERY_COUNT, reason or _ELSEWHERE)


def _wrap_registry() -> None:
    from transformers.integrations.moe import ExpertsInterface

    def wrapped(function: Any) -> Any:
        def experts(module: Any, *arguments: Any, **named: Any) -> Any:
            runner, given = getattr(module, "_gemmery", None), call_of(arguments, named)
            y = runner.run(module, *given) if given and isinstance(runner, ExpertsRunner) else None
            return function(module, *arguments, **named) if y is None else y

        # A release's wheel has its own copy of this module.
        vars(experts)["_wrapped_by"] = (*getattr(function, "_wrapped_by", ()), __name__)
        return experts

    registry = ExpertsInterface()
    for name in _WRAPPED:
        if name in registry and __name__ not in getattr(registry[name], "_wrapped_by", ()):
            ExpertsInterface.register(name, wrapped(registry[name]))


def call_of(arguments: Any, named: Any) -> list[Any]:
    """The tokens, the ids and the weights of a call of experts, or nothing if it has others."""
    names = ("hidden_states", "top_k_index", "top_k_weights")[len(arguments) :]
    if len(arguments) + len(named) != 3 or not all([name in named for name in names]):  # noqa: C419
        return []
    return [*arguments, *[named[name] for name in names]]


def _recorded(module: Any, arguments: Sequence[Any]) -> Recorded | str | None:
    """The arguments are the tokens, their ids and their weights."""
    if module not in _is_computable:
        _is_computable[module] = not isinstance(gate_or_obstacle(module), str)
    if not _is_computable[module] or len(arguments) < 2:
        return "of experts that the kernels lack"
    (x, ids, *_), layer = arguments, layer_of(module)
    if not ids.numel():
        return None
    dtype = module.dtype_for(x) if is_packed(module) else module.down_proj.dtype
    variant = {"weights": layer.format, "transposed": layer.is_transposed}
    sizes = {key: getattr(layer, key) for key in ("hidden", "intermediate", "experts")}
    problem = {"tokens": ids.numel() // ids.shape[-1], **sizes, "top_k": ids.shape[-1]}
    return Recorded("experts.yaml", {**problem, **variant, "dtype": dtype_name(dtype)}, variant)


KIND = LayerKind(is_experts, _install, _recorded)
