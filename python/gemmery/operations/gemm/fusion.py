"""What one problem fuses into a layer. The layer's kernels take that from each call."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from gemmery.calls.gemm_abi import ACTIVATIONS, MOST_PROJECTIONS
from gemmery.errors import unknown

LAYERS = ("linear", "gated")
_WORDS = ("bias", *ACTIVATIONS[1:], "residual")
_WIDTH = re.compile("[1-9][0-9]{0,9}")


@dataclass(frozen=True)
class Fusion:
    bias: bool = False
    activation: str = "none"
    residual: bool = False
    parts: tuple[int, ...] = ()  # the widths of the projections in N, if there are several

    @classmethod
    def of(cls, words: Sequence[str]) -> Self:
        """Reads the words after the sizes, as in 16x768x768:bias:gelu. Raises ValueError."""
        sums = [word for word in words if "+" in word]
        parts = parts_in(":".join(sums)) if sums else ()
        words = [word for word in words if word not in sums]
        if strays := [word for word in words if word not in _WORDS]:
            raise ValueError(unknown("fusion", strays[0], _WORDS))
        activations = [word for word in words if word in ACTIVATIONS]
        if len(activations) > 1:
            raise ValueError(f"a layer has one activation, not {' and '.join(activations)}")
        return cls("bias" in words, next(iter(activations), "none"), "residual" in words, parts)

    @property
    def words(self) -> tuple[str, ...]:
        present = {"bias": self.bias, self.activation: True, "residual": self.residual}
        parts = "+".join(map(str, self.parts))
        return tuple(filter(None, (*filter(present.get, _WORDS), parts)))

    @property
    def columns(self) -> list[tuple[int, int]]:
        """Each part's first column and its width."""
        return list(zip(itertools.accumulate(self.parts, initial=0), self.parts, strict=False))


def parts_in(text: str) -> tuple[int, ...]:
    """Reads the widths of projections, as in 4096+1024+1024. Raises ValueError."""
    widths = [width.strip() for width in text.split("+")]
    if not 1 < len(widths) <= MOST_PROJECTIONS or not all(map(_WIDTH.fullmatch, widths)):
        raise ValueError(
            f"parts are 2 to {MOST_PROJECTIONS} widths, as in 4096+1024+1024, not {text:.40}"
        )
    return tuple(map(int, widths))


def fusions_of(layer: str) -> list[Fusion]:
    """Every fusion of a layer. The first two get the most trials, so they fuse the most."""
    if layer == "gated":
        return [Fusion(activation=name) for name in ("silu", "gelu", "gelu_tanh", "relu")]
    switches = (True, False)
    activations = ("gelu", "relu", "none", "gelu_tanh", "silu")
    combinations = itertools.product(switches, switches, activations)
    return [Fusion(bias, activation, residual) for residual, bias, activation in combinations]
