"""The verdicts of a comparison, on each kernel and on each problem's winner."""

import math
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from gemmery.compare.matches import Match, ProblemRows, match_problems
from gemmery.compare.noise import Estimate, Sample, estimate, robust_deviation, typical_deviation
from gemmery.compare.timings import Problem, Timing
from gemmery.results.measurement import FAILURES


class Verdict(StrEnum):
    """What happened to a kernel or a winner. Reports list verdicts in this order."""

    BROKEN = "newly broken"
    SLOWER = "slower"
    STILL_BROKEN = "still broken"
    MISSING = "missing"
    FASTER = "faster"
    FIXED = "fixed"
    NEW = "new"
    UNCERTAIN = "within noise"  # The change passes the threshold, but not the noise.
    SAME = "unchanged"


REGRESSIONS = (Verdict.BROKEN, Verdict.SLOWER)
BROKEN = (Verdict.BROKEN, Verdict.STILL_BROKEN)
_LONGEST_DETAIL = 120


@dataclass(frozen=True)
class KernelChange:
    kernel: str
    verdict: Verdict
    estimate: Estimate | None
    problems: int  # This counts the problems on which both files timed the kernel.
    note: str


@dataclass(frozen=True)
class WinnerChange:
    problem: Problem
    verdict: Verdict
    estimate: Estimate | None
    before: Timing | None
    after: Timing | None


@dataclass(frozen=True)
class Comparison:
    against: str
    threshold: float  # in percent
    kernels: list[KernelChange]
    winners: list[WinnerChange]
    all_winners: Estimate | None  # This is None if no problem has a winner in both files.
    matches: list[Match]
    differences: list[tuple[str, str, str]]  # Each is a column, its old and its new value.
    identical: bool
    left_out: int  # This counts the earlier kernels outside a narrowed selection.
    by_turns: bool = False  # If so, the stored times were not compared.

    @property
    def overall(self) -> Verdict:
        return verdict_for(self.all_winners, self.threshold)

    @property
    def mean_change(self) -> float | None:
        """The mean over the kernels that work, since a broken one may be fast for that reason."""
        working = (kernel for kernel in self.kernels if kernel.verdict not in BROKEN)
        changes = [kernel.estimate.change for kernel in working if kernel.estimate]
        return statistics.fmean(changes) if changes else None

    @property
    def regressed(self) -> bool:
        verdicts = {self.overall, *(k.verdict for k in self.kernels)}
        return not verdicts.union(w.verdict for w in self.winners).isdisjoint(REGRESSIONS)

    @property
    def passed(self) -> bool:
        """Whether nothing regressed. Files with no timed problem in common do not pass."""
        return self.all_winners is not None and not self.regressed

    @property
    def objection(self) -> str | None:
        """The reason that the comparison fails a build, or None if it passes."""
        if self.passed:
            return None
        cause = "there is a regression" if self.regressed else "nothing could be compared"
        return f"{cause} against {self.against}"


@dataclass
class _History:
    """A tally of what happened to one kernel's rows."""

    samples: list[Sample] = field(default_factory=list)
    broken: list[Timing] = field(default_factory=list)
    lost: int = 0
    fixed: int = 0
    failing: int = 0
    was_there: bool = False
    is_there: bool = False

    def add(self, old: Timing | None, new: Timing | None) -> None:
        self.was_there |= old is not None
        self.is_there |= new is not None
        if new is not None and _is_broken(new):
            self.failing += 1
            self.broken += [new] if is_newly_broken(old, new) else []
        elif new is not None and new.screen_ms:
            self.fixed += old is not None and _is_broken(old)


def _is_broken(row: Timing) -> bool:
    """A row that passed is broken too if its kernel is barred for a wrong result elsewhere."""
    return row.status in FAILURES or (row.barred and bool(row.screen_ms))


def is_newly_broken(old: Timing | None, new: Timing | None) -> bool:
    """Whether a row fails and did not, or whether it could win and is now barred."""
    if new is None:
        return False
    if new.status in FAILURES:
        return old is None or old.status not in FAILURES
    return _is_broken(new) and old is not None and bool(old.screen_ms) and not old.barred


def paired_times(old: Timing, new: Timing) -> tuple[float, float] | None:
    """Return both rows' times in the final round if both reached it, and else in the screen."""
    if old.final_ms and new.final_ms:
        return old.final_ms, new.final_ms
    return (old.screen_ms, new.screen_ms) if old.screen_ms and new.screen_ms else None


def sample_between(old: Timing | None, new: Timing | None) -> Sample | None:
    if old is None or new is None or (times := paired_times(old, new)) is None:
        return None
    assert old.screen_ms is not None
    assert new.screen_ms is not None
    change = math.log(times[1]) - math.log(times[0])
    # If the screen shows another change than the final round, one of them was disturbed.
    disagreement = abs(change - math.log(new.screen_ms) + math.log(old.screen_ms)) / 2
    return Sample(change, max(math.hypot(old.spread, new.spread), disagreement))


