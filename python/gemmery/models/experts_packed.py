"""A module of experts whose weights are packed, and the packing of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from ..calls.quantized import PackedWeight
from ..pytorch.gradients import DTYPE_NAMES
from ..quantization.formats import FORMATS, TILE_ROWS
from ..quantization.packing import Quantized, Source, pack
from ..quantization.unpacking import unpacked
from ..quantization.weights import source_of
from ..runtime.errors import OperandError, UnsupportedError
from .experts import (
    Layer,
    biases_of,
    dense_weights,
    gate_or_obstacle,
    has_experts,
    layer_of,
    skipping_sentinels,
)
from .experts_gates import Gate
from .packed_layers import PackedLayer, convert_layer

_WIDTH_UNIT = TILE_ROWS // 2  # of `intermediate`, so that the gate and the up fill whole tiles


class PackedExperts(PackedLayer):
    """Experts with packed weights. Where no release runs them, PyTorch unpacks each in turn."""

    saved_format_as = "down_proj"
    _gemmery: Any = None

    @property
    def packed(self) -> list[PackedWeight]:
        hidden, intermediate, experts = self.sizes
        return [
            PackedWeight(self.packed_weight, self.format, (experts, 2 * intermediate, hidden)),
            PackedWeight(self.packed_down, self.format, (experts, hidden, intermediate)),
        ]

    def dtype_for(self, x: Any) -> Any:
        return x.dtype if x.dtype in DTYPE_NAMES else self.compute_dtype

    def forward(self, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        x, ids, weights, runner = hidden_states, top_k_index, top_k_weights, self._gemmery
        y = None if runner is None else runner.run(self, x, ids, weights)
        return self._with_pytorch(x, ids, weights) if y is None else y

    def _with_pytorch(self, x: Any, ids: Any, weights: Any) -> Any:
        ids, sums = skipping_sentinels(self, ids, self.num_experts), torch.zeros_like(x).float()
        for expert in ids[ids != -1].unique().tolist():
            if not 0 <= expert < self.num_experts:
                raise OperandError(f"ids: {expert} is not from -1 to {self.num_experts - 1}")
            tokens, choices = torch.where(ids == expert)
            # The backward pass unpacks the weights again, so that they are not all kept.
            y = checkpoint(self._expert, expert, x[tokens], use_reentrant=False)
            sums.index_add_(0, tokens, y.float() * weights[tokens, choices, None].float())
        return sums.to(x.dtype)

    def _expert(self, expert: int, x: Any) -> Any:
        def product(rows: Any, weight: PackedWeight, bias: Any) -> Any:
            matrix = unpacked(torch, weight.array[expert], self.format, *weight.shape[1:])
            return F.linear(
                rows, matrix.to(x.dtype), bias if bias is None else bias[expert].to(x.dtype)
            )

        first, second = zip(self.packed, biases_of(self), strict=True)
        return product(Gate(*self.gate).apply(product(x, *first)), *second)

    def extra_repr(self) -> str:
        return "{}, hidden={}, intermediate={}, experts={}".format(self.format, *self.sizes)


class PackedPair(NamedTuple):
    """The packed gate_up and down of every expert, on the host."""

    format: str
    gate_up: Any
    down: Any


def _is_reordered(layer: Layer, gate: Gate) -> bool:
    """Whether the rows are interleaved for packing, since the gate's would end inside a tile."""
    return not gate.interleaved and layer.intermediate % TILE_ROWS != 0


def _interleaving(rows: int) -> Any:
    return np.arange(rows).reshape(2, -1).T.ravel()


def _joined(sources: Sequence[Source], shape: tuple[int, int], is_reordered: bool) -> Source:
    """One weight with the rows of each of the sources."""
    found = (sum(each.shape[0] for each in sources), *{each.shape[1] for each in sources})
    if found != shape:
        raise OperandError(f"shape: an expert's tensors hold a weight of {found}, not {shape}")
    if any(each.order is not None for each in sources):
        raise UnsupportedError("g_idx: it is not sorted, which experts do not support")
    if len(sources) == 1 and not is_reordered:
        return sources[0]
    order = _interleaving(shape[0]) if is_reordered else slice(None)
    parts = zip(*(each.rows(slice(0, each.shape[0])) for each in sources), strict=True)
    whole: list[Any] = [None if part[0] is None else np.concatenate(part)[order] for part in parts]
    return Source(
        sources[0].format, shape, lambda r: Quantized._make(x if x is None else x[r] for x in whole)
    )


