"""What one problem fuses into a layer. The layer's kernels take that from each call."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from gemmery.calls.gemm_abi import ACTIVATIONS
from gemmery.errors import unknown

LAYERS = ("linear", "gated")
_WORDS = ("bias", *ACTIVATIONS[1:], "residual")


@dataclass(frozen=True)
class Fusion:
    bias: bool = False
    activation: str = "none"
    residual: bool = False

    @classmethod
    def of(cls, words: Sequence[str]) -> Self:
        """Reads the words after the sizes, as in 16x768x768:bias:gelu. Raises ValueError."""
        if strays := [word for word in words if word not in _WORDS]:
            raise ValueError(unknown("fusion", strays[0], _WORDS))
        activations = [word for word in words if word in ACTIVATIONS]
        if len(activations) > 1:
            raise ValueError(f"a layer has one activation, not {' and '.join(activations)}")
        return cls("bias" in words, next(iter(activations), "none"), "residual" in words)

    @property
    def words(self) -> tuple[str, ...]:
        present = {"bias": self.bias, self.activation: True, "residual": self.residual}
        return tuple(word for word in _WORDS if present.get(word))


def fusions_of(layer: str) -> list[Fusion]:
    """Every fusion of a layer. The first two get the most trials, so they fuse the most."""
    if layer == "gated":
        return [Fusion(activation=name) for name in ("silu", "gelu", "gelu_tanh", "relu")]
    switches = (True, False)
    activations = ("gelu", "relu", "none", "gelu_tanh", "silu")
    combinations = itertools.product(switches, switches, activations)
    return [Fusion(bias, activation, residual) for residual, bias, activation in combinations]
