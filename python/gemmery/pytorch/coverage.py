"""Where a release is known to be worth calling, from the problems that it was tuned on.

A layer's weight fixes two sizes of its product, and the third counts tokens. A tuned problem
speaks for the counts that are nearer to it than to any other, up to a factor of `REACH`.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

REACH = 2
Ranges = tuple[tuple[int, int], ...]  # each has its first and its last count


class Span(NamedTuple):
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
    """From a manifest's choices. `sizes` are M, N and K, with None for the one that varies."""
    fixed = {name: size for name, size in zip("MNK", sizes, strict=True) if size is not None}
    [varying] = set("MNK") - fixed.keys()
    speedups = {
        choice[varying]: choice.get("speedup")
        for choice in choices
        if choice.get("operation", "gemm") == operation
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
    """Neighbours are joined, since torch.compile compiles again at each end of a range."""
    ranges: list[tuple[int, int]] = []
    for span in found:
        if span.is_won:
            adjoins = bool(ranges) and ranges[-1][1] + 1 == span.first
            ranges.append((ranges.pop()[0] if adjoins else span.first, span.last))
    return tuple(ranges)
