"""A declared tensor, and the ways to fill one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gemmery.calls.expressions import evaluate
from gemmery.contracts.cases import Shape
from gemmery.contracts.operands import Array


@dataclass(frozen=True)
class Tensor:
    """One operand of a declared operation.

    Each extent is a size's name, a number, or an expression such as `ceil_div(width, 8)`.

    A fill is a function whose arguments name what it needs: `random`, `shape`, `dtype` or sizes.
    """

    name: str
    shape: tuple[str | int, ...]
    role: str = "in"
    dtype: str | None = None  # by default, the sweep's
    fill: Callable[..., Array] | None = None  # by default, any values of its type
    extremes: tuple[str, ...] | None = None  # by default, the operation's
    optional: bool = False  # a call may leave it out; the reference then gets None for an input
    other_dtype: str | None = None  # that a call may give an input instead; "same" is the sweep's

    def dtypes(self, of_the_sweep: str) -> tuple[str, ...]:
        other = of_the_sweep if self.other_dtype == "same" else self.other_dtype
        return tuple(dict.fromkeys(filter(None, (self.dtype or of_the_sweep, other))))


class Free(str):
    """An extent that a call chooses, such as a pool's. The expression gives it for a problem."""


@dataclass(frozen=True)
class Uniform:
    """Values from `low` up to, but not including, `high`. An integer tensor's are rounded down."""

    low: float
    high: float

    def __call__(self, random: np.random.Generator, shape: Shape) -> Array:
        return random.uniform(self.low, self.high, shape)


@dataclass(frozen=True)
class Indices:
    """Whole numbers from 0 up to, but not including, a size or an expression of the sizes."""

    below: str | int
    distinct: bool = False

    def __call__(self, random: np.random.Generator, shape: Shape, **sizes: int) -> Array:
        return random.choice(evaluate(self.below, sizes), shape, replace=not self.distinct)
