"""The quantizer through which transformers loads a checkpoint's quantised layers.

It is registered under a method of its own, so transformers still loads GPTQ, AWQ and
compressed-tensors checkpoints with those libraries when it is asked directly.
"""

import re
from collections import defaultdict
from typing import Any

import safetensors.torch
import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..quantization.checkpoints import ACTIVATION_SCALES, is_uncompressed
from ..quantization.formats import FORMATS
from ..quantization.settings import config_for
from ..runtime.errors import LoadError
from .experts_checkpoints import StoredExperts, take_experts
from .linears import is_linear, weight_of
from .packed_layers import (
    QUANTIZED_TENSORS,
    DividedActivation,
    PackedLinear,
    StoredLinear,
    convert_layer,
)
from .pretrained import METHOD, VERSION, format_in

Tensors = dict[str, Any]
# Constants that a model now computes for itself, and scales that 16-bit activations do not need.
_IGNORED_NAMES = {"inv_freq", "position_ids", "masked_bias", *ACTIVATION_SCALES}


class GemmeryConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """A model's quantization_config. `checkpoint` describes the layers that are not packed yet."""

    def __init__(self, version: int = VERSION, checkpoint: Any = None, **others: Any) -> None:
        if version != VERSION:
            raise LoadError(
                f"checkpoint: its packed layers have version {version}, and this Gemmery reads "
                f"version {VERSION}"
            )
        self.quant_method, self.version, self.checkpoint = METHOD, version, checkpoint
        self.more_files: list[str] = others.get("more_files", [])


def _tensors_in(files: list[str]) -> Tensors:
    """The files' tensors, which are mapped and not read."""
    tensors: Tensors = {}
    for file in files:
        try:
            found = safetensors.torch.load_file(file)
        except (OSError, safetensors.SafetensorError) as error:
            raise LoadError(f"checkpoint: cannot read {file}: {error}") from None
        if twice := sorted(found.keys() & tensors.keys()):
            raise LoadError(f"checkpoint: {twice[0]} is in {file} and in another file")
        tensors |= found
    return tensors


def _by_module(model: Any, tensors: Tensors) -> tuple[dict[str, Tensors], list[StoredExperts]]:
    """The tensors by their module's name in the model, which may not be its name in the files.

    Quantised experts are returned apart.
    """
    transforms, own = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]

    def renamed(key: str) -> tuple[str, bool]:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        return (key, False) if name not in own and key in own else (name, pattern is not None)

    experts = take_experts(model, tensors, lambda key: renamed(key)[0])
    by_module: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in tensors.items():
        owner, _, name = key.rpartition(".")
        weight, is_converted = renamed(f"{owner}.weight")
        if (
            name in (*QUANTIZED_TENSORS, "packed_weight")
            and is_converted
            and f"{owner}.weight" not in own
        ):
            raise LoadError(
                f"checkpoint: {key} quantises a weight that transformers splits or joins, which is "
                "not supported"
            )
        owner = (
            weight.removesuffix(".weight") if weight in own else renamed(key)[0].rpartition(".")[0]
        )
        if not is_converted:
            by_module[owner][name] = tensor
    return by_module, experts


def _is_quantized(owner: str, tensors: Tensors) -> bool:
    names = tensors.keys() - {"weight", "bias", *ACTIVATION_SCALES}
    if not names.isdisjoint((*QUANTIZED_TENSORS, "packed_weight")):
        return True
    if names:
        raise LoadError(
            f"checkpoint: {owner} holds {', '.join(sorted(names))}, which are not the whole "
            "tensors of GPTQ, AWQ or compressed-tensors: it has none of "
            + ", ".join(QUANTIZED_TENSORS)
        )
    return False


