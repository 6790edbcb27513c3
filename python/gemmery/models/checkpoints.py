"""`load_checkpoint`: reads a folder's configs, and has transformers load it."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from ..quantization.settings import refuse_unsupported
from ..runtime.errors import GemmeryError, LoadError
from .packer import reader_for
from .pretrained import METHOD
from .quantizer import register

# AutoGPTQ's and AutoAWQ's own files, for checkpoints whose config.json does not say.
_QUANTISERS_FILES = ("quantize_config.json", "quant_config.json")


def _object_in(file: Path) -> dict[str, Any]:
    try:
        found = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise LoadError(f"checkpoint: cannot read {file}: {error}") from None
    if not isinstance(found, dict):
        raise LoadError(f"checkpoint: {file} must hold a JSON object")
    return found


def _unlisted_files(folder: Path) -> list[Path]:
    """The files of tensors, if transformers would not find them by itself."""
    if (folder / "model.safetensors").is_file():
        return []
    if (index := folder / "model.safetensors.index.json").is_file():
        listing = _object_in(index)
        if not isinstance(shards := listing.get("weight_map"), dict) or not shards:
            raise LoadError(f"checkpoint: {index} has no weight_map")
        return [] if "metadata" in listing else sorted({folder / str(x) for x in shards.values()})
    if not (files := sorted(folder.glob("*.safetensors"))):
        raise LoadError(f"checkpoint: {folder} has no .safetensors file")
    return files


def _quantization_config(folder: Path, config: Any) -> dict[str, Any]:
    text = config.get_text_config(decoder=True)
    stated = vars(config).get("quantization_config") or vars(text).get("quantization_config") or {}
    if not isinstance(stated, dict):
        raise LoadError(f"checkpoint: quantization_config in {folder / 'config.json'} is no object")
    if stated.get("quant_method") == METHOD:
        return stated
    for file in filter(Path.is_file, map(folder.joinpath, _QUANTISERS_FILES)):
        beside = _object_in(file)
        stated = stated or beside
        versions = {
            (x.get("checkpoint_format") or x.get("format")) == "gptq_v2" for x in (stated, beside)
        }
        if len(versions) > 1:
            raise LoadError(
                f"checkpoint: {file} and config.json disagree on whether the format is gptq_v2"
            )
    try:
        reader_for(stated)
        refuse_unsupported(stated)
    except GemmeryError as error:
        raise type(error)(f"{error} (in {folder})") from None
    return {"quant_method": METHOD, "checkpoint": stated}


def _class_for(config: Any, is_packed: bool) -> Any:
    """A causal language model, unless the config says that the checkpoint is of another kind."""
    name = (config.architectures or [""])[0]
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_packed or config.is_encoder_decoder or not is_causal or "Classification" in name:
        return getattr(transformers, name, transformers.AutoModelForCausalLM)
    return transformers.AutoModelForCausalLM


def model_in(folder: Path, dtype: Any, device: Any, model_class: Any = None) -> Any:
    _object_in(folder / "config.json")
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each config class validates its fields in its own way.
        raise LoadError(f"checkpoint: cannot read {folder / 'config.json'}: {error}") from None
    settings = _quantization_config(folder, config)
    if not hasattr(config, "transformers_weights") and (files := _unlisted_files(folder)):
        config.transformers_weights = files[0].name
        settings = settings | {"more_files": [str(file) for file in files[1:]]}
    config.quantization_config = settings
    dtype = dtype or (torch.float16 if config.dtype == torch.float16 else torch.bfloat16)
    model_class = model_class or _class_for(config, "version" in settings)
    register()
    try:
        model = model_class.from_pretrained(
            str(folder.resolve()), config=config, dtype=dtype, trust_remote_code=False
        )
    except GemmeryError:
        raise
    except (OSError, KeyError, RuntimeError, ValueError) as error:
        raise LoadError(f"checkpoint: transformers cannot load {folder}: {error!r}") from error
    vars(model.config).pop("transformers_weights", None)
    return model.to(device)
