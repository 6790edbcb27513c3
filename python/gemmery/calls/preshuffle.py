"""Reorders B into the order in which a wave's lanes hold it, as Composable Kernel does."""

import math
from typing import Any, NamedTuple

from ..pickles import STORED_PACKAGE
from ..runtime.errors import OperandError, UnsupportedError
from .caller import Caller
from .kernels import find_kernels

_LANES = 64


class Preshuffled(NamedTuple):
    """A reordered B from `Library.preshuffle`, to be passed in place of `b`."""

    array: Any
    warp_tile: tuple[int, ...]


Preshuffled.__module__ = f"{STORED_PACKAGE}.preshuffling"  # the name that pickles hold


class PreshuffleCalls(Caller):
    """The method that prepares a B for the preshuffled variants."""

    def preshuffle(self, b: Any, warp_tile: tuple[int, int] | None = None) -> Preshuffled:
        """Reorders a (K, N) or (groups, K, N) array, once, for `gemm` or `grouped_gemm`."""
        dtype = self._adapter_for(b).view("b", b, b).dtype
        kernels = find_kernels(self._release.binary_for(b), "gemm_variant", dtype)
        held = {tuple(kernel.variant["preshuffle"]) for kernel in kernels} - {()}
        fitting = held if warp_tile is None else held & {tuple(warp_tile)}
        if not fitting:
            raise UnsupportedError(
                f"preshuffle: for {dtype}, this library has the warp tiles {sorted(held)}"
            )
        if len(fitting) > 1:
            raise OperandError(f"preshuffle: pass warp_tile=, as one of {sorted(held)}")
        [chosen] = fitting
        return Preshuffled(shuffle(b, *chosen), chosen)


def shuffle(b: Any, tile_n: int, tile_k: int) -> Any:
    """A reordered, column-major copy of `b`, which may be NumPy's, PyTorch's or CuPy's."""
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