def _packed_format(owner: str, tensors: Tensors, n: int, k: int) -> str:
    found = tensors["packed_weight"]
    # Earlier versions saved no name for the format, but each 4-bit format has its own size.
    if "weight" not in tensors:
        fitting = [name for name, kind in FORMATS.items() if kind.packed_shape(n, k) == found.shape]
        if len(fitting) != 1:
            raise LoadError(
                f"checkpoint: {owner}.weight is missing, which names the format of packed_weight. "
                "Build the model, pack it with accelerate's quantize= in that format, and give it "
                "the file's tensors with load_state_dict"
            )
        format = fitting[0]
    elif (format := format_in(tensors["weight"])) not in FORMATS:
        raise LoadError(f"checkpoint: {owner}.weight does not name one of {', '.join(FORMATS)}")
    if others := sorted(tensors.keys() - {"weight", "packed_weight", "bias"}):
        raise LoadError(f"checkpoint: {owner}.{others[0]} has no place in a packed layer")
    needed = FORMATS[format].packed_shape(n, k)
    reordered = (needed[0] + 1, needed[1])
    if found.dtype != torch.uint8 or found.shape not in (needed, reordered):
        raise LoadError(
            f"checkpoint: {owner}.packed_weight is {found.dtype} of {tuple(found.shape)}, and "
            f"{format} needs {needed} bytes"
        )
    return format


def _refuse_unused(model: Any, key: str, tensor: Any) -> None:
    """Raises for a tensor that the model has no place for, unless it cannot change the result."""
    modules, path = dict(model.named_modules()), key.split(".")
    if path[-1] in _IGNORED_NAMES or (
        path[-1] in ("bias", "causal_mask") and getattr(tensor, "ndim", 0) == 4
    ):
        return
    depth = max(i for i in range(len(path)) if ".".join(path[:i]) in modules)
    owner = modules[".".join(path[:depth])]
    if isinstance(owner, PreTrainedModel) and depth < len(path) - 1:
        return  # It is in a part that this class of model lacks, such as a vision tower.
    if path[-1] == "bias" and tensor is not None and not tensor.any():
        return  # AutoGPTQ stored zeros for layers that have no bias.
    if path[-1].startswith("weight_") or path[-1] == "qweight":
        what = (
            "experts in an unknown layout" if "experts" in key else "no linear layer of the model"
        )
        raise LoadError(f"checkpoint: {key} quantises {what}, which is not supported")
    raise LoadError(f"checkpoint: {key} has no place in a {type(owner).__name__}")


