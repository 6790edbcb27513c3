"""Chooses, by the families' estimates, which candidates of a large space each problem is given.

A problem's shortlist does not depend on the other problems, so adding one leaves theirs alone.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.contracts.cases import Case
from gemmery.errors import InputError
from gemmery.families import Options, Point
from gemmery.sweep.spaces import Space

Call = tuple[Case, tuple[tuple[str, int], ...]]  # a problem, and the options that it pins
# A candidate is worth timing if its estimate is within this factor of the problem's best.
MARGIN = 1.06
# A kernel is timed with its best setting, with all that tie with it, and with the next that differs
# by a factor in this range.
_NEXT_SETTING = (1.002, 1.04)


@dataclass(frozen=True)
class Choice:
    contest: "Contest"
    kernel: str
    options: Options
    call: Call


class Contest:
    """Some kernels of one space and one kind, by name, with every setting of their options."""

    def __init__(self, space: Space, points: Mapping[str, Point]) -> None:
        self.space, self.points, self._names = space, points, list(points)
        self._axes = {option.name: space.values[option.name] for option in space.family.options}
        self._shape = (len(points), *map(len, self._axes.values()))
        # The kernels lie along the first axis, and each option has an axis of its own.
        self._columns = dict(points[self._names[0]]) | {
            each.name: self._along(0, [point[each.name] for point in points.values()])
            for each in space.family.parameters
        }
        self._options = {
            name: self._along(axis, values)
            for axis, (name, values) in enumerate(self._axes.items(), start=1)
        }

    def _along(self, axis: int, values: Sequence[Any]) -> NDArray[Any]:
        return np.reshape(values, [-1 if each == axis else 1 for each in range(len(self._shape))])

    def estimates(self, call: Call) -> NDArray[np.float64]:
        """Estimate every candidate. An axis that makes no difference may have a length of 1."""
        (case, pinned), family = call, self.space.family
        assert family.estimate is not None
        sizes, pins = case.for_estimates, dict(pinned)
        times: Any
        if family.estimates_arrays:
            times = family.estimate(self._columns, self._options | pins, sizes)  # type: ignore[arg-type]
            times = times + np.zeros((len(self._names), *[1] * len(self._axes)))
        else:
            settings = [self._setting(at) | pins for at in np.ndindex(self._shape[1:])]
            times = [family.estimate(p, o, sizes) for p in self.points.values() for o in settings]
            times = np.reshape(times, self._shape)
        if times.dtype.kind not in "fiu" or not (times > 0).all():
            raise InputError(
                f"{family.folder}: `estimate` must return a time above 0, or math.inf, and does "
                f"not for {case}"
            )
        return np.asarray(times, np.float64)

    def _setting(self, indices: Sequence[int]) -> dict[str, Any]:
        return {name: self._axes[name][i] for name, i in zip(self._axes, indices, strict=True)}

    def choices(self, kernel: int, wanted: NDArray[np.bool_], call: Call) -> Iterator[Choice]:
        for indices in np.argwhere(np.broadcast_to(wanted, self._shape[1:])).tolist():
            yield Choice(self, self._names[kernel], self._setting(indices), call)


def choose(contests: Sequence[Contest], calls: Sequence[Call]) -> Iterator[Choice]:
    """Yield the candidates to time on each call. The contests are all of the calls' kind."""
    nearest: dict[tuple[Contest, tuple[int, ...]], tuple[float, Call]] = {}
    for call in calls:
        estimates = {contest: contest.estimates(call) for contest in contests}
        best = min(times.min() for times in estimates.values())
        if best == math.inf:  # All decline, and one of them shall say why in the results.
            yield next(contests[0].choices(0, np.array(True), call))
            continue
        for contest, times in estimates.items():
            yield from _shortlist(contest, times, MARGIN * best, call)
            for at in np.ndindex(times.shape) if contest.space.fallback else ():
                if times[at] / best < nearest.get((contest, at), (math.inf,))[0]:
                    nearest[contest, at] = times[at] / best, call
    # Only a candidate that has been verified can ship, so each fallback is timed at least once.
    for (contest, at), (_, call) in nearest.items():
        wanted = np.zeros(contest.estimates(call).shape[1:], bool)
        wanted[at[1:]] = True
        yield from contest.choices(at[0], wanted, call)


def _shortlist(
    contest: Contest, times: NDArray[np.float64], limit: float, call: Call
) -> Iterator[Choice]:
    bests = times.reshape(len(times), -1).min(axis=1)
    for kernel in np.argsort(bests, kind="stable")[: contest.space.shortlist]:
        if bests[kernel] > limit:
            return
        own, (least, most) = times[kernel], bests[kernel] * np.array(_NEXT_SETTING)
        following = own[(least < own) & (own <= min(most, limit))].min(initial=math.inf)
        wanted = (own == bests[kernel]) | ((own == following) & np.isfinite(own))
        yield from contest.choices(kernel, wanted, call)
