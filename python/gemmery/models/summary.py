"""The summary that `accelerate` returns."""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from ..pytorch.coverage import Ranges

EVERY_COUNT: Ranges = ((1, sys.maxsize),)


@dataclass(frozen=True)
class LayerUse:
    """Where the release runs one layer, with all that is fused into that layer."""

    name: str  # as in `named_modules`
    product: str  # such as "bf16 linear Mx3072x768:bias:gelu"
    rows: Ranges  # the values of M that the release runs
    reason: str  # why PyTorch runs the others


def _spelled(rows: Ranges) -> str:
    if rows == EVERY_COUNT:
        return "every M"
    ends = ("" if a == b else " and more" if b == sys.maxsize else f" to {b}" for a, b in rows)
    return "M = " + ", ".join(f"{a}{end}" for (a, _), end in zip(rows, ends, strict=True))


@dataclass(frozen=True, repr=False)
class Summary:
    """The layers that the release and PyTorch each run. `undo()` restores the model's own."""

    layers: tuple[LayerUse, ...]
    undo: Callable[[], None] = field(compare=False)
    note: str = ""  # what holds for every layer
    # Why PyTorch has run attention that had a mask, so far. It grows as the model runs.
    declined: Collection[str] = field(default=(), compare=False)

    @property
    def accelerated(self) -> tuple[str, ...]:
        """The layers that the release runs, for some M."""
        return tuple(dict.fromkeys(layer.name for layer in self.layers if layer.rows))

    @property
    def left_to_pytorch(self) -> tuple[str, ...]:
        accelerated = set(self.accelerated)
        return tuple(dict.fromkeys(x.name for x in self.layers if x.name not in accelerated))

    def __repr__(self) -> str:
        alike: dict[tuple[str, Ranges, str], list[str]] = defaultdict(list)
        for layer in self.layers:
            alike[layer.product, layer.rows, layer.reason].append(layer.name or "the model")
        ours, theirs = len(self.accelerated), len(self.left_to_pytorch)
        lines = [f"The release runs {ours} of {ours + theirs} layers. M is the number of tokens."]
        for (product, rows, reason), (first, *others) in alike.items():
            lines.append(f"{first}{f' and {len(others)} more' if others else ''}: {product}")
            if rows:
                lines.append(f"    The release runs {_spelled(rows)}.")
            if reason:
                lines.append(f"    PyTorch runs {'the rest' if rows else 'it'}: {reason}.")
        lines += [f"PyTorch has run attention, since {reason}." for reason in self.declined]
        return "\n".join([*lines, self.note]).rstrip()
