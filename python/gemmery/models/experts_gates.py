"""Finds out which of the kernels' gates a module of experts applies.

Each model writes its own `_apply_gate`, so that method is tried on sample values and not read.
"""

import itertools
from numbers import Real
from typing import Any, NamedTuple

import torch

from ..pytorch.gradients import ACTIVATE

_ALPHAS, _LIMITS = ("alpha", "swiglu_alpha"), ("limit", "swiglu_limit")
_SAMPLES = 1024


class Gate(NamedTuple):
    """The arguments of `Library.experts` that say how the gate and the up are joined."""

    activation: str
    interleaved: bool
    alpha: float
    limit: float | None
    up_offset: float

    def apply(self, both: Any) -> Any:
        gate, up = (both[..., ::2], both[..., 1::2]) if self.interleaved else both.chunk(2, -1)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return ACTIVATE[self.activation](self.alpha * gate) / self.alpha * (up + self.up_offset)


def gate_state(module: Any) -> tuple[Any, ...]:
    """What a module's gate depends on. If this changes, so may the gate."""
    own, activation = vars(module), module._modules.get("act_fn")
    is_hooked = activation is not None and bool(
        activation._forward_hooks or activation._forward_pre_hooks
    )
    numbers = [own.get(name) for name in (*_ALPHAS, *_LIMITS)]
    return (type(activation).__name__, is_hooked, "_apply_gate" in own, *numbers)


def gate_of(module: Any, intermediate: int) -> Gate | None:
    """The gate that gives the module's results, or None if the kernels have no such gate."""
    if gate_state(module)[1] or any(child.state_dict() for child in module.children()):
        return None

    def stated(names: tuple[str, ...]) -> list[float]:
        values = (getattr(module, name, None) for name in names)
        return [float(x) for x in values if isinstance(x, Real) and float(x) > 0]

    # The values' sizes span those at which any activation bends, or any limit is reached.
    shape, random = (
        (-(-_SAMPLES // intermediate), 2 * intermediate),
        torch.Generator().manual_seed(0),
    )
    draw = {"generator": random, "dtype": torch.float32, "device": "cpu"}
    both = torch.randn(shape, **draw) * 10 ** (5 * torch.rand(shape, **draw) ** 3)
    try:
        found = module._apply_gate(both.clone())
    except (AttributeError, RuntimeError, TypeError):
        return None
    if found.shape != (shape[0], intermediate):
        return None
    alphas, limits = [1.0, *stated(_ALPHAS)], [None, *stated(_LIMITS)]
    for fields in itertools.product(ACTIVATE, (False, True), alphas, limits, (0.0, 1.0)):
        gate = Gate(*fields)
        ups = gate._replace(activation="none").apply(both).abs()
        if ((gate.apply(both) - found).abs() <= 1e-5 * ups + 1e-6).all():
            return gate
    return None
