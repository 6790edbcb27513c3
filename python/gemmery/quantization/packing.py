"""Lays a quantised weight out as the kernels read it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..runtime.errors import OperandError, UnsupportedError
from .formats import FORMATS, RECORD_DEPTH, TILE_ROWS

Array = NDArray[Any]
_SLAB_ELEMENTS = 1 << 20
# Each row's largest scale is brought just below 2 to this power, and its factor makes up for that.
# So a weight neither overflows nor underflows in fp16, and fp16 holds a bf16 scale exactly.
_LARGEST_SCALE_LOG2 = {"fp16": 11, "e8m0": 11, "fp32": 7}


class Quantized(NamedTuple):
    """Some rows of a weight, which is (code - zero point) x scale x factor."""

    codes: Array  # (rows, K) bytes, each with one code
    factors: Array  # (rows,)
    scales: Array | None = None  # (rows, groups): bytes for fp4, and otherwise floats
    zeros: Array | None = None  # the same shape, for int4


class Source(NamedTuple):
    """A weight that is read a few rows at a time, so that the rows stay in the cache."""

    format: str
    shape: tuple[int, int]
    rows: Callable[[slice], Quantized]  # The slice starts at a multiple of 64.
    order: Array | None = None  # the input that each of the rows' columns is for, if they differ


def pack(source: Source) -> Array:
    """One line of bytes for each tile, and a last one for the source's order if it has one."""
    n, k = source.shape
    packed = np.empty(FORMATS[source.format].packed_shape(n, k), np.uint8)
    tiles = max(_SLAB_ELEMENTS // (TILE_ROWS * max(k, 1)), 1)

    def fill(first: int) -> None:
        rows = source.rows(slice(first * TILE_ROWS, min((first + tiles) * TILE_ROWS, n)))
        packed[first : first + tiles] = _packed_tiles(
            source.format, _normalised(source.format, rows)
        )

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(0, len(packed), tiles)))
    if source.order is None:
        return packed
    order = source.order.astype("<i4").view(np.uint8)
    return np.vstack([packed, np.pad(order, (0, packed.shape[1] - len(order)))])


def _is_finite(array: Array, dtype: str) -> bool:
    """Whether every element is finite. An array of a one-byte float type holds raw bits."""
    if dtype in ("e4m3", "e8m0"):
        return not (array | (dtype == "e4m3") << 7 == 255).any()
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def _normalised(format: str, weight: Quantized) -> Quantized:
    kind, scales, factors = FORMATS[format], weight.scales, weight.factors.astype(np.float64)
    parts = (factors, ""), (weight.codes, kind.code), (scales, kind.scale)
    if not all(array is None or _is_finite(array, dtype) for array, dtype in parts):
        raise OperandError("weight: it has a value or a scale that is infinite or NaN")
    if scales is None or kind.scale == "e4m3":
        return weight._replace(factors=factors.astype(np.float32))

    if kind.scale in ("fp16", "fp32"):
        largest = np.abs(scales).max(axis=1, initial=0).astype(np.float64)
        excess = np.frexp(largest)[1] - _LARGEST_SCALE_LOG2[kind.scale]
        scales = np.ldexp(scales.astype(np.float64), -excess[:, None])
        scales = scales.astype(np.float16 if kind.scale == "fp16" else np.float32)
    else:
        excess = (
            scales.max(axis=1, initial=0).astype(np.int32) - 127 - _LARGEST_SCALE_LOG2[kind.scale]
        )
        scales = np.maximum(scales - excess[:, None], 0).astype(np.uint8)
    factors = np.ldexp(factors, excess)
    if np.abs(factors).max() > np.finfo(np.float32).max:
        raise UnsupportedError("weight: its scales are beyond fp32's range")
    return weight._replace(scales=scales, factors=factors.astype(np.float32))


def _in_tiles(array: Array, columns: int) -> Array:
    """The array padded with zeros, as (tile, warp, half of the warp's rows, row, column)."""
    padding = ((0, -len(array) % TILE_ROWS), (0, columns - array.shape[1]))
    return np.pad(array, padding).reshape(-(-len(array) // TILE_ROWS), 4, 2, 8, columns)


def _by_lanes(array: Array, columns: int) -> Array:
    """The array as (tile, column, bytes), with each lane's two rows side by side."""
    ordered = _in_tiles(array, columns).transpose(0, 4, 1, 3, 2)
    return np.ascontiguousarray(ordered).reshape(*ordered.shape[:2], TILE_ROWS).view(np.uint8)


def _packed_tiles(format: str, weight: Quantized) -> Array:
    """One row of bytes for each tile: its factors, and then its records."""
    kind = FORMATS[format]
    records = -(-weight.codes.shape[1] // RECORD_DEPTH)
    codes = _in_tiles(weight.codes, records * RECORD_DEPTH)
    # K divides into records, chunks, words, a word's eighths of K, lanes and halves of a word.
    tiles, eighths = len(codes), 8 // kind.bits
    codes = codes.reshape(tiles, 4, 2, 8, records, kind.bits // 2, 4, eighths, 4, 2)
    # A word's codes go by its halves, then by the eighths, and then by the lane's two rows.
    codes = codes.transpose(0, 4, 1, 5, 3, 8, 6, 9, 7, 2)
    parts = [codes[..., 0] | codes[..., 1] << 4 if kind.bits == 4 else codes]
    for of_groups in (weight.scales, weight.zeros):
        if of_groups is not None:
            parts.append(_by_lanes(of_groups, records * RECORD_DEPTH // kind.group))
    by_record = [part.reshape(tiles, records, part[0].size // max(records, 1)) for part in parts]
    body = np.concatenate(by_record, axis=2).reshape(tiles, records * kind.record_bytes)
    return np.hstack([_by_lanes(weight.factors[:, None], 1)[:, 0], body])
