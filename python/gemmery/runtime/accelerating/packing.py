"""Turns a model's quantised layers, and those that are to be rounded, into packed ones."""

import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..errors import GemmeryError, OperandError, UnsupportedError
from ..layers import layouts_of
from ..quantized.formats import FORMATS, PackedWeight, operation_name
from ..quantized.packing import pack
from ..quantized.weights import source_of
from ..torch_gradients import DTYPE_NAMES
from .linears import PackedLinear, is_linear, obstacle_in, weight_of

MARKS = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")
# For each quantiser, the files whose layers keep a checkpoint's layout, or visibly change a dtype.
# Others may not: ExLlama's shuffle the codes in place, and leave the shapes as they were.
_READABLE_LAYERS = {
    "auto_gptq": ("qlinear_cuda", "qlinear_cuda_old", "qlinear_triton"),
    "awq": ("gemm",),
    "gptqmodel": (
        *("torch", "torch_awq", "tritonv2", "gemm_awq", "gemm_awq_triton"),
        *("torch_aten_kernel", "torch_aten_kernel_awq", "torch_fused", "torch_fused_awq"),
    ),
}


def _tensors_of(module: Any) -> dict[str, Any]:
    """Those that a checkpoint would store, without the tables that a kernel keeps beside them."""
    named = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return {name: x for name, x in named if name not in module._non_persistent_buffers_set}


def _refuse_rearranged(module: Any) -> None:
    path = type(module).__module__.split(".")
    if path[0] in _READABLE_LAYERS and path[-1] not in _READABLE_LAYERS[path[0]]:
        raise UnsupportedError(
            f"layer: {'.'.join(path)} may have rearranged its tensors for its own kernel; "
            "load the folder with gemmery.load_checkpoint"
        )


def activation_like(model: Any) -> Any:
    """An empty tensor with the device and the dtype that a packed layer's inputs will have."""
    tensors = [*model.parameters(), *model.buffers(), torch.empty(0)]
    dtype = next((t.dtype for t in tensors if t.dtype in DTYPE_NAMES), torch.bfloat16)
    return torch.empty(0, dtype=dtype, device=tensors[0].device)


def _config_of(model: Any, given: Any) -> dict[str, Any]:
    config = given or getattr(getattr(model, "config", None), "quantization_config", None) or {}
    return dict(config if isinstance(config, Mapping) else config.to_dict())


def _checkpoint_of(module: Any, config: dict[str, Any]) -> tuple[dict[str, Any], str, Any]:
    """The arguments of `source_of`. What a library's own layer says of itself comes first."""
    _refuse_rearranged(module)
    tensors = _tensors_of(module)
    if "qweight" not in tensors:
        if (scheme := getattr(module, "quantization_scheme", None)) is not None:
            config = {**config, "config_groups": {"": scheme}}
        return tensors, "compressed-tensors", config
    if config.get("quant_method") in ("awq", "gptq"):
        method = config["quant_method"]
    elif config.get("quant_method"):
        raise UnsupportedError(f"quant_method: it is {config['quant_method']}, not gptq or awq")
    else:  # GPTQ's words have one column each, and AWQ's eight.
        columns = {tensors[name].shape[-1] for name in ("qweight", "scales") if name in tensors}
        method = "gptq" if len(columns) == 1 else "awq"
    if method == "gptq" and callable(getattr(module, "qzero_format", None)):
        # GPTQModel converts the zero points when it loads them.
        config = {
            **config,
            "checkpoint_format": "gptq" if module.qzero_format() == 1 else "gptq_v2",
        }
    return tensors, method, config


def _kept_dense(model: Any) -> dict[Any, str]:
    """The modules that their place in the model keeps from being rounded, each with the reason."""
    reasons = {getattr(model, "get_output_embeddings", lambda: None)(): "it is the output layer"}
    for module in model.modules():
        for name in getattr(module, "adapter_layer_names", ()):  # PEFT lists them so.
            if isinstance(adapters := getattr(module, name, None), torch.nn.Module):
                reasons |= dict.fromkeys(adapters.modules(), "it is an adapter")
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            reasons |= dict.fromkeys(module.children(), "its block uses its weight directly")
    return reasons


def _why_not_rounded(linear: Any, format: str, holders: Counter[Any]) -> str:
    if holders[linear.weight] > 1:
        return "another module shares its weight"
    k, kind = weight_of(linear).shape[1], FORMATS[format]
    return f"K = {k} is no multiple of {kind.group}" if kind.scale and k % kind.group else ""


