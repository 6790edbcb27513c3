"""The numbers of tokens for which a release beat its baseline, from its tuned problems.

A layer's weight fixes two sizes of its product, and the third counts tokens. A tuned problem
stands for the counts nearer to its own than to another's, up to a factor of `REACH`.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

REACH = 2
Ranges = tuple[tuple[int, int], ...]  # each has its first and its last count


class Span(NamedTuple):
    """The token counts from `first` to `last` that one tuned count stands for."""

    first: int
    last: int
    tuned: int
    speedup: float | None  # None if no baseline ran

    @property
    def is_won(self) -> bool:
        return self.speedup is not None and self.speedup >= 1


def spans(
    choices: Iterable[Mapping[str, Any]],
    operation: str,
    dtype: str,
    layout: str,
    sizes: Sequence[int | None],
    fusion: Sequence[str] = (),
) -> list[Span]:
    """The spans of a manifest's choices. `sizes` are M, N and K, with None for the tokens."""
    fixed = {name: size for name, size in zip("MNK", sizes, strict=True) if size is not None}
    [varying] = set("MNK") - fixed.keys()
    speedups = {
        choice[varying]: choice.get("speedup")
        for choice in choices
        if choice.get("operation", "gemm") == operation
        and not choice.get("may_decline")
        and choice.items() >= {"dtype": dtype, "layout": layout, **fixed}.items()
        and choice.get("sizes", "").split(":")[1:] == list(fusion)
    }
    counts = sorted(speedups)
    found: list[Span] = []
    for count, following in zip(counts, [*counts[1:], None], strict=False):
        first = max(-(-count // REACH), found[-1].last + 1 if found else 1)
        last = min(count * REACH, math.isqrt(count * (following or count * REACH**2)))
        found.append(Span(first, last, count, speedups[count]))
    return found


def winning_ranges(found: Iterable[Span]) -> Ranges:
    """The spans that the release won. Neighbours are joined, since each end costs a recompile."""
    ranges: list[tuple[int, int]] = []
    for span in found:
        if span.is_won:
            adjoins = bool(ranges) and ranges[-1][1] + 1 == span.first
            ranges.append((ranges.pop()[0] if adjoins else span.first, span.last))
    return tuple(ranges)
