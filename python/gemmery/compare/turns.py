"""Verdicts on two builds' winners that were timed by turns, so that noise affects both alike."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gemmery.compare.noise import DRIFT, FALSE_ALARMS, Estimate, student_quantile
from gemmery.compare.timings import Timing
from gemmery.compare.verdicts import Comparison, Verdict, WinnerChange, verdict_for

STOPPING_ROUNDS = (5, 10, 20)  # After this many rounds, the timing stops if the verdict is clear.


@dataclass(frozen=True)
class Series:
    """A candidate of one build, and its time in each round."""

    kernel: str
    options: str
    times_ms: Sequence[float]

    @property
    def mean_ms(self) -> float:
        return statistics.geometric_mean(self.times_ms)


@dataclass(frozen=True)
class PairedSeries:
    """Each build's fastest candidate on one problem, or None where its candidates failed."""

    before: Series | None
    after: Series | None

    def estimate(self, problems: int) -> Estimate | None:
        if self.before is None or self.after is None:
            return None
        pairs = zip(self.before.times_ms, self.after.times_ms, strict=True)
        changes = [math.log(new / old) for old, new in pairs]
        error = statistics.stdev(changes) / math.sqrt(len(changes))
        chance = FALSE_ALARMS / (problems + 1) / len(STOPPING_ROUNDS)
        margin = student_quantile(chance, len(changes) - 1) * error
        # Two copies of the same code can differ a little in every round, by their place in memory.
        return Estimate(statistics.fmean(changes), DRIFT + margin)

    def is_decided(self, problems: int, threshold: float) -> bool:
        """Whether more rounds would be unlikely to change the verdict."""
        moved = self.estimate(problems)
        if moved is None or verdict_for(moved, threshold) in (Verdict.SLOWER, Verdict.FASTER):
            return True
        return moved.change + moved.noise - DRIFT <= math.log1p(threshold / 100)


def by_turns(comparison: Comparison, paired: Mapping[str, PairedSeries]) -> Comparison:
    """Add verdicts on the winners' times to a comparison that has none. See `key_of` for keys."""
    winners = [
        _with_times(winner, paired[key_of(winner)], len(paired), comparison.threshold)
        if key_of(winner) in paired
        else winner
        for winner in comparison.winners
    ]
    moves = [winner.estimate for winner in winners if winner.estimate]
    together = None
    if moves:
        margin = math.hypot(*(moved.noise - DRIFT for moved in moves)) / len(moves)
        together = Estimate(statistics.fmean(moved.change for moved in moves), DRIFT + margin)
    return replace(comparison, winners=winners, all_winners=together)


def key_of(winner: WinnerChange) -> str:
    """Return the key under which a problem's paired times are stored."""
    return " ".join(winner.problem)


def _with_times(
    winner: WinnerChange, pair: PairedSeries, problems: int, threshold: float
) -> WinnerChange:
    def timed(row: Timing | None, series: Series | None) -> Timing | None:
        if row is None or series is None:
            return None
        return row._replace(kernel=series.kernel, options=series.options, final_ms=series.mean_ms)

    moved = pair.estimate(problems)
    verdict = (
        verdict_for(moved, threshold) if moved else Verdict.FIXED if pair.after else Verdict.BROKEN
    )
    before, after = timed(winner.before, pair.before), timed(winner.after, pair.after)
    return WinnerChange(winner.problem, verdict, moved, before, after)
