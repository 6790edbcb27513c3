"""Elementwise ops: a NumPy reference in `ops/NAME.py`, and a C++ functor in `ops/NAME.hpp`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.errors import InputError
from gemmery.plugins import load_module

Array = NDArray[Any]
_SAMPLES = 4096
_LARGEST_NORMAL = 6  # no input of a sweep is larger


@dataclass(frozen=True)
class Op:
    """`reference` takes and gives fp64 arrays: the product or the first input, then the others.

    The functor is `gemmery::ops::<name>`. In a sweep, the Ds in `row_ds` are one row, as a bias is.
    """

    name: str
    reference: Callable[..., Array] = field(compare=False)
    row_ds: tuple[int, ...] = ()
    header: str = ""  # both set on loading
    source_digest: str = ""

    def takes(self, inputs: int) -> bool:
        try:
            inspect.signature(self.reference).bind(*range(inputs))
        except TypeError:
            return False
        return True

    def keeps_integers(self, inputs: int) -> bool:
        """Whether its results on small integers are known to the bit."""
        result = self.reference(
            *np.random.default_rng(0).integers(-9, 10, (inputs, _SAMPLES)) * 1.0
        )
        return bool((result == np.round(result)).all())

    def typical_size(self, inputs: int) -> float:
        """Of its results, on standard normal inputs."""
        result = self.reference(*np.random.default_rng(0).standard_normal((inputs, _SAMPLES)))
        return float(np.sqrt(np.mean(result**2)))

    def gain(self, inputs: int, largest: float) -> float:
        """How much it can magnify an error in a first input of up to that size."""
        random = np.random.default_rng(0)
        x = np.geomspace(0.01, largest, _SAMPLES) * random.choice((-1, 1), _SAMPLES)
        others = random.choice((-_LARGEST_NORMAL, 0.0, _LARGEST_NORMAL), (inputs - 1, _SAMPLES))
        step = 1e-3
        slopes = (self.reference(x + step, *others) - self.reference(x, *others)) / step
        return max(float(np.abs(slopes).max()), 1)


@functools.cache
def ops_in(roots: Sequence[Path]) -> dict[str, Op]:
    """By their names in lower case. An earlier root's op takes the place of a later one's."""
    found = {}
    for file in (file for root in reversed(roots) for file in sorted(root.glob("ops/*.py"))):
        module, source_digest = load_module(file)
        ops = getattr(module, "OPS", None)
        if not isinstance(ops, tuple | list) or not all(isinstance(op, Op) for op in ops):
            raise InputError(f"{file} must define OPS = [Op(...), ...]")
        if not file.with_suffix(".hpp").is_file():
            raise InputError(f"{file} needs its functors beside it, in {file.stem}.hpp")
        for op in ops:
            if not (op.name.isascii() and op.name.isalnum() and op.name.isidentifier()):
                raise InputError(f"{file}: the op name {op.name!r} is not letters and digits")
            header = f"ops/{file.stem}.hpp"
            found[op.name.lower()] = replace(op, header=header, source_digest=source_digest)
    return found
