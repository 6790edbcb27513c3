"""Builds a Hugging Face model around a quantised checkpoint's tensors, and never a dense weight."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..errors import LoadError
from .linears import is_linear
from .packing import MARKS

# Constants that a model now computes for itself, and the scales of a cache that stays in 16 bits.
_IDLE_NAMES = (
    *("inv_freq", "position_ids", "masked_bias"),
    *(f"{of}_{kind}" for of in ("q", "k", "v", "kv") for kind in ("scale", "zero_point")),
)


class StoredLinear(torch.nn.Module):  # type: ignore[misc]
    """It holds a layer's tensors as the checkpoint has them."""

    def __init__(self, tensors: dict[str, Any], dtype: Any) -> None:
        super().__init__()
        bias = tensors.pop("bias", None)
        self.register_buffer("bias", None if bias is None else bias.to(dtype))
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, x: Any) -> Any:
        raise LoadError("checkpoint: the model runs only after gemmery.accelerate(model, lib)")


class DividedActivation(torch.nn.Module):  # type: ignore[misc]
    """AWQ scales a layer's columns. After a GELU, no earlier weight can make up for that."""

    def __init__(self, activation: Any, scales: Any) -> None:
        super().__init__()
        self.activation = activation
        self.register_buffer("scales", scales)

    def forward(self, x: Any) -> Any:
        return self.activation(x) / self.scales


def _without_memory(module: Any, name: str, parameter: Any) -> Any:
    """Buffers stay real, since a checkpoint lacks those that a model computes for itself."""
    if parameter is None or parameter.is_meta:
        return parameter
    return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def _object_in(file: Path) -> dict[str, Any]:
    try:
        found = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise LoadError(f"checkpoint: cannot read {file}: {error}") from None
    if not isinstance(found, dict):
        raise LoadError(f"checkpoint: {file} must hold a JSON object")
    return found


def _files_in(folder: Path) -> list[Path]:
    """A folder may hold other files of tensors too, such as an adapter's."""
    if (whole := folder / "model.safetensors").is_file():
        return [whole]
    if (index := folder / "model.safetensors.index.json").is_file():
        if not isinstance(shards := _object_in(index).get("weight_map"), dict):
            raise LoadError(f"checkpoint: {index} has no weight_map")
        return [folder / name for name in sorted(set(map(str, shards.values())))]
    return sorted(folder.glob("*.safetensors"))


def _tensors_by_module(files: list[Path]) -> dict[str, dict[str, Any]]:
    by_module: dict[str, dict[str, Any]] = defaultdict(dict)
    for file in files:
        try:
            tensors = safetensors.torch.load_file(file)
        except (OSError, safetensors.SafetensorError) as error:
            raise LoadError(f"checkpoint: cannot read {file}: {error}") from None
        for key, tensor in tensors.items():
            owner, _, name = key.rpartition(".")
            if name in by_module[owner]:
                raise LoadError(f"checkpoint: {key} is in {file} and in another file")
            by_module[owner][name] = tensor
    return by_module


def _config_in(folder: Path) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(folder)
    except (OSError, TypeError, ValueError) as error:
        raise LoadError(f"checkpoint: cannot read {folder / 'config.json'}: {error}") from None
    for name in ("quantize_config.json", "quant_config.json"):  # AutoGPTQ's and AutoAWQ's own
        if (folder / name).is_file() and not getattr(config, "quantization_config", None):
            config.quantization_config = _object_in(folder / name)
    return config


def _refuse_unused(model: Any, unused: dict[str, Any]) -> None:
    """Those of a module that the model lacks, such as a vision tower, change nothing."""
    modules = dict(model.named_modules())
    for key, tensor in unused.items():
        owner, _, name = key.rpartition(".")
        if name.startswith("weight_") or name == "qweight":
            what = "a mixture of experts" if ".experts." in key else "no linear layer of the model"
            raise LoadError(f"checkpoint: {key} quantises {what}, which is not supported")
        is_causal_mask = tensor.dim() == 4
        if owner in modules and name not in _IDLE_NAMES and not is_causal_mask:
            raise LoadError(f"checkpoint: {key} has no place in a {type(modules[owner]).__name__}")


def model_in(folder: Path, dtype: Any, device: Any) -> Any:
    files = _files_in(folder)
    if not files or not (folder / "config.json").is_file():
        raise LoadError(f"checkpoint: {folder} must have a config.json and .safetensors files")
    config = _config_in(folder)
    stored = getattr(config, "dtype", None) or getattr(config, "torch_dtype", None)
    dtype = dtype or (torch.float16 if stored == torch.float16 else torch.bfloat16)
    with register_module_parameter_registration_hook(_without_memory):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)

    by_module = _tensors_by_module(files)
    if "embed_out" in by_module and not hasattr(model, "embed_out"):
        by_module["lm_head"] = by_module.pop("embed_out")  # transformers has renamed GPT-NeoX's.
    for owner, module in list(model.named_modules()):
        names = by_module[owner].keys()
        if is_linear(module) and names - {"weight", "bias"}:
            if names.isdisjoint(MARKS):
                raise LoadError(
                    f"checkpoint: {owner} holds {', '.join(names)}, which are not the tensors of "
                    "GPTQ, AWQ or compressed-tensors"
                )
            model.set_submodule(owner, StoredLinear(by_module.pop(owner), dtype))
        elif names == {"scales"} and not module.state_dict():
            scales = by_module.pop(owner)["scales"].to(dtype)
            model.set_submodule(owner, DividedActivation(module, scales))
    dense = {
        f"{owner}.{name}".lstrip("."): tensor.to(dtype) if tensor.is_floating_point() else tensor
        for owner, tensors in by_module.items()
        for name, tensor in tensors.items()
    }
    for key, own in model.state_dict().items():
        if key in dense and dense[key].shape != own.shape:
            shapes = f"{tuple(dense[key].shape)}, and the config needs {tuple(own.shape)}"
            raise LoadError(f"checkpoint: {key} is {shapes}")
    unused = model.load_state_dict(dense, strict=False, assign=True).unexpected_keys
    _refuse_unused(model, {key: dense[key] for key in unused})
    if not isinstance(model.get_output_embeddings(), StoredLinear):
        model.tie_weights()
    if missing := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise LoadError(f"checkpoint: {folder} lacks {len(missing)} tensors, such as {missing[0]}")
    return model.to(device).eval()