def compare(
    before: Sequence[Timing],
    after: Sequence[Timing],
    against: str,
    threshold: float,
    narrowed: bool = False,
    by_turns: bool = False,
) -> Comparison:
    """Compare two files' rows.

    `narrowed` says that `after` holds only selected kernels, so the other kernels are left out.
    With `by_turns`, stored times are ignored, and `compare.turns` adds the winners' verdicts.
    """
    selected, earlier = ({timing.kernel for timing in side} for side in (after, before))
    left_out = earlier - selected if narrowed and earlier & selected else set()
    before = [timing for timing in before if timing.kernel not in left_out]
    matches = match_problems(before, after)
    histories = _histories(matches)
    if by_turns:
        kernels = [_kernel_change(name, h, None, threshold) for name, h in histories.items()]
        winners = [_winners_of(match) for match in matches]
        return Comparison(
            against, threshold, kernels, winners, None, matches, [], False, len(left_out), True
        )
    timed = [history.samples for history in histories.values() if history.samples]
    winners = [_winners_of(match) for match in matches]
    samples = [sample for w in winners if (sample := sample_between(w.before, w.after))]
    verdicts, typical = len(timed) + len(samples) + 1, typical_deviation(timed)

    among_winners = max(robust_deviation([sample.change for sample in samples]), typical)
    for index, winner in enumerate(winners):
        old, new = winner.before, winner.after
        if old and new and (sample := sample_between(old, new)):
            steady = old.final_ms and new.final_ms
            moved = estimate([sample], among_winners, verdicts, len(samples) if steady else 1)
            winners[index] = replace(winner, verdict=verdict_for(moved, threshold), estimate=moved)

    def together(own: Sequence[Sample]) -> Estimate | None:
        return estimate(own, typical, verdicts, len(own)) if own else None

    return Comparison(
        against=against,
        threshold=threshold,
        kernels=[
            _kernel_change(k, h, together(h.samples), threshold) for k, h in histories.items()
        ],
        winners=winners,
        all_winners=together(samples),
        matches=matches,
        differences=_differences(matches),
        identical=list(before) == list(after),
        left_out=len(left_out),
    )


def verdict_for(moved: Estimate | None, threshold: float) -> Verdict:
    if moved is None or abs(moved.change) <= math.log1p(threshold / 100):
        return Verdict.SAME
    if abs(moved.change) <= moved.noise:
        return Verdict.UNCERTAIN
    return Verdict.SLOWER if moved.change > 0 else Verdict.FASTER


def _histories(matches: Iterable[Match]) -> dict[str, _History]:
    histories: dict[str, _History] = defaultdict(_History)
    for match in matches:
        samples = defaultdict(list)
        for key in match.after | match.before:
            old, new, history = match.before.get(key), match.after.get(key), histories[key[0]]
            history.add(old, new)
            if sample := sample_between(old, new):
                samples[key[0]].append(sample)
            elif old and old.screen_ms and match.after and not (new and new.status in FAILURES):
                history.lost += 1
        # A kernel's option sets on one problem are timed together, so they are one sample.
        for kernel, own in samples.items():
            histories[kernel].samples.append(Sample(*map(statistics.fmean, zip(*own, strict=True))))
    return histories


def _kernel_change(
    kernel: str, history: _History, moved: Estimate | None, threshold: float
) -> KernelChange:
    verdict = verdict_for(moved, threshold)
    unmoved = verdict in (Verdict.SAME, Verdict.UNCERTAIN)
    note = f"rows that no longer run: {history.lost}" if history.lost else ""
    if history.broken:
        verdict, note = Verdict.BROKEN, _cause(history.broken)
    elif not history.is_there:
        verdict, note = Verdict.MISSING, ""
    elif not history.was_there:
        verdict = Verdict.NEW
    elif history.failing and verdict != Verdict.SLOWER:  # A broken kernel's speed is no gain.
        verdict = Verdict.STILL_BROKEN
    elif unmoved and history.lost:
        verdict = Verdict.MISSING
    elif unmoved and history.fixed:
        verdict = Verdict.FIXED
    return KernelChange(kernel, verdict, moved, len(history.samples), note)


def _cause(broken: Sequence[Timing]) -> str:
    failed = [row for row in broken if row.status in FAILURES]
    if not failed:
        return "barred for a wrong result on another problem"
    first = failed[0]
    problem = f"{first.problem.name} {first.problem.sizes}".strip()
    detail = textwrap.shorten(first.detail, _LONGEST_DETAIL, placeholder="...")
    return f"{first.status} on {problem} ({len(failed)} in all)" + (detail and f": {detail}")


def _winner(rows: ProblemRows) -> Timing | None:
    eligible = (row for row in rows.values() if row.screen_ms and not row.barred)
    return min(eligible, key=lambda row: (row.final_ms or math.inf, row.screen_ms), default=None)


def _winners_of(match: Match) -> WinnerChange:
    """Find a problem's winner in each file, with a verdict that does not yet consider times."""
    old, new = _winner(match.before), _winner(match.after)
    if not match.after:
        verdict = Verdict.MISSING
    elif not match.before:
        verdict = Verdict.NEW
    elif (old is None) == (new is None):
        verdict = Verdict.SAME
    else:
        verdict = Verdict.BROKEN if old else Verdict.FIXED
    return WinnerChange(match.problem, verdict, None, old, new)


def _differences(matches: Iterable[Match]) -> list[tuple[str, str, str]]:
    """List changes of device, driver or timing. One file's problems may differ in these."""

    def names(rows: ProblemRows, what: str) -> str:
        return ", ".join(sorted({getattr(row, what) or "not recorded" for row in rows.values()}))

    found = (
        (what, names(match.before, what), names(match.after, what))
        for match in matches
        if match.before and match.after
        for what in ("device", "driver", "timing")
    )
    return [(what, old, new) for what, old, new in dict.fromkeys(found) if old != new]
