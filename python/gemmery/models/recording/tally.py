"""The products that were seen, and how often."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Row = dict[str, Any]  # of a sweep file


class Seen(NamedTuple):
    """One kind of product that was seen. The fields are a problem's keys in a sweep."""

    M: int
    N: int
    K: int
    dtype: str
    layout: str
    variant: str = "none"
    bias: bool = False
    activation: str = "none"
    residual: bool = False
    parts: str = ""  # the widths of the projections that make up N, as in "4096+1024+1024"


@dataclass
class OtherSweep:
    """The problems of an operation such as attention, and the variants that they need."""

    problems: dict[object, Row] = field(default_factory=dict)
    variants: list[Row] = field(default_factory=list)


@dataclass
class Tally:
    counts: Counter[Seen] = field(default_factory=Counter)
    labels: dict[Seen, dict[str, str]] = field(default_factory=dict)  # of the first of each
    left_out: Counter[str] = field(default_factory=Counter)  # by their kind
    others: dict[str, OtherSweep] = field(default_factory=dict)  # by the sweep that each extends

    def add_problem(self, extends: str, problem: Row, variant: Row, name: str) -> None:
        """Counts a call of another operation than a product. The problem states its dtype."""
        if problem["dtype"] not in ("bf16", "fp16"):
            self.left_out[f"in {problem['dtype']}"] += 1
            return
        sweep = self.others.setdefault(extends, OtherSweep())
        labelled = {"name": name} if name else {}
        row = sweep.problems.setdefault(tuple(problem.items()), {**labelled, **problem, "count": 0})
        row["count"] += 1
        if variant not in sweep.variants:
            sweep.variants.append(dict(variant))

    def add(self, seen: Seen, name: str, group: str) -> None:
        if not (seen.M and seen.N and seen.K):
            return
        if seen.dtype not in ("bf16", "fp16"):
            self.left_out[f"in {seen.dtype}"] += 1
            return
        self.counts[seen] += 1
        self.labels.setdefault(seen, {"name": name, "group": group})
