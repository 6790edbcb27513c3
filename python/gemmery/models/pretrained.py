"""Makes transformers' `save_pretrained` write packed layers so that they load again.

The method is extended on `PreTrainedModel` itself, since `accelerate` may be given only a part of
the model that is later saved. A model with no quantised layer of Gemmery's is saved as always.
"""

import contextlib
import functools
import inspect
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..runtime.errors import OperandError

METHOD = "gemmery"  # The `quant_method` in a saved config.json.
VERSION = 1


def format_tensor(format: str) -> Any:
    """The `weight` that a packed layer is saved with: the name of its format, as bytes.

    Without Gemmery, transformers refuses a weight of this shape. If the layer had no `weight` at
    all, transformers would draw a random one.
    """
    return torch.tensor(list(format.encode()), dtype=torch.uint8)


def format_in(tensor: Any) -> str:
    is_name = tensor.dtype == torch.uint8 and tensor.dim() == 1
    return bytes(tensor[:40].tolist()).decode(errors="replace") if is_name else ""


def _holds_packed_model(folder: Path) -> bool:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return bool(config["quantization_config"]["quant_method"] == METHOD)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _refuse_to_replace_origin(model: Any, folder: Path) -> None:
    origin = model.name_or_path
    is_origin = origin and Path(origin).is_dir() and folder.is_dir() and folder.samefile(origin)
    if is_origin and not _holds_packed_model(folder):
        raise OperandError(
            f"save_directory: {folder} holds the checkpoint that this model came from, which its "
            "quantised layers would replace; save it to another folder"
        )


def _save(save: Any, call: inspect.BoundArguments, layer_class: type[Any]) -> Any:
    model = call.args[0]
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: module for name, module in modules if isinstance(module, layer_class)}
    # With adapters, transformers saves only those.
    if not layers or getattr(model, "_hf_peft_config_loaded", False):
        return save(*call.args, **call.kwargs)
    _refuse_to_replace_origin(model, Path(call.args[1]))
    packed = {name: layer for name, layer in layers.items() if hasattr(layer, "packed_weight")}
    if not packed:
        return save(*call.args, **call.kwargs)

    state = call.arguments.get("state_dict")
    state = dict(model.state_dict() if state is None else state)
    for name, layer in packed.items():
        state[f"{name}.{layer.saved_format_as}"] = format_tensor(layer.format)
    if meta := [key for key, tensor in state.items() if getattr(tensor, "is_meta", False)]:
        raise OperandError(f"offload: {meta[0]} is offloaded, so the model cannot be saved")
    # transformers' conversions back to an older layout would split or join the packed bytes.
    call.arguments.update(state_dict=state, save_original_format=False)
    settings: dict[str, Any] = {"quant_method": METHOD, "version": VERSION}
    if len(packed) < len(layers):
        settings["checkpoint"] = getattr(model.config, "quantization_config", None)
    with _replaced(model.config, quantization_config=settings), _replaced(model, hf_quantizer=None):
        return save(*call.args, **call.kwargs)


@contextlib.contextmanager
def _replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)


def extend_save_pretrained(layer_class: type) -> None:
    """Extends the method once, if transformers is in use, for layers of `layer_class`."""
    base: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or __name__ in getattr(save := base.save_pretrained, "_extended_by", ()):
        return

    @functools.wraps(save)
    def save_pretrained(*arguments: Any, **named: Any) -> Any:
        return _save(save, inspect.signature(save).bind(*arguments, **named), layer_class)

    # A release's wheel has its own copy of this module, and of the layers' classes.
    vars(save_pretrained)["_extended_by"] = (*getattr(save, "_extended_by", ()), __name__)
    base.save_pretrained = save_pretrained
