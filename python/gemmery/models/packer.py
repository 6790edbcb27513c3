"""Turns a model's quantised layers, and those that are to be rounded, into packed ones."""

import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ..calls.quantized import PackedWeight
from ..pytorch.gradients import DTYPE_NAMES
from ..quantization.checkpoints import METHODS
from ..quantization.formats import FORMATS
from ..quantization.packing import Source, pack
from ..quantization.weights import source_of
from ..runtime.errors import GemmeryError, OperandError, UnsupportedError
from .classes import original_class
from .experts import is_experts
from .experts_packed import rounded_experts, why_experts_stay_dense
from .linears import is_linear, obstacle_in, weight_of
from .packed_layers import (
    PackedLayer,
    PackedLinear,
    activation_like,
    convert_layer,
    kernel_dtypes,
    needs_packing,
    stored_tensors,
)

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


def _refuse_rearranged(module: Any) -> None:
    path = type(module).__module__.split(".")
    if path[0] in _READABLE_LAYERS and path[-1] not in _READABLE_LAYERS[path[0]]:
        raise UnsupportedError(
            f"layer: {'.'.join(path)} may have rearranged its tensors for its own kernel; "
            "load the folder with gemmery.load_checkpoint"
        )
    for name, child in module.named_children():
        if child.state_dict() and not name.endswith("observer"):
            raise UnsupportedError(
                f"tensors: {name} is a module that may change the layer's result"
            )


def _is_offloaded(module: Any) -> bool:
    """Whether Hugging Face's accelerate keeps the module's tensors elsewhere between calls."""
    hook = getattr(module, "_hf_hook", None)
    return any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook]))


def reader_for(config: Mapping[str, Any]) -> str | None:
    """The reader that the config's `quant_method` asks for, if it has one."""
    method = getattr(config.get("quant_method"), "value", config.get("quant_method"))
    if not method:
        return None
    if (reader := METHODS.get(str(method).lower().replace("_tensors", "-tensors"))) is None:
        raise UnsupportedError(f"quant_method: it is {method}, not one of {', '.join(METHODS)}")
    return reader


def _as_dict(config: Any) -> dict[str, Any]:
    return dict(config or {}) if isinstance(config or {}, Mapping) else config.to_dict()


def _config_of(model: Any, name: str, given: Any) -> dict[str, Any]:
    """The config that was given, or else the layer's own, or else that of its nearest owner."""
    own = _as_dict(getattr(model.get_submodule(name), "quantization_config", None))
    if given := _as_dict(given):
        # The layer's own config says which of the groups targets it.
        groups = given.get("config_groups") or {}
        targeting = {key: groups[key] for key in own.get("config_groups") or () if key in groups}
        return given | {"config_groups": targeting or groups}
    path = name.split(".") if name else []
    for depth in range(len(path), -1, -1):
        owner = getattr(model.get_submodule(".".join(path[:depth])), "config", None)
        own = own or _as_dict(getattr(owner, "quantization_config", None))
    return own


def _checkpoint_of(module: Any, config: dict[str, Any]) -> tuple[dict[str, Any], str, Any]:
    """The layer's arguments for `source_of`. Its own attributes override the config."""
    _refuse_rearranged(module)
    tensors, method = stored_tensors(module), reader_for(config)
    if "qweight" not in tensors:
        if (scheme := getattr(module, "quantization_scheme", None)) is not None:
            config = {**config, "config_groups": {"": scheme}}
        return tensors, method or "compressed-tensors", config
    if not method:  # GPTQ's words have one column each, and AWQ's eight.
        columns = {tensors[name].shape[-1] for name in ("qweight", "scales") if name in tensors}
        method = "gptq" if len(columns) == 1 else "awq"
    if method == "gptq" and callable(getattr(module, "qzero_format", None)):
        # GPTQModel converts the zero points when it loads them.
        layout = "gptq" if module.qzero_format() == 1 else "gptq_v2"
        config = {**config, "checkpoint_format": layout}
    if method == "gptq" and not config:
        raise OperandError(
            "quantization_config: there is none, and the tensors do not say whether they are gptq "
            "or gptq_v2; pass the checkpoint's config to accelerate as quantization_config"
        )
    return tensors, method, config


def _kept_dense(model: Any) -> dict[Any, str]:
    """The modules that their place in the model keeps from being rounded, each with the reason."""
    reasons = {}
    for module in model.modules():
        if hasattr(module, "get_output_embeddings"):
            reasons[module.get_output_embeddings()] = "it is the output layer"
        for name in getattr(module, "adapter_layer_names", ()):  # PEFT lists them so.
            if isinstance(adapters := getattr(module, name, None), torch.nn.Module):
                reasons |= dict.fromkeys(adapters.modules(), "it is an adapter")
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            reasons |= dict.fromkeys(module.children(), "its block uses its weight directly")
    return reasons


def _why_not_rounded(linear: Any, format: str, holders: Counter[Any]) -> str:
    if linear.weight.dtype not in DTYPE_NAMES:
        return f"it is {str(linear.weight.dtype).removeprefix('torch.')}, and not in 16 bits"
    if holders[linear.weight] > 1:
        return "another module shares its weight"
    k, kind = weight_of(linear).shape[1], FORMATS[format]
    return f"K = {k} is no multiple of {kind.group}" if kind.scale and k % kind.group else ""


