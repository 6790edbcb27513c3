"""Reviews the elements that missed their tolerance, for a user's operation.

Only the reference of such an operation is known. The review runs it again on nearby inputs, to
learn which mismatches no correct kernel could have avoided. Kernels that pass are never reviewed.
These misses are excused:

- The result does not fit its type, or the reference itself overflows.
- One rounding of an input explains the miss, as with a near-tie in a quantiser.
- A long sum drifts by up to 2^-25 for each term and 2^-6 in all, and no tolerance is stated.
- Tiny inputs give a result within the ordinary absolute tolerance, where results do not scale with
  the inputs.
- NumPy wraps a narrow integer, and the kernel matches the 64-bit result.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from gemmery.bench.verification.inputs import Recipe
from gemmery.bench.verification.mismatches import root_mean_square, within_tolerance
from gemmery.contracts.cases import Case
from gemmery.contracts.checker import Checker
from gemmery.contracts.device import Device
from gemmery.contracts.distributions import ORDINARY
from gemmery.contracts.operands import Array, Operand
from gemmery.contracts.tolerance import Tolerance
from gemmery.runtime.dtypes import DTYPES, integer_range, limits_of, numpy_type

_PERTURBATION = 2.0**-20  # the relative change of an input: a few fp32 roundings
_PERTURBATIONS = 3
_JUMP = 2.0**-10  # a larger relative change of a result means a discontinuity
_EXACT_BELOW = 2**22  # integer sums below this are exact in fp32
_MOST_SUM_ERROR, _MOST_SHARE = 2.0**-6, 2.0**-4

Results = Sequence[Array]


class Review:
    def __init__(
        self,
        device: Device,
        checker: Checker,
        case: Case,
        recipe: Recipe,
        operands: Sequence[Operand],
        inputs: Sequence[Array],
    ) -> None:
        self._device, self._checker, self._case, self._recipe = device, checker, case, recipe
        self._read = [each for each in operands if each.is_read]
        self._written = [each for each in operands if each.is_written]
        self._floats = [i for i, each in enumerate(self._read) if DTYPES[each.dtype].is_float]
        self._inputs = [x.astype(float) if i in self._floats else x for i, x in enumerate(inputs)]
        self._float_types = {each.dtype for each in operands if DTYPES[each.dtype].is_float}
        self._is_stressed = bool(recipe.distribution or "large" in (recipe.scaled or ()))
        self._results = self._evaluate(self._inputs)
        self._moves = functools.cache(self._perturb)

    def faults(self, index: int, found: Array, wrong: Array, tolerance: Tolerance | None) -> Array:
        """Mark the `wrong` elements of an output that count against the kernel."""
        with np.errstate(all="ignore"):
            for excused in self._excuses(index, found, tolerance) if self._results else ():
                if not (wrong := wrong & ~np.asarray(excused)).any():
                    break
        return wrong

    def _excuses(
        self, index: int, found: Array, tolerance: Tolerance | None
    ) -> Iterator[Array | bool]:
        """Yield masks of the mismatches that are not the kernel's fault, cheapest first."""
        dtype, exact = self._written[index].dtype, self._results[index].astype(float)
        is_float = DTYPES[dtype].is_float
        yield ~_fits(exact, dtype) & (np.isfinite(exact) | self._is_stressed | (not is_float))
        if self._on_wide_integers:
            wide = self._on_wide_integers[index]
            yield within_tolerance(found, wide, tolerance) | (
                np.isfinite(wide) & ~_fits(wide, dtype)
            )
        if self._is_stressed:
            yield self._is_undefined if not is_float else False
            distribution = self._recipe.distribution or ORDINARY
            yield distribution.only_if_proportional and not self._is_proportional(index)
        if is_float and tolerance is None:
            return
        excess = np.abs(found.astype(float) - exact)
        if tolerance:
            excess -= tolerance.relative * np.abs(exact) + tolerance.absolute
        size = np.abs(exact) + root_mean_square(exact[_fits(exact, dtype)])
        if is_float and self._is_stressed:
            yield excess <= self._slack_under_stress(index)
        elif is_float and not self._checker.states_tolerance and not _are_whole(exact):
            yield excess <= self._sum_error(self._length(index)) * size
        if self._recipe.init == "random" and self._floats:
            moves = self._moves(_PERTURBATION)[index]
            yield (excess <= moves) & (moves > _JUMP * size * is_float)

    def _evaluate(self, inputs: Sequence[Array], case: Case | None = None) -> Results:
        """Run the reference, or return nothing if it rejects these inputs."""
        try:
            copies = [each.copy() for each in inputs]  # A reference may work in place.
            results = self._checker.evaluate(self._device, case or self._case, copies)
        except Exception:
            return ()
        return results if [x.shape for x in results] == [o.shape for o in self._written] else ()

    def _with_floats(self, change: Callable[[Array], Array]) -> list[Array]:
        return [change(x) if i in self._floats else x for i, x in enumerate(self._inputs)]

    @functools.cached_property
    def _on_wide_integers(self) -> Results:
        """The results with 64-bit inputs, since NumPy's narrow integers wrap where C's do not."""
        narrow = ("int8", "uint8", "int16", "uint16", "int32")  # C's uint32 wraps too.
        widened = [x.astype(np.int64) if x.dtype.name in narrow else x for x in self._inputs]
        is_same = all(a.dtype == b.dtype for a, b in zip(widened, self._inputs, strict=True))
        return () if is_same else self._evaluate(widened)

    @functools.cached_property
    def _is_undefined(self) -> bool:
        """Whether the reference meets a NaN, which its cast to an integer would hide."""
        with np.errstate(invalid="raise"):
            return not self._evaluate(self._inputs)

    def _perturb(self, share: float) -> list[Array]:
        """Measure how far each result moves when the inputs are perturbed by this share."""
        moves = [np.zeros(each.shape) for each in self._written]
        for seed, step in itertools.product(range(_PERTURBATIONS), (share, -share)):
            draw = np.random.default_rng(seed).standard_normal
            perturbed = self._with_floats(lambda x: x * (1 + step * draw(x.shape)))  # noqa: B023
            results = self._evaluate(perturbed)
            for move, old, new in zip(moves, self._results, results, strict=False):
                np.fmax(move, np.abs(new.astype(float) - old), out=move)
        return moves

    @functools.cached_property
    def _ordinary(self) -> tuple[list[Array], Results, list[Tolerance | None]]:
        """Similar inputs of ordinary size, with their results and tolerances."""
        recipe, inputs, random = self._recipe, list(self._inputs), np.random.default_rng(0)
        distribution = recipe.distribution or ORDINARY
        for i in set(self._floats) & {*recipe.distributed, *(recipe.scaled or ())[:1]}:
            is_scaled = distribution.scale not in (0, 1)
            scale = distribution.scale_for(self._read[i].dtype)
            inputs[i] = inputs[i] / scale if is_scaled else random.standard_normal(inputs[i].shape)
        case = replace(self._case, scalars=())
        if not (results := self._evaluate(inputs, case)):
            inputs, case, results = self._inputs, self._case, self._evaluate(self._inputs)
        return inputs, results, [self._checker.tolerance(case, each) for each in self._written]

    def _factor(self, index: int) -> float | None:
        """Return the common ratio of the results to the ordinary ones, if there is one."""
        exact, ordinary = self._results[index].astype(float), self._ordinary[1][index].astype(float)
        factor = _largest(exact) / (_largest(ordinary) or 1)
        return factor if _largest(exact - factor * ordinary) <= 1e-9 * _largest(exact) else None

    def _is_proportional(self, index: int) -> bool:
        """Whether the results scale with the inputs, and the reference gives them in fp32 too."""
        scale = (self._recipe.distribution or ORDINARY).scale
        if not math.isclose(self._factor(index) or 0, scale, rel_tol=1e-6):
            return False
        narrow = self._evaluate(self._with_floats(lambda x: x.astype(np.float32)))
        if not narrow or narrow[index].dtype != np.float32:
            return False
        exact = self._results[index]
        return bool((np.abs(narrow[index] - exact) <= _JUMP * _largest(exact)).all())

    @functools.cached_property
    def _dependents(self) -> list[int]:
        """Count each output's elements that depend on one element of the largest input."""
        inputs, before = self._ordinary[:2] if self._is_stressed else (self._inputs, self._results)
        inputs, after = list(inputs), before
        if self._floats and inputs[i := max(self._floats, key=lambda i: inputs[i].size)].size:
            inputs[i] = inputs[i].copy()
            inputs[i][(0,) * inputs[i].ndim] += 0.5
            after = self._evaluate(inputs) or before
        pairs = zip(before, after, strict=True)
        return [int(np.sum((old != new) & (old == old))) for old, new in pairs]

    def _length(self, index: int) -> float:
        """Estimate an output's longest sum. A normalising sum has a term per dependent result."""
        most = max((each.elements for each in self._read), default=1)
        return max(most / self._written[index].elements, self._dependents[index])

    def _sum_error(self, length: float) -> float:
        """Bound the relative error of a sequential sum.

        Its rounding errors cancel only if the terms are random and far above the sum's last place.
        """
        unit = 2.0**-53 if self._float_types == {"fp64"} else 2.0**-24
        error = length * unit / 2
        if self._recipe.init == "random" and not (self._is_stressed or self._recipe.hardened):
            error = min(error, 4 * unit * math.sqrt(length) + (4 * unit * length) ** 2)
        return min(error, _MOST_SUM_ERROR)

    def _slack_under_stress(self, index: int) -> float:
        """Bound the error on extreme inputs, as if each input were off by the tolerance."""
        _, ordinary, tolerances = self._ordinary
        own, exact = tolerances[index] or Tolerance(0, 0), self._results[index].astype(float)
        held = _fits(exact, self._written[index].dtype)
        lines = [max(each.shape) for each in self._read if len(each.shape) > 1]
        length = max([self._length(index), *lines])
        share = own.relative + own.absolute / (root_mean_square(ordinary[index]) or math.inf)
        share = min(share, _MOST_SHARE) + self._sum_error(length)
        largest = _largest(exact[held])
        slack = max(share * largest, _largest(self._moves(share)[index][held]))
        underflow = 2.0**-24 if "fp16" in self._float_types else 2.0**-126
        # Tiny results get a proportionally tiny bound only if they are scaled ordinary ones. An
        # operation such as exp(x) - 1 may lose them to cancellation.
        is_shrunk = 0 < (self._factor(index) or 1) < 1
        slack += underflow * (4 + math.sqrt(length)) + own.absolute * (not is_shrunk)
        return slack + 8 * min(self._move_with_scalars(index), largest * 2.0**-8)

    def _move_with_scalars(self, index: int) -> float:
        """Measure the effect of rounding the large scalars. Small ones may be flags."""
        perturbed = tuple(
            (name, x * (1 + 2.0**-24)) for name, x in self._case.scalars if abs(x) >= 64
        )
        moved = perturbed and self._evaluate(self._inputs, replace(self._case, scalars=perturbed))
        return _largest(moved[index] - self._results[index]) if moved else 0


def _fits(values: Array, dtype: str) -> Array:
    limits = limits_of(numpy_type(dtype)) if DTYPES[dtype].is_float else None
    least, most = (limits.min, limits.max) if limits else integer_range(dtype)
    return np.asarray((values >= float(least)) & (values <= float(most)))


def _largest(values: Array) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def _are_whole(values: Array) -> bool:
    finite = values[np.isfinite(values)]
    return bool(((finite.round() == finite) & (np.abs(finite) < _EXACT_BELOW)).all())