class GemmeryQuantizer(HfQuantizer):  # type: ignore[misc]
    """Gives each quantised layer a buffer for each of its tensors, for transformers to fill."""

    requires_calibration = True
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str], **others: Any
    ) -> None:
        checkpoint_files += self.quantization_config.more_files
        self._stored, self._experts = _by_module(model, _tensors_in(checkpoint_files))
        self._layers: dict[str, tuple[type, dict[str, Any]]] = {}
        for owner, module in list(model.named_modules()):
            tensors = self._stored[owner]
            if is_linear(module) and _is_quantized(owner, tensors):
                self._add_buffers(model, owner, module)
            elif tensors.keys() == {"scales"} and not module.state_dict():
                scales = torch.empty(tensors["scales"].shape, device="meta")
                model.set_submodule(owner, DividedActivation(module, scales))
            elif "weight" in tensors and is_linear(module) and not is_uncompressed(tensors):
                self._refuse_shape(f"{owner}.weight", tensors["weight"], module.weight)
                raise LoadError(
                    f"checkpoint: {owner}.weight is {tensors['weight'].dtype}, and "
                    f"{owner}.weight_scale is missing"
                )
        is_packed = self.quantization_config.checkpoint is None
        if is_packed and not (self._layers or self._experts):
            raise LoadError(
                f"checkpoint: its config says that it is packed, and {checkpoint_files[0]} has no "
                "packed_weight; the file may be left from an earlier model"
            )
        self._expected = model.state_dict()
        for owner, tensors in self._stored.items():
            for name in (name for name in tensors if f"{owner}.{name}" in self._expected):
                self._refuse_shape(
                    f"{owner}.{name}", tensors[name], self._expected[f"{owner}.{name}"]
                )
        # No public hook is told which tensors were missing or unused, or runs before the model is
        # dispatched to a device_map. This method's turn comes at that point.
        model._adjust_missing_and_unexpected_keys = lambda report: self._finish(model, report)

    @staticmethod
    def _refuse_shape(key: str, found: Any, needed: Any) -> None:
        if found.shape != needed.shape:
            shapes = f"{tuple(found.shape)}, and the config needs {tuple(needed.shape)}"
            raise LoadError(f"checkpoint: {key} is {shapes}")

    def _add_buffers(self, model: Any, owner: str, layer: Any) -> None:
        tensors, (n, k) = self._stored[owner], weight_of(layer).shape
        attributes = {
            "out_features": n,
            "in_features": k,
            "compute_dtype": layer.weight.dtype,
            "is_transposed": not isinstance(layer, torch.nn.Linear),
        }
        if "packed_weight" in tensors:
            format = _packed_format(owner, tensors, n, k)
            self._layers[owner] = PackedLinear, attributes | {"format": format}
        else:
            config = config_for(self.quantization_config.checkpoint or {}, owner)
            self._layers[owner] = StoredLinear, attributes | {"quantization_config": config}
        weight = layer._parameters.pop("weight").detach()
        for name in tensors.keys() - {"bias"}:
            layer.register_buffer(name, torch.empty_like(tensors[name], device="meta"))
        if "weight" not in tensors:
            # A block that initialises its layers' weights needs one, and this one is on meta.
            layer.weight = weight
        layer._is_hf_initialized = True
        tied = model.all_tied_weights_keys
        for target in [key for key, source in tied.items() if f"{owner}.weight" in (key, source)]:
            del tied[target]
            model.config.tie_word_embeddings = False

    def _finish(self, model: Any, report: Any) -> None:
        del model._adjust_missing_and_unexpected_keys
        model._adjust_missing_and_unexpected_keys(report)
        for key in sorted(report.unexpected_keys):
            owner, _, name = key.rpartition(".")
            if not any(experts.holds(key) for experts in self._experts):
                _refuse_unused(model, key, self._stored[owner].get(name))
        if missing := sorted(report.missing_keys):
            more = f", and {len(missing) - 1} more" * (len(missing) > 1)
            raise LoadError(f"checkpoint: {missing[0]} is missing{more}")
        self._restore_dtypes(model)
        for experts in self._experts:
            report.unexpected_keys -= set(filter(experts.holds, report.unexpected_keys))
            experts.convert(self.quantization_config.checkpoint or {})
        for owner, (cls, attributes) in self._layers.items():
            layer = model.get_submodule(owner)
            buffers = dict(layer._buffers)
            convert_layer(layer, cls, layer.bias, **attributes)
            if cls is PackedLinear:  # The copy is aligned for the kernels, unlike a mapped file.
                buffers = {"packed_weight": buffers["packed_weight"].clone()}
            layer._buffers.update(buffers)
            if cls is PackedLinear:
                layer.note_order()

    def _restore_dtypes(self, model: Any) -> None:
        """Undoes casts of quantised tensors, and makes those that transformers 5.17 leaves out."""
        kept_in_fp32 = model._get_dtype_plan(model.config.dtype)
        for key, tensor in model.state_dict(keep_vars=True).items():
            needed, owner = self._expected[key], key.rpartition(".")[0]
            self._refuse_shape(key, tensor, needed)
            is_dense = owner not in self._layers
            is_kept = is_dense and any(re.search(pattern, key) for pattern in kept_in_fp32)
            tensor.data = tensor.data.to(
                torch.float32 if is_kept and tensor.is_floating_point() else needed.dtype
            )

    def postprocess_model(self, model: Any, **others: Any) -> Any:
        """Removes the quantizer from the model, since the layers describe themselves."""
        if "_adjust_missing_and_unexpected_keys" in vars(model):
            raise LoadError("checkpoint: this version of transformers does not report its loading")
        del model.hf_quantizer, model.quantization_method, model.is_quantized
        del model.config.quantization_config
        if self.quantization_config.checkpoint:
            model.config.quantization_config = self.quantization_config.checkpoint
        return model


def register() -> None:
    """Registers this copy of the quantizer, in place of the copy in any other wheel."""
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = GemmeryConfig
    auto.AUTO_QUANTIZER_MAPPING[METHOD] = GemmeryQuantizer
