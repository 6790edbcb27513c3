"""Reorders B into the order in which a wave's lanes hold it, as Composable Kernel does."""

import math
from typing import Any, NamedTuple

from ..runtime.errors import OperandError

_LANES = 64


class Preshuffled(NamedTuple):
    """What `Library.preshuffle` returns, to be passed in place of `b`."""

    array: Any
    warp_tile: tuple[int, ...]


def shuffle(b: Any, tile_n: int, tile_k: int) -> Any:
    """A column-major array of b's shape. For NumPy, PyTorch and CuPy alike."""
    if b.ndim < 2 or b.shape[-1] % tile_n or b.shape[-2] % tile_k:
        raise OperandError(
            f"preshuffle: b is {tuple(b.shape)}; it must be (..., K, N), with K a multiple of "
            f"{tile_k} and N one of {tile_n}"
        )
    piece = tile_k * tile_n // _LANES
    return _exchange(b, tile_n, b.shape[-2] // piece, piece)


def unshuffle(b: Any, tile_n: int, tile_k: int) -> Any:
    piece = tile_k * tile_n // _LANES
    return _exchange(b, b.shape[-2] // piece, tile_n, piece)


def _exchange(b: Any, outer: int, inner: int, piece: int) -> Any:
    """Transposes each run of outer x inner pieces of b's column-major memory."""
    lines = b.swapaxes(-1, -2)
    runs = math.prod(lines.shape) // max(outer * inner * piece, 1)
    exchanged = lines.reshape(runs, outer, inner, piece).swapaxes(1, 2)
    return exchanged.reshape(math.prod(lines.shape)).reshape(lines.shape).swapaxes(-1, -2)
