"""An elementwise op, which an operation's variant can fuse."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from gemmery.contracts.operands import Array

_SAMPLES = 4096
_LARGEST_NORMAL = 6  # no input of a sweep is larger


@dataclass(frozen=True)
class Op:
    """An elementwise op, with a NumPy reference and a C++ functor.

    `reference` takes fp64 arrays: the product or the first input, and then the other inputs.
    The functor is `gemmery::ops::<name>`. In a sweep, the Ds in `row_ds` are one row, as a bias is.
    A reference that ends in `*, scale=1` is verified with other values of `op_scale`.
    """

    name: str
    reference: Callable[..., Array] = field(compare=False)
    row_ds: tuple[int, ...] = ()
    header: str = ""  # Loading sets this and the digest.
    source_digest: str = ""

    @property
    def has_scale(self) -> bool:
        return "scale" in (getattr(self.reference, "__kwdefaults__", None) or ())

    def apply(self, inputs: Sequence[Array], scale: float) -> Array:
        return self.reference(*inputs, **({"scale": scale} if self.has_scale else {}))

    def takes(self, inputs: int) -> bool:
        try:
            inspect.signature(self.reference).bind(*range(inputs))
        except TypeError:
            return False
        return True

    def keeps_integers(self, inputs: int) -> bool:
        """Whether the op maps small integers to integers, so that it can be checked exactly."""
        result = self.reference(
            *np.random.default_rng(0).integers(-9, 10, (inputs, _SAMPLES)) * 1.0
        )
        return bool((result == np.round(result)).all())

    def typical_size(self, inputs: int) -> float:
        """The root mean square of the op's results on standard normal inputs."""
        result = self.reference(*np.random.default_rng(0).standard_normal((inputs, _SAMPLES)))
        return float(np.sqrt(np.mean(result**2)))

    def gain(self, inputs: int, largest: float) -> float:
        """How much the op can magnify an error in a first input no larger than `largest`."""
        random = np.random.default_rng(0)
        x = np.geomspace(0.01, largest, _SAMPLES) * random.choice((-1, 1), _SAMPLES)
        others = random.choice((-_LARGEST_NORMAL, 0.0, _LARGEST_NORMAL), (inputs - 1, _SAMPLES))
        step = 1e-3
        slopes = (self.reference(x + step, *others) - self.reference(x, *others)) / step
        return max(float(np.abs(slopes).max()), 1)
