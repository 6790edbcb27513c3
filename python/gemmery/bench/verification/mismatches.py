"""Finds the wrong elements of an output, and describes where they lie."""

import math

import numpy as np

from gemmery.contracts.operands import Array
from gemmery.contracts.tolerance import Tolerance
from gemmery.runtime.dtypes import has_infinity, limits_of

_SHOWN_ELEMENTS = 3
_SHOWN_TILES = 6
UNKNOWN_TILE = (64, 64)  # for a family that states none
# The largest relative error that rounding could explain, by the bits of the narrowest float.
_MOST_ROUNDING = {8: 2.0**-2, 16: 2.0**-4, 32: 2.0**-6, 64: 2.0**-6}
_MARGIN = 8  # on a suggested tolerance, since other inputs and sizes must pass too


class WrongResult(Exception):
    """A kernel gave a wrong result or made a stray access. The message says which."""


class NearMiss(WrongResult):
    """A wrong result whose errors are all small enough to come from rounding."""


def within_tolerance(found: Array, expected: Array, tolerance: Tolerance | None) -> Array:
    """Mark the correct elements. verifier.cu applies the same rule on a GPU.

    With no tolerance, an element must equal the rounded reference. A NaN is correct where the
    reference has one, and an infinity where a value within the tolerance would round to it.
    """
    wide = np.float32 if expected.dtype == np.float32 else np.float64
    if tolerance is None and found.dtype.kind in "iub":
        return np.asarray(found == expected)
    with np.errstate(all="ignore"):
        values, expected = found.astype(wide), expected.astype(wide, copy=False)
        if tolerance is None:
            right = np.asarray(values == expected.astype(found.dtype).astype(wide))
        else:
            bound = tolerance.relative * np.abs(expected) + tolerance.absolute
            right = np.asarray((np.abs(values - expected) <= bound) & (bound < np.inf))
        if not right.all():
            doubted = ~right
            right[doubted] = _at_the_limits(found[doubted], expected[doubted], tolerance)
    return right


def _at_the_limits(found: Array, expected: Array, tolerance: Tolerance | None) -> Array:
    if found.dtype.kind in "iub":
        return np.zeros(found.shape, bool)
    values, largest = found.astype(expected.dtype), float(limits_of(found.dtype).max)
    slack = tolerance.relative * np.abs(expected) + tolerance.absolute if tolerance else 0
    furthest = np.where(np.isinf(expected), expected, expected + np.copysign(slack, values))
    if has_infinity(found.dtype):
        beyond = np.isinf(values) & (furthest.astype(found.dtype) == found)
    else:  # such a type either saturates or gives NaN
        saturated = values == np.copysign(largest, expected)
        beyond = (np.abs(expected) > largest) & (saturated | np.isnan(values))
    return np.asarray(beyond | (np.isnan(values) & np.isnan(expected)))


def root_mean_square(values: Array) -> float:
    """The root mean square of the finite values."""
    finite = values[np.isfinite(values)].astype(float)
    largest = np.abs(finite).max(initial=0)
    return float(largest * np.sqrt(np.mean((finite / largest) ** 2))) if largest else 0


def passing_tolerance(
    found: Array, expected: Array, wrong: Array, tolerance: Tolerance | None, float_bits: int
) -> Tolerance | None:
    """Suggest a tolerance that these results pass, if rounding to `float_bits` explains them."""
    values, right = found[wrong].astype(float), expected[wrong].astype(float)
    with np.errstate(all="ignore"):
        errors, size = np.abs(values - right), root_mean_square(expected)
        share = float((errors / (np.abs(right) + size)).max())
    if found.dtype.kind in "iub":
        return Tolerance(0, 1) if errors.max() <= 1 and found.dtype != bool else None
    # Small integers sum exactly, so a mismatch among them is a lost term.
    is_exact = size < 256 * (1 + 2**14 * (float_bits > 16)) and (expected.round() == expected).all()
    own = tolerance or Tolerance(0, 0)
    if is_exact or not share <= max(_MOST_ROUNDING[float_bits], min(4 * own.relative, 0.25)):
        return None
    relative = max(min(_MARGIN * share, max(1.5 * share, 2.0**-4)), own.relative)
    return Tolerance(_rounded_up(relative), _rounded_up(max(relative * size, own.absolute)))


def _rounded_up(value: float) -> float:
    """Round up to one significant digit."""
    step = 10.0 ** math.floor(math.log10(value)) if value else 1
    return float(f"{math.ceil(value / step) * step:.0e}")


def describe_mismatches(found: Array, expected: Array, wrong: Array, tile: tuple[int, int]) -> str:
    """List the first wrong elements and tiles. All axes but the last count as rows."""
    wrong = wrong.reshape(-1, found.shape[-1])
    rows = np.flatnonzero(wrong.any(axis=1))[:_SHOWN_ELEMENTS]
    flat = [
        r * wrong.shape[1] + c for r in rows for c in np.flatnonzero(wrong[r])[:_SHOWN_ELEMENTS]
    ]
    firsts = (tuple(map(int, np.unravel_index(i, found.shape))) for i in flat[:_SHOWN_ELEMENTS])
    shown = "; ".join(f"{at}: {float(found[at]):g}, not {float(expected[at]):g}" for at in firsts)
    if len(wrong) == 1:
        return f"the first is at {shown}. The last is element {np.flatnonzero(wrong)[-1]}"
    for axis, side in enumerate(tile):
        wrong = np.logical_or.reduceat(wrong, range(0, wrong.shape[axis], side), axis=axis)
    tiles = np.argwhere(wrong)
    listed = " ".join(f"({row}, {column})" for row, column in tiles[:_SHOWN_TILES])
    return (
        f"the first is at {shown}. {len(tiles)} of {wrong.size} tiles of {tile[0]}x{tile[1]} are "
        f"affected: {listed}{' ...' * (len(tiles) > _SHOWN_TILES)}"
    )
