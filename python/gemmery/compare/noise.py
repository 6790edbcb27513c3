"""How far a time has moved, and how far it could have moved by chance.

Every figure here is the logarithm of a ratio of times, so 0.01 is about 1%.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

FALSE_ALARMS = 0.01  # the chance allowed for one, among all the verdicts of a comparison
# A whole run can sit this far from the next. No scatter between the two files reveals that.
DRIFT = 0.015
_LEAST_SCATTER = 0.005  # two or three replays can agree by luck
_ENOUGH_FOR_SCATTER = 3
_MOST_PAIRED = 200
_DEVIATIONS_PER_GAP = 2.219  # for normal noise
_TRIMMED = 0.1  # at each end


class Shift(NamedTuple):
    """What happened on one problem."""

    change: float
    spread: float  # how far its own replays disagree


class Estimate(NamedTuple):
    change: float
    noise: float


def scatter(changes: Sequence[float]) -> float:
    """A standard deviation, from the lower quartile of the gaps between all pairs (as in Qn).

    Wild values do not move it. Unlike the median deviation, it also stays small when half of the
    problems really moved and half did not, so such a regression does not pass for noise.
    """
    if len(changes) < _ENOUGH_FOR_SCATTER:
        return 0
    values = sorted(changes)[:: math.ceil(len(changes) / _MOST_PAIRED)]
    gaps = sorted(high - low for low, high in itertools.combinations(values, 2))
    return _DEVIATIONS_PER_GAP * gaps[len(gaps) // 4]


def usual_scatter(kernels: Sequence[Sequence[Shift]]) -> float:
    """Within the typical kernel; or between the kernels, if each has too few problems."""
    changes = [[shift.change for shift in shifts] for shifts in kernels]
    within = [scatter(own) for own in changes if len(own) >= _ENOUGH_FOR_SCATTER]
    return statistics.median(within) if within else scatter([c for own in changes for c in own])


def trimmed_mean(changes: Sequence[float]) -> float:
    cut = min(math.ceil(len(changes) * _TRIMMED), (len(changes) - 1) // 2)
    return statistics.fmean(sorted(changes)[cut : len(changes) - cut])


def student_quantile(tail: float, freedom: int) -> float:
    """Student's t, by a closed form that is close from 3 degrees of freedom up."""
    normal = statistics.NormalDist().inv_cdf(tail)
    return math.sqrt(freedom * math.expm1(normal**2 * (freedom - 1.5) / (freedom - 1) ** 2))


def estimate(shifts: Sequence[Shift], usual: float, verdicts: int, support: int) -> Estimate:
    """`support` counts the problems that vouch for the scatter. With few, the tails are heavy."""
    changes = [shift.change for shift in shifts]
    spread = statistics.median_high(shift.spread for shift in shifts)
    error = max(scatter(changes), usual, spread, _LEAST_SCATTER) / math.sqrt(len(changes))
    margin = student_quantile(FALSE_ALARMS / verdicts, support + 2) * error
    return Estimate(trimmed_mean(changes), DRIFT + margin)