def pack_experts(layer: Layer, gate: Gate, sources_of: Any) -> PackedPair:
    """Packs each expert, for which sources_of(expert) lists the parts of gate_up and of down."""
    if layer.intermediate % _WIDTH_UNIT:
        raise UnsupportedError(f"shape: I = {layer.intermediate} is no multiple of {_WIDTH_UNIT}")
    shapes = (2 * layer.intermediate, layer.hidden), (layer.hidden, layer.intermediate)
    format, stacks = "", []
    for expert in range(layer.experts):
        both = sources_of(expert)
        formats = {source.format for sources in both for source in sources} | {format} - {""}
        if len(formats) > 1:
            raise UnsupportedError(
                f"format: a layer's experts need one, and have {sorted(formats)}"
            )
        if not format:
            [format] = formats
            stacks = [
                np.empty((layer.experts, *FORMATS[format].packed_shape(*x)), np.uint8)
                for x in shapes
            ]
        for stack, sources, shape in zip(stacks, both, shapes, strict=True):
            is_reordered = stack is stacks[0] and _is_reordered(layer, gate)
            stack[expert] = pack(_joined(sources, shape, is_reordered))
    return PackedPair(format, *map(torch.from_numpy, stacks))


def convert_experts(
    module: Any, layer: Layer, gate: Gate, pair: PackedPair, like: Any, is_from_dense: bool = True
) -> None:
    """Makes the module packed experts in place. `like` gives their device and their dtype."""
    biases, is_reordered = biases_of(module), _is_reordered(layer, gate)
    if is_reordered and is_from_dense and module.has_bias:
        reordered = biases[0].detach()[:, _interleaving(2 * layer.intermediate)]
        biases[0] = torch.nn.Parameter(reordered, biases[0].requires_grad)
    convert_layer(
        module, PackedExperts, None, format=pair.format, sizes=layer[:3], num_experts=layer.experts,
        gate=tuple(gate._replace(interleaved=gate.interleaved or is_reordered)),
        has_bias=module.has_bias, compute_dtype=like.dtype,
        _is_expert_parallel=getattr(module, "_is_expert_parallel", None),
    )  # fmt: skip
    module.register_buffer("packed_weight", pair.gate_up.to(like.device))
    module.register_buffer("packed_down", pair.down.to(like.device))
    if module.has_bias:
        module.gate_up_proj_bias, module.down_proj_bias = biases


def why_experts_stay_dense(module: Any, library: Any, format: str) -> str:
    if isinstance(obstacle := gate_or_obstacle(module), str):
        return obstacle
    if (dtype := module.down_proj.dtype) not in DTYPE_NAMES:
        return f"it is {str(dtype).removeprefix('torch.')}, and not in 16 bits"
    layer, kind = layer_of(module), FORMATS[format]
    group = kind.group if kind.scale else 1
    for name, size, unit in (
        ("H", layer.hidden, group),
        ("I", layer.intermediate, max(group, _WIDTH_UNIT)),
    ):
        if size % unit:
            return f"{name} = {size} is no multiple of {unit}"
    return "" if has_experts(library, format) else f"the release has no experts in {format}"


def rounded_experts(module: Any, format: str) -> Callable[[], None]:
    """Packs the module's weights, and returns a function that then converts the module."""
    layer, gate, weights = layer_of(module), gate_or_obstacle(module), dense_weights(module)
    assert isinstance(gate, Gate)
    pair = pack_experts(layer, gate, lambda e: [[source_of(w[e], format, {})] for w in weights])
    like = module.down_proj.new_empty(0)
    return lambda: convert_experts(module, layer, gate, pair, like)
