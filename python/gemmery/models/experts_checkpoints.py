"""Reads a checkpoint's quantised experts, which transformers would join as if they were dense.

They come as a layer for each expert and projection, as gpt-oss's blocks of MXFP4, or packed by
Gemmery. All are packed while the model loads.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..quantization.formats import FORMATS
from ..quantization.packing import Source
from ..quantization.settings import config_for
from ..quantization.weights import source_of
from ..runtime.errors import GemmeryError, LoadError
from .experts import Layer, gate_or_obstacle, is_experts, layer_of
from .experts_packed import PackedPair, convert_experts, pack_experts
from .packed_layers import QUANTIZED_TENSORS
from .packer import reader_for
from .pretrained import format_in

Tensors = dict[str, Any]
_WEIGHTS = ("gate_up_proj", "down_proj")
_BLOCKS = tuple(f"{weight}_{part}" for weight in _WEIGHTS for part in ("blocks", "scales"))
_PACKED = ("packed_weight", "packed_down")
# The names of an expert's gate, up and down, as Qwen and as Mixtral have them.
_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_OF_ONE_EXPERT = re.compile(r"(.*)\.(\d+\.\w+)\.(\w+)")


class StoredExperts:
    """One module's quantised tensors, by their names below it."""

    def __init__(self, name: str, module: Any, tensors: Tensors, prefix: str) -> None:
        if isinstance(gate := gate_or_obstacle(module), str):
            raise LoadError(f"checkpoint: {name} has quantised experts, but {gate}")
        self.name, self._tensors, self._prefix = name, tensors, prefix
        self._module, self._gate, self._layer = module, gate, layer_of(module)
        self._like = torch.empty(0, dtype=module.down_proj.dtype, device="cpu")
        for weight in _WEIGHTS:
            # transformers must not load these, but the model's initialiser needs them on meta.
            setattr(module, weight, module._parameters.pop(weight).detach())

    def holds(self, key: str) -> bool:
        """Whether a key that transformers found no place for is one of these tensors."""
        return key.startswith(f"{self.name}.")

    def convert(self, config: Mapping[str, Any]) -> None:
        is_packed = _PACKED[0] in self._tensors
        try:
            if is_packed:
                pair = self._as_packed(self._layer)
            else:
                read = (
                    self._blocks_of if _BLOCKS[0] in self._tensors else self._layers_reader(config)
                )
                pair = pack_experts(self._layer, self._gate, read)
        except GemmeryError as error:
            raise LoadError(f"checkpoint: {error} (in {self._prefix})") from None
        convert_experts(self._module, self._layer, self._gate, pair, self._like, not is_packed)

    def _exactly(self, *names: str) -> None:
        if missing := [name for name in names if name not in self._tensors]:
            raise LoadError(f"{missing[0]} is missing")
        if others := sorted(self._tensors.keys() - set(names)):
            raise LoadError(f"{others[0]} has no place beside {names[0]}")

    def _as_packed(self, layer: Layer) -> PackedPair:
        self._exactly(*_PACKED, "down_proj")
        if (format := format_in(self._tensors["down_proj"])) not in FORMATS:
            raise LoadError(f"down_proj does not name one of {', '.join(FORMATS)}")
        shapes = (2 * layer.intermediate, layer.hidden), (layer.hidden, layer.intermediate)
        for name, shape in zip(_PACKED, shapes, strict=True):
            found, needed = (
                self._tensors[name],
                (layer.experts, *FORMATS[format].packed_shape(*shape)),
            )
            if found.dtype != torch.uint8 or found.shape != needed:
                raise LoadError(
                    f"{name} is {tuple(found.shape)}, and {format} needs {needed} bytes"
                )
        # The copies are aligned for the kernels, unlike a mapped file.
        return PackedPair(format, *(self._tensors[name].clone() for name in _PACKED))

    def _blocks_of(self, expert: int) -> list[list[Source]]:
        self._exactly(*_BLOCKS)
        sources = []
        for weight in _WEIGHTS:
            blocks, scales = (self._tensors[f"{weight}_{part}"] for part in ("blocks", "scales"))
            if (
                blocks.shape != (self._layer.experts, *scales.shape[1:], 16)
                or blocks.dim() != 4
                or len(scales) != len(blocks)
            ):
                raise LoadError(
                    f"{weight}_blocks is {tuple(blocks.shape)} and its scales are "
                    f"{tuple(scales.shape)}, which are not MXFP4 of {self._layer.experts} experts"
                )
            tensors = {"weight_packed": blocks[expert].flatten(1), "weight_scale": scales[expert]}
            sources.append([source_of(tensors, "compressed-tensors", {})])
        return sources

    def _layers_reader(self, config: Mapping[str, Any]) -> Callable[[int], list[list[Source]]]:
        layers: dict[str, Tensors] = defaultdict(dict)
        for key, tensor in self._tensors.items():
            layer, _, name = key.rpartition(".")
            layers[layer][name] = tensor
        names = max(_PROJECTIONS, key=lambda names: sum(f"0.{name}" in layers for name in names))
        needed = [f"{expert}.{name}" for expert in range(self._layer.experts) for name in names]
        if missing := [layer for layer in needed if layer not in layers]:
            raise LoadError(f"{missing[0]} is missing")
        if others := sorted(layers.keys() - set(needed)):
            raise LoadError(f"{others[0]} is not one of the config's experts")

        def source(layer: str) -> Source:
            tensors = layers[layer]
            if "bias" in tensors and tensors["bias"].any():  # AutoGPTQ stored zeros.
                raise LoadError(f"{layer} has a bias, and the model has none for it")
            if tensors.keys().isdisjoint(QUANTIZED_TENSORS):
                raise LoadError(f"{layer} is not quantised, and other experts of its layer are")
            own = config_for(config, f"{self._prefix}.{layer}")
            return source_of(tensors, reader_for(own) or "compressed-tensors", own)

        def sources(expert: int) -> list[list[Source]]:
            gate, up, down = (source(f"{expert}.{name}") for name in names)
            return [[gate, up], [down]]

        return sources


def take_experts(
    model: Any, tensors: Tensors, renamed: Callable[[str], str]
) -> list[StoredExperts]:
    """Takes the quantised experts out of `tensors`. `renamed` gives a key's name in the model."""
    modules = {name: module for name, module in model.named_modules() if is_experts(module)}
    by_prefix: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in tensors.items() if modules else ():
        prefix, _, name = key.rpartition(".")
        if match := _OF_ONE_EXPERT.fullmatch(key):
            by_prefix[match[1]][f"{match[2]}.{match[3]}"] = tensor
        elif name in (*_BLOCKS, *_PACKED, *_WEIGHTS):
            by_prefix[prefix][name] = tensor
    taken = []
    for prefix, own in by_prefix.items():
        name = renamed(f"{prefix}.down_proj").removesuffix(".down_proj")
        kinds = {key.rpartition(".")[2] for key in own}
        if name in modules and not kinds.isdisjoint((*QUANTIZED_TENSORS, *_BLOCKS, *_PACKED)):
            taken.append(StoredExperts(name, modules[name], own, prefix))
            for key in own:
                del tensors[f"{prefix}.{key}"]
    return taken