def _is_roundable(module: Any) -> bool:
    """Whether the module is a plain linear layer, apart from any `device_map` hook."""
    if not is_linear(module):
        return False
    if "_hf_hook" not in vars(module):
        return not obstacle_in(module)
    bare = object.__new__(original_class(module))
    vars(bare).update({k: v for k, v in vars(module).items() if k not in ("_hf_hook", "forward")})
    forwards = type(module).forward, type(bare).forward
    return getattr(module._old_forward, "__func__", None) in forwards and not obstacle_in(bare)


class _Original(NamedTuple):
    cls: type
    attributes: dict[str, Any]


class Packing:
    """Packed weights that wait on the host for `apply`, so the device never holds one twice."""

    def __init__(self, model: Any) -> None:
        # compressed-tensors decompresses a model in its first call, and then removes this hook.
        self._compressed = weakref.WeakKeyDictionary(
            (module, module._forward_pre_hooks[module.ct_decompress_hook.id])
            for module in model.modules()
            if hasattr(module, "ct_decompress_hook")
        )
        self.waiting: dict[Any, tuple[PackedWeight, Any]] = {}  # with an `activation_like`
        self.conversions: dict[Any, Callable[[], None]] = {}  # for modules of experts
        self.not_rounded: dict[str, str] = {}  # the reason, by the layer's name
        self._originals: weakref.WeakKeyDictionary[Any, _Original] = weakref.WeakKeyDictionary()

    def apply(self) -> None:
        for model in self._compressed:
            vars(model).pop("ct_decompress_hook").remove()
        while self.conversions:
            module, convert = self.conversions.popitem()
            self._originals[module] = _Original(type(module), _moved(vars(module), "cpu"))
            convert()
        while self.waiting:
            module, (weight, like) = self.waiting.popitem()
            self._originals[module] = _Original(type(module), _moved(vars(module), "cpu"))
            is_conv1d = is_linear(module) and not isinstance(module, torch.nn.Linear)
            convert_layer(
                module, PackedLinear, getattr(module, "bias", None), format=weight.format,
                out_features=weight.shape[0], in_features=weight.shape[1], compute_dtype=like.dtype,
                is_transposed=getattr(module, "is_transposed", is_conv1d),
            )  # fmt: skip
            module.register_buffer("packed_weight", weight.array.to(like.device))
            module.note_order()

    def undo(self) -> None:
        if any(map(_is_offloaded, self._originals)):
            raise UnsupportedError(
                "offload: packed layers are offloaded, so they cannot be undone; first call "
                "accelerate.hooks.remove_hook_from_submodules(model)"
            )
        while self._compressed:
            model, hook = self._compressed.popitem()
            model.ct_decompress_hook = model.register_forward_pre_hook(hook)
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


def _pack_layer(module: Any, library: Any, source: Source) -> PackedWeight:
    needed = [getattr(module, name, 0) for name in ("out_features", "in_features")]
    if all(needed) and list(source.shape) != needed:
        largest = max(stored_tensors(module).items(), key=lambda item: item[1].numel())[0]
        raise OperandError(
            f"shape: {largest} holds a weight of {source.shape}, and the layer is {tuple(needed)}"
        )
    if not kernel_dtypes(library, source.format):
        raise UnsupportedError(
            f"variant: this release has no linear layer for {source.format} weights, which "
            "`scons sweep=quantized package` builds"
        )
    return PackedWeight(torch.from_numpy(pack(source)), source.format, source.shape)


def _is_packed(module: Any) -> bool:
    return isinstance(module, PackedLayer)


def pack_layers(model: Any, library: Any, quantize: str | None, given_config: Any) -> Packing:
    """Packs the weights and leaves the model as it is, so a refused layer changes no other."""
    if quantize is not None and quantize not in FORMATS:
        raise OperandError(f"quantize: {quantize!r:.40} is not one of {', '.join(FORMATS)}")
    holders = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    packing, kept_dense = Packing(model), _kept_dense(model) if quantize else {}
    sources: dict[tuple[str, Any], str | None] = {}  # the format to round to, for each layer
    for name, module in model.named_modules():
        if needs_packing(module):
            sources[name, module] = None
        elif quantize and is_experts(module) and not _is_packed(module):
            if reason := why_experts_stay_dense(module, library, quantize):
                packing.not_rounded[name] = reason
            else:
                sources[name, module] = quantize
        elif quantize and _is_roundable(module):
            if reason := kept_dense.get(module) or _why_not_rounded(module, quantize, holders):
                packing.not_rounded[name] = reason
            else:
                sources[name, module] = quantize
    if packing.not_rounded and not sources and not any(map(_is_packed, model.modules())):
        warnings.warn("quantize: no layer is rounded, and the summary says why", stacklevel=4)
    usual_dtype = activation_like(model).dtype
    for (name, module), format in sources.items():
        held = stored_tensors(module).values()
        try:
            if _is_offloaded(module) or any(tensor.is_meta for tensor in held):
                raise UnsupportedError(
                    "offload: a layer whose tensors are offloaded, or on meta, cannot be packed; "
                    "load the model with no device_map that offloads, and offload it afterwards"
                )
            if format and is_experts(module):
                packing.conversions[module] = rounded_experts(module, format)
                continue
            if format:
                source, dtype = source_of(weight_of(module), format, {}), module.weight.dtype
            else:
                source = source_of(*_checkpoint_of(module, _config_of(model, name, given_config)))
                dtype = getattr(module, "compute_dtype", usual_dtype)
            weight = _pack_layer(module, library, source)
        except GemmeryError as error:
            raise type(error)(f"{error} (in {name or 'the model'})") from None
        like = torch.empty(0, dtype=dtype, device=max(held, key=torch.numel).device)
        packing.waiting[module] = weight, like
    return packing
