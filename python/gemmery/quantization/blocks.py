"""Reads fp8 weights that have a scale for each block, as Qwen3's and DeepSeek's do.

The kernels have a scale for each group of a row, so each row gets a copy of its block's scales.
"""

from collections.abc import Mapping

import numpy as np

from ..runtime.errors import OperandError, UnsupportedError
from .packing import Array, Quantized, Source
from .settings import Settings

_USUAL_SIDE = 128


def width_of(stated: int | None, size: int, count: int) -> int:
    """The side of `count` blocks that cover `size`. The last of them may be cut short."""
    if stated == -1 or (not stated and count == 1):
        stated = size
    side = stated or (_USUAL_SIDE if -(-size // _USUAL_SIDE) == count else size // max(count, 1))
    if side < 1 or -(-size // side) != count:
        raise OperandError(
            f"weight_scale: it has {count} scales along a side of {size}, which does not fit "
            + (f"blocks of {stated}" if stated else "a known block; pass weight_block_size")
        )
    return side


def with_blocks_as_groups(
    tensors: Mapping[str, Array], settings: Settings
) -> tuple[Mapping[str, Array], Settings]:
    """The layer with a row of scales for each of its rows, if it is fp8 with scales by block."""
    weight, scales = tensors.get("weight"), tensors.get("weight_scale")
    if weight is None or scales is None or weight.ndim != 2 or "float" not in weight.dtype.name:
        return tensors, settings
    if weight.itemsize > 1 and not settings.block:
        return tensors, settings
    if scales.ndim == 4 and scales.shape[1::2] == (1, 1):  # as ModelOpt stores them
        scales = scales[:, 0, :, 0]
    if scales.dtype.name in ("uint8", "float8_e8m0fnu"):  # powers of two, as in MXFP8
        scales = scales.view("float8_e8m0fnu").astype(np.float32)
    by_row = {**tensors, "weight_scale": scales}
    n, k = weight.shape
    if scales.ndim != 2 or scales.size <= 1 or scales.shape == (n, 1):
        return by_row, settings
    height, width = settings.block or (1 if len(scales) == n else None, settings.group)
    height = width_of(height, n, len(scales))
    for name in ("weight_scale", "weight_zero_point"):
        if name in by_row and by_row[name].shape == scales.shape:
            by_row[name] = by_row[name].repeat(min(height, n), 0)[:n]
    return by_row, settings._replace(group=width_of(width, k, scales.shape[1]))


def fp8_in_groups(weight: Array, scales: Array, stated_group: int | None) -> Source:
    """An e4m3 weight of (N, K), with scales of (N, groups)."""
    k = weight.shape[1]
    width = width_of(stated_group, k, scales.shape[1])
    own = next((each for each in (128, 32) if width % each == 0), 128)
    if width % own and width < k:
        raise UnsupportedError(
            f"weight_block_size: a scale covers {width} of K, which is no multiple of 32"
        )
    groups = np.arange(0, k, own) // width

    def rows(r: slice) -> Quantized:
        codes = weight[r].view(np.uint8)
        return Quantized(codes, np.ones(len(codes)), scales[r][:, groups])

    return Source(f"fp8_g{own}", (len(weight), k), rows)