class _Original(NamedTuple):
    cls: type
    attributes: dict[str, Any]


class Packing:
    """The packed weights wait on the host, so the device never holds a weight twice."""

    def __init__(self) -> None:
        self.waiting: dict[Any, tuple[PackedWeight, Any]] = {}  # each with its device
        self.not_rounded: dict[str, str] = {}  # the reason, by the layer's name
        self._originals: weakref.WeakKeyDictionary[Any, _Original] = weakref.WeakKeyDictionary()

    def apply(self) -> None:
        while self.waiting:
            module, (weight, device) = self.waiting.popitem()
            bias = getattr(module, "bias", None)
            fresh = vars(torch.nn.Module())
            kept = {
                name: vars(module)[name] for name in fresh if "hook" in name or name == "training"
            }
            self._originals[module] = _Original(type(module), _moved(vars(module), "cpu"))
            module.__dict__, module.__class__ = fresh | kept, PackedLinear
            module.format, (module.out_features, module.in_features) = weight.format, weight.shape
            module.register_buffer("packed_weight", weight.array.to(device))
            is_parameter = bias is None or isinstance(bias, torch.nn.Parameter)
            (module.register_parameter if is_parameter else module.register_buffer)("bias", bias)

    def undo(self) -> None:
        while self._originals:
            module, original = self._originals.popitem()
            device, bias = module.packed_weight.device, module.bias
            module.__dict__, module.__class__ = _moved(original.attributes, device), original.cls
            if bias is not None:
                module.bias = bias


def _moved(attributes: dict[str, Any], device: Any) -> dict[str, Any]:
    """A module's attributes, with copies of its tensors if they are on another device."""

    def move(tensor: Any) -> Any:
        if tensor is None or tensor.device == torch.device(device):
            return tensor
        copy, is_parameter = tensor.detach().to(device), isinstance(tensor, torch.nn.Parameter)
        return torch.nn.Parameter(copy, tensor.requires_grad) if is_parameter else copy

    tables = ("_parameters", "_buffers")
    return attributes | {t: {name: move(x) for name, x in attributes[t].items()} for t in tables}


def _require_kernel(library: Any, format: str) -> None:
    operation, parts = operation_name(format, "linear"), library._loaded_parts()
    if not any(layouts_of(p._binary, operation, d) for p in parts for d in DTYPE_NAMES.values()):
        raise UnsupportedError(
            f"variant: this release has no linear layer for {format} weights, which "
            "`scons sweep=quantized package` builds"
        )


def pack_layers(model: Any, library: Any, quantize: str | None, given_config: Any) -> Packing:
    """It leaves the model as it is, so a refusal of one layer changes none."""
    if quantize is not None and quantize not in FORMATS:
        raise OperandError(f"quantize: {quantize!r:.40} is not one of {', '.join(FORMATS)}")
    holders = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    packing, kept_dense = Packing(), _kept_dense(model) if quantize else {}
    sources: dict[tuple[str, Any], str | None] = {}  # the format to round to, for each layer
    for name, module in model.named_modules():
        tensors = _tensors_of(module)
        if any(mark in tensors for mark in MARKS) and not _is_only_calibrated(tensors):
            sources[name, module] = None
        elif quantize and is_linear(module) and not obstacle_in(module):
            if reason := kept_dense.get(module) or _why_not_rounded(module, quantize, holders):
                packing.not_rounded[name] = reason
            else:
                sources[name, module] = quantize
    for (name, module), format in sources.items():
        try:
            if format:
                source = source_of(weight_of(module), format, {})
            else:
                source = source_of(*_checkpoint_of(module, _config_of(model, given_config)))
            _require_kernel(library, source.format)
            weight = PackedWeight(torch.from_numpy(pack(source)), source.format, source.shape)
        except GemmeryError as error:
            raise type(error)(f"{error} (in {name or 'the model'})") from None
        packing.waiting[module] = weight, max(_tensors_of(module).values(), key=torch.numel).device
    return packing


def _is_only_calibrated(tensors: Mapping[str, Any]) -> bool:
    """compressed-tensors leaves the scales beside a weight that it has not compressed."""
    weight = tensors.get("weight")
    return weight is not None and weight.is_floating_point() and weight.element_size() > 1
