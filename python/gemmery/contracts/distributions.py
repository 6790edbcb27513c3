"""Inputs that lie far from the standard normal ones on which kernels are timed."""

import math
from dataclasses import dataclass

import numpy as np

from gemmery.contracts.cases import Shape
from gemmery.contracts.operands import Array, Operand
from gemmery.runtime.dtypes import DTYPES, integer_range, limits_of, numpy_type

_PEAK = 12
_SMALL_INTEGERS = 7
_SHARE_AT_THE_ENDS = 1 / 16


@dataclass(frozen=True)
class Distribution:
    """Ordinary values, given one sign, then scaled, and then shifted."""

    description: str
    scale: float = 1
    offset: float = 0
    sign: int = 0
    has_peak: bool = False  # at the end of each line
    needs: tuple[str, ...] = ()  # An input gets it only if it has one of these extremes.
    alone: bool = True  # whether each input gets it in a trial of its own
    together: bool = True  # whether all get it in one trial
    # Squares of such values overflow or underflow, so only a linear operation must pass.
    only_if_proportional: bool = False

    def suits(self, operand: Operand) -> bool:
        if self.needs and set(self.needs).isdisjoint(operand.extremes):
            return False
        if not DTYPES[operand.dtype].is_float:
            is_negative = self.sign < 0 and integer_range(operand.dtype)[0] == 0
            return self.scale in (0, 1, LARGE.scale) and not (self.has_peak or is_negative)
        if abs(self.offset) > 256:
            return DTYPES[operand.dtype].bits >= 32
        is_far = self.scale and abs(math.log2(self.scale)) > 32
        return not is_far or self.scale_for(operand.dtype) == self.scale

    def scale_for(self, dtype: str) -> float:
        """The nearest scale that keeps ordinary values normal numbers of a floating-point type."""
        limits = limits_of(numpy_type(dtype))
        most = 2.0 ** (math.floor(math.log2(float(limits.max))) - 3)
        return self.scale and min(max(self.scale, 4 * float(limits.smallest_normal)), most)

    def draw(self, random: np.random.Generator, shape: Shape, dtype: str, whole: bool) -> Array:
        if not DTYPES[dtype].is_float:
            return self._integers(random, shape, dtype, whole)
        values = random.integers(-2, 3, shape) * 1.0 if whole else random.standard_normal(shape)
        if self.sign:
            values = self.sign * (np.abs(values) + (1 if whole else 1 / 16))
        if self.has_peak:
            values[..., -1] += _PEAK
        values = values * self.scale_for(dtype) + self.offset
        # Hardware may take a subnormal number for zero.
        return np.where(np.abs(values) < limits_of(numpy_type(dtype)).smallest_normal, 0, values)

    def _integers(self, random: np.random.Generator, shape: Shape, dtype: str, few: bool) -> Array:
        """Integers from the type's whole range, or with `few`, small ones that cannot overflow."""
        kind, (low, high) = numpy_type(dtype), integer_range(dtype)
        if few or self.offset:  # Sums of these fit the type, but not a float of its width.
            most = _SMALL_INTEGERS if few else 2 ** (kind.itemsize * 5)
            low, high = max(low, -most) * (self.offset <= 0), min(high, most)
        low, high = (1, high) if self.sign > 0 else (low, -1) if self.sign < 0 else (low, high)
        values = random.integers(low, high, shape, kind, endpoint=True)
        if not few:
            at_an_end = random.random(shape) < (1 if self.scale > 1 else _SHARE_AT_THE_ENDS)
            values[at_an_end] = random.choice(np.array([low, high], kind), at_an_end.sum())
        return np.asarray(values * bool(self.scale))


ORDINARY = Distribution("ordinary values")
POSITIVE = Distribution("only positive values", sign=1, alone=False)
NEGATIVE = Distribution("only negative values", sign=-1, alone=False)
LARGE = Distribution("very large values", 2.0**20, needs=("large",), together=False)
SMALLEST = Distribution(
    "values near the least that the type holds",
    2.0**-110,
    needs=("small", "tiny"),
    only_if_proportional=True,
)
# Most faults on these are gross, so a large tuned problem gets no others.
FAR_FROM_ZERO = (
    Distribution("values near 128", offset=128, needs=("large",)),
    Distribution("values near -128", offset=-128, needs=("large",)),
    LARGE,
)
FOR_ANY_OPERATION = (
    POSITIVE,
    NEGATIVE,
    *FAR_FROM_ZERO,
    Distribution("values near 4096", offset=4096, needs=("large",), together=False),
    Distribution("very large negative values", 2.0**20, sign=-1, needs=("large",), together=False),
    *(
        Distribution(
            f"huge {word} values",
            2.0**40,
            sign=sign,
            needs=("large",),
            only_if_proportional=True,
        )
        for word, sign in (("positive", 1), ("negative", -1))
    ),
    Distribution("a peak at the end of each line", has_peak=True, together=False),
    Distribution("small values", 2.0**-10, needs=("small", "tiny")),
    Distribution("tiny values", 2.0**-56, needs=("small", "tiny"), together=False),
    SMALLEST,
    Distribution("only zeros", 0, needs=("small", "tiny")),
)
