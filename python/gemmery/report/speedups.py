"""The winners' speed-ups over their baselines: the mean, and the figures that a mean hides."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gemmery.compare.timings import Problem
from gemmery.report.cells import problem_labels
from gemmery.results.files import Row

_OUTLIER_FACTOR = 1.5  # A speed-up that is this factor from the median is an outlier.
_MOST_OUTLYING_SHARE = 0.25  # More than this are no longer a few exceptions.
_MOST_NAMED = 3


@dataclass(frozen=True)
class Speedups:
    """The speed-ups over one baseline, by each problem's label and by group."""

    baseline: str
    by_problem: Mapping[str, float]
    by_group: Mapping[str, Sequence[float]]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.by_problem.values())

    @property
    def losses(self) -> int:
        return sum(speedup < 1 for speedup in self.by_problem.values())

    @property
    def group_means(self) -> dict[str, float]:
        """Each group's geometric mean, if there are several groups."""
        groups = self.by_group if len(self.by_group) > 1 else {}
        return {group: statistics.geometric_mean(own) for group, own in groups.items()}

    def remarks(self) -> list[str]:
        """Write sentences on the median, the lowest speed-up and the mean without outliers."""
        speedups = self.by_problem
        if len(speedups) < 2:
            return []
        median, lowest = (
            statistics.median(speedups.values()),
            min(speedups, key=speedups.__getitem__),
        )
        remarks = [
            f"The median is {median:.3f}x, and the lowest is {speedups[lowest]:.3f}x, on {lowest}."
        ]
        low, high = median / _OUTLIER_FACTOR, median * _OUTLIER_FACTOR
        far = {label: x for label, x in speedups.items() if not low < x < high}
        if 0 < len(far) <= _MOST_OUTLYING_SHARE * len(speedups):
            rest = statistics.geometric_mean(x for label, x in speedups.items() if label not in far)
            named = " and ".join(f"{label} ({x:.2f}x)" for label, x in far.items())
            which = named if len(far) <= _MOST_NAMED else f"the {len(far)} far from the median"
            remarks.append(f"Without {which}, the mean is {rest:.3f}x.")
        return remarks


def speedups_of(best: Sequence[Row]) -> list[Speedups]:
    labels = problem_labels(map(Problem.of, best), brief=True)
    by_problem: dict[str, dict[str, float]] = defaultdict(dict)
    by_group: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in best:
        if row["speedup"]:
            by_problem[row["baseline"]][labels[Problem.of(row)]] = float(row["speedup"])
            by_group[row["baseline"]][row["group"]].append(float(row["speedup"]))
    return [Speedups(name, own, by_group[name]) for name, own in by_problem.items()]


def omissions(best: Sequence[Row]) -> Counter[str]:
    """Count the problems that the speed-ups leave out, by what they lack."""
    if not any(row["speedup"] for row in best):
        return Counter()
    return Counter(
        "no baseline" if row["kernel"] else "no winner" for row in best if not row["speedup"]
    )


def weighed_by_time(best: Sequence[Row]) -> str:
    """Write a sentence on the total time saved, as a model that runs the problems sees it."""
    timed = [row for row in best if row["speedup"]]
    ours, theirs = (
        sum(int(row["count"] or 1) * float(row[column]) for row in timed)
        for column in ("latency_ms", "baseline_ms")
    )
    if len(timed) < 2 or not ours:
        return ""
    which = "the problems" if len(timed) == len(best) else f"the {len(timed)} problems with a ratio"
    return (
        f"Weighed by time, the speed-up is {theirs / ours:.3f}x: each as often as its count says, "
        f"{which} take {ours:.4g} ms, and the baselines take {theirs:.4g} ms."
    )
