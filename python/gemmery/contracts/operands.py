"""The tensors of one problem."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.contracts.cases import Shape
from gemmery.runtime.abi import View
from gemmery.runtime.dtypes import DTYPES, bytes_of

Array = NDArray[Any]
# A fill returns an input's values for a shape. Its flag asks for values that compute exactly.
Fill = Callable[[np.random.Generator, Shape, bool], Array]
ROLES = ("in", "out", "inout")
EXTREMES = ("large", "small", "inf", "nan")
# "tiny" is a milder "small": results must stay precise only where they scale with the input.
KNOWN_EXTREMES = (*EXTREMES, "tiny")


@dataclass(frozen=True)
class Operand:
    name: str
    dtype: str
    shape: Shape
    row_major: bool = True  # if not, the last two axes lie in the other order
    role: str = "in"
    fill: Fill | None = field(default=None, compare=False)  # by default, any values of its type
    extremes: tuple[str, ...] = EXTREMES  # the extreme values to try, unless it has a fill
    may_repeat: bool = False  # whether one value repeated throughout is valid input
    dense: bool = False  # whether it must have no padding between its rows
    alignment: int = 1  # its padding and its offset are multiples of this many elements
    twin: int | None = None  # the input whose random numbers its fill draws, if not its own

    @property
    def is_read(self) -> bool:
        return self.role != "out"

    @property
    def is_written(self) -> bool:
        return self.role != "in"

    @property
    def spans_integers(self) -> bool:
        return self.is_read and self.fill is None and not DTYPES[self.dtype].is_float

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return bytes_of(self.dtype, self.elements)

    @property
    def reference(self) -> "Operand":
        """The operand that holds this output's expected values."""
        return Operand(self.name, reference_dtype(self.dtype), self.shape, self.row_major)

    def in_memory_order(self, per_axis: Shape) -> Shape:
        """Reorders values so that the contiguous axis's is last. It is its own inverse."""
        return per_axis if self.row_major else (*per_axis[:-2], per_axis[-1], per_axis[-2])

    def view(self, address: int, gap: int = 0) -> View:
        """A view with `gap` elements of padding added to every stride but the innermost."""
        inner_first = self.in_memory_order(self.shape)[:0:-1]
        strides = itertools.accumulate(inner_first, lambda s, n: s * n + gap, initial=1)
        return View(address, self.dtype, self.shape, self.in_memory_order(tuple(strides)[::-1]))


def reference_dtype(dtype: str) -> str:
    """A narrow float's expected values are kept as fp32, so that they are not rounded first."""
    return "fp32" if DTYPES[dtype].is_float and DTYPES[dtype].bits < 32 else dtype


def span_of(view: View) -> int:
    """The number of elements from a view's first to its last, with any padding between."""
    steps = zip(view.shape, view.strides, strict=True)
    return 1 + sum((extent - 1) * stride for extent, stride in steps) if all(view.shape) else 0
