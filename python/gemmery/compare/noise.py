"""The statistics of a comparison: how far a time moved, and how far chance could move it.

Every figure here is the logarithm of a ratio of times, so 0.01 is about 1%.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

# This is the chance of any false alarm in a comparison. Its verdicts share it equally (Bonferroni).
FALSE_ALARMS = 0.01
# A whole run can be this much slower than the next, which no variation within the files reveals.
DRIFT = 0.015
_LEAST_DEVIATION = 0.005  # Two or three replays can agree by luck.
_FEWEST_FOR_DEVIATION = 3
_MOST_PAIRED = 200  # More values than this are thinned out before they are paired.
_DEVIATIONS_PER_GAP = 2.219  # This is the Qn estimator's constant for normal noise.
_TRIMMED = 0.1  # A trimmed mean drops this share at each end.


class Sample(NamedTuple):
    """The change in a time on one problem, and how much that time's replays disagree."""

    change: float
    spread: float


class Estimate(NamedTuple):
    """A mean change, and the largest change that chance could explain."""

    change: float
    noise: float


def robust_deviation(changes: Sequence[float]) -> float:
    """Estimate a standard deviation from the lower quartile of all pairwise gaps, as Qn does.

    Outliers do not move the estimate. Unlike the median absolute deviation, it also stays small
    when half of the problems really moved, so such a regression does not pass for noise.
    """
    if len(changes) < _FEWEST_FOR_DEVIATION:
        return 0
    values = sorted(changes)[:: math.ceil(len(changes) / _MOST_PAIRED)]
    gaps = sorted(high - low for low, high in itertools.combinations(values, 2))
    return _DEVIATIONS_PER_GAP * gaps[len(gaps) // 4]


def typical_deviation(kernels: Sequence[Sequence[Sample]]) -> float:
    """Return the median kernel's deviation. If each has too few problems, pool them all."""
    changes = [[sample.change for sample in samples] for samples in kernels]
    within = [robust_deviation(own) for own in changes if len(own) >= _FEWEST_FOR_DEVIATION]
    return (
        statistics.median(within)
        if within
        else robust_deviation([c for own in changes for c in own])
    )


def trimmed_mean(changes: Sequence[float]) -> float:
    cut = min(math.ceil(len(changes) * _TRIMMED), (len(changes) - 1) // 2)
    return statistics.fmean(sorted(changes)[cut : len(changes) - cut])


def student_quantile(tail: float, freedom: int) -> float:
    """Return the value that Student's t exceeds with the probability `tail`."""
    from scipy.special import stdtrit  # Every build imports this module, and few need SciPy.

    return -float(stdtrit(freedom, tail))


def estimate(samples: Sequence[Sample], typical: float, verdicts: int, support: int) -> Estimate:
    """Estimate the mean change and its noise, as one of that many verdicts.

    `support` is the number of problems behind the deviation. Fewer make the noise wider.
    """
    changes = [sample.change for sample in samples]
    spread = statistics.median_high(sample.spread for sample in samples)
    error = max(robust_deviation(changes), typical, spread, _LEAST_DEVIATION) / math.sqrt(
        len(changes)
    )
    margin = student_quantile(FALSE_ALARMS / verdicts, support + 2) * error
    return Estimate(trimmed_mean(changes), DRIFT + margin)
