"""Reads a packed weight back, by the layout of kernels/common/packed.hpp.

It serves as a reference, so it shares nothing with the packer or the kernels.
"""

import functools
from typing import Any

import numpy as np

from ..runtime.dtypes import numpy_type
from .formats import FACTOR_BYTES, FORMATS, RECORD_DEPTH, TILE_ROWS
from .packing import Array

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# Where each row's factor, scales and zero points are among its tile's.
_PLACES = np.array([row // 16 * 16 + row % 8 * 2 + row // 8 % 2 for row in range(TILE_ROWS)])


@functools.cache
def _first_bits(bits: int) -> Array:
    """The first bit, within a record, of the code of each row and depth."""
    row, k = np.ogrid[:TILE_ROWS, :RECORD_DEPTH]
    chunk_depth, pairs = 256 // bits, 16 // bits
    chunk = row // 16 * (RECORD_DEPTH // chunk_depth) + k // chunk_depth
    lane = row % 8 * 4 + k % 8 // 2
    word, pair = np.divmod(k % chunk_depth // 8 * 2 + row // 8 % 2, pairs)
    return np.asarray(((chunk * 32 + lane) * 4 + word) * 32 + k % 2 * 16 + pair * bits)


@functools.cache
def _values(kind: str) -> Array:
    """The value of each code or one-byte scale."""
    every = np.arange(256, dtype=np.uint8)
    if kind == "e2m1":
        return np.concatenate([_E2M1, -_E2M1])
    if kind == "e8m0":
        return 2.0 ** (every - 127.0)
    return every.view(np.uint8 if kind == "int4" else numpy_type(kind)).astype(np.float64)


def unpacked(xp: Any, packed: Any, format: str, n: int, k: int) -> Any:
    """The (n, k) weight in fp64. `xp` is NumPy or PyTorch."""
    kind = FORMATS[format]
    on_device = functools.partial(xp.asarray, device=packed.device)
    lines, places = packed.reshape(kind.packed_shape(n, k)), on_device(_PLACES)
    records = lines[:, FACTOR_BYTES:].reshape(len(lines), -1, kind.record_bytes)

    def looked_up(name: str, codes: Any) -> Any:
        return on_device(_values(name))[on_device(codes, dtype=xp.int32)]

    def by_row_and_depth(of_groups: Any) -> Any:
        groups = on_device(np.arange(RECORD_DEPTH) // kind.group)
        return of_groups[..., groups * TILE_ROWS + places[:, None]]

    first = on_device(_first_bits(kind.bits))
    values = looked_up(kind.code, records[..., first // 8] >> first % 8 & (1 << kind.bits) - 1)
    rest = records[..., TILE_ROWS * RECORD_DEPTH * kind.bits // 8 :]
    if kind.scale == "fp16":
        end = rest.shape[2] // 3 * 2
        scales = on_device(rest[..., :end], copy=True).view(xp.float16)
        values = (values - by_row_and_depth(rest[..., end:])) * by_row_and_depth(scales)
    elif kind.scale == "fp32":
        values = values * by_row_and_depth(on_device(rest, copy=True).view(xp.float32))
    elif kind.scale:
        values = values * by_row_and_depth(looked_up(kind.scale, rest))
    factors = on_device(lines[:, :FACTOR_BYTES], copy=True).view(xp.float32)[:, places]
    rows = (values * factors[:, None, :, None]).swapaxes(1, 2).reshape(len(lines) * TILE_ROWS, -1)
    return rows[:n, :k]
