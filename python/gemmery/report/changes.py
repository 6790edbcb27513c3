"""A comparison in words and tables, for the terminal, the Markdown and the HTML to lay out."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gemmery.bench.method import TIMINGS
from gemmery.compare.noise import Estimate
from gemmery.compare.timings import Problem, Timing
from gemmery.compare.verdicts import Comparison, Verdict, WinnerChange, paired_times
from gemmery.report.cells import problem_labels


@dataclass(frozen=True)
class Column:
    heading: str
    figure: bool = False
    quoted: bool = False  # A quoted column holds users' text, which Markdown must escape.


@dataclass(frozen=True)
class Section:
    """A table of the kernels or the winners that changed, with the worst first.

    Each row starts with its verdict. `subjects` has each row's kernel or problem.
    """

    name: str
    summary: str
    columns: tuple[Column, ...]
    rows: list[tuple[str, ...]]
    subjects: Sequence[str | Problem]


@dataclass(frozen=True)
class Changes:
    """A comparison in words. Only `against`, `differences` and quoted columns hold users' text."""

    against: str
    passed: bool
    conclusion: str
    differences: list[tuple[str, str, str]]
    notes: list[str]
    sections: list[Section]


_VERDICT, _MOVED = Column("Verdict"), (Column("Time", figure=True), Column("Noise", figure=True))


def percent(change: float) -> str:
    return f"{math.expm1(change):+.1%}"


def describe(comparison: Comparison) -> Changes:
    notes = []
    if comparison.identical:
        notes.append(
            "Warning: both files hold the same measurements. "
            "What has not changed is measured again only with remeasure=1."
        )
    notes += [
        f"Those times are not alike. To compare like with like, measure with timing={before}."
        for what, before, _ in comparison.differences
        if what == "timing" and before in TIMINGS
    ]
    if comparison.by_turns:
        notes.append("Both builds' winners were timed by turns, and no other time was judged.")
    if comparison.left_out:
        notes.append(f"Earlier kernels outside this selection, left out: {comparison.left_out}.")
    return Changes(
        comparison.against,
        comparison.passed,
        _conclusion(comparison),
        comparison.differences,
        notes,
        [_kernels(comparison), _winners(comparison)],
    )


def _conclusion(comparison: Comparison) -> str:
    bar = f"both the threshold of {comparison.threshold:g}% and the noise"
    if comparison.regressed:
        return f"Regression: something is newly broken, or slower by more than {bar}."
    if not comparison.passed:
        return "Nothing to compare: no problem has a verified time in both files."
    return f"No regression: nothing is newly broken, or slower by more than {bar}."


def _tally(verdicts: Iterable[Verdict]) -> str:
    counts = Counter(verdicts)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])


def _worst_first(verdict: Verdict, moved: Estimate | None) -> tuple[int, float]:
    return list(Verdict).index(verdict), -abs(moved.change) if moved else 0


def _moved(moved: Estimate | None) -> tuple[str, str]:
    if moved is None:
        return "", ""
    # As a percentage, the noise is larger upwards than downwards, so it follows the change's sign.
    noise = math.expm1(math.copysign(moved.noise, moved.change))
    return percent(moved.change), f"{abs(noise):.1%}"


def _kernels(comparison: Comparison) -> Section:
    changed = [kernel for kernel in comparison.kernels if kernel.verdict != Verdict.SAME]
    changed.sort(key=lambda kernel: _worst_first(kernel.verdict, kernel.estimate))
    summary = f"Kernels: {_tally(kernel.verdict for kernel in comparison.kernels)}."
    if comparison.mean_change is not None:
        summary += f" Mean change in time: {percent(comparison.mean_change)}."
    columns = (
        _VERDICT, Column("Kernel", quoted=True), *_MOVED, Column("Problems", figure=True),
        Column("Note", quoted=True),
    )  # fmt: skip
    rows: list[tuple[str, ...]] = [
        (k.verdict, k.kernel, *_moved(k.estimate), str(k.problems or ""), k.note) for k in changed
    ]
    return Section("kernels", summary, columns, rows, [kernel.kernel for kernel in changed])


def _winners(comparison: Comparison) -> Section:
    changed = [winner for winner in comparison.winners if winner.verdict != Verdict.SAME]
    changed.sort(key=lambda winner: _worst_first(winner.verdict, winner.estimate))
    summary = f"Winners: {_tally(winner.verdict for winner in comparison.winners)}."
    if comparison.all_winners:
        change, noise = _moved(comparison.all_winners)
        summary += f" All together: {comparison.overall} ({change}, noise {noise})."
    pairs = [(w.before, w.after) for w in comparison.winners if w.before and w.after]
    if screened := sum(not (old.final_ms and new.final_ms) for old, new in pairs):
        summary += (
            f" On {screened} of {len(pairs)} problems a file has no final round,"
            " so both times are from the screen."
        )
    columns = (
        _VERDICT, Column("Problem", quoted=True), *_MOVED, Column("Was us", figure=True),
        Column("Now us", figure=True), Column("Winner", quoted=True),
    )  # fmt: skip
    labels = problem_labels(winner.problem for winner in comparison.winners)
    rows = [_winner_row(winner, labels[winner.problem]) for winner in changed]
    return Section("winners", summary, columns, rows, [winner.problem for winner in changed])


def _winner_row(winner: WinnerChange, label: str) -> tuple[str, ...]:
    old, new = winner.before, winner.after
    paired = paired_times(old, new) if old and new else None
    times = paired or [row and (row.final_ms or row.screen_ms) for row in (old, new)]
    was, now = _candidate(old), _candidate(new)
    return (
        winner.verdict,
        label,
        *_moved(winner.estimate),
        *(f"{time * 1e3:,.1f}" if time else "" for time in times),
        f"{now}, was {was}" if old and was != now else now,
    )


def _candidate(row: Timing | None) -> str:
    return f"{row.kernel} {row.options}".strip() if row else "none"
