"""The products that were seen, and how often."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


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


@dataclass
class Tally:
    counts: Counter[Seen] = field(default_factory=Counter)
    labels: dict[Seen, dict[str, str]] = field(default_factory=dict)  # of the first of each
    left_out: Counter[str] = field(default_factory=Counter)  # by their kind

    def add(self, seen: Seen, name: str, group: str) -> None:
        if not (seen.M and seen.N and seen.K):
            return
        if seen.dtype not in ("bf16", "fp16"):
            self.left_out[f"in {seen.dtype}"] += 1
            return
        self.counts[seen] += 1
        self.labels.setdefault(seen, {"name": name, "group": group})
