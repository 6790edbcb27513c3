"""What `accelerate` and `record` ask about a kind of layer that one operation serves."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .products import Router
from .summary import LayerUse


class Recorded(NamedTuple):
    """A call, as a row of the shipped sweep that it extends. The row states its dtype."""

    sweep: str
    problem: dict[str, Any]
    variant: dict[str, Any]


# Either gives a call's row, or why it is left out, or None if there is nothing to say.
_OfAModule = Callable[[Any, Sequence[Any]], Recorded | str | None]
_OfAnOperator = Callable[[Sequence[Any]], Recorded | str | None]


@dataclass(frozen=True)
class LayerKind:
    """A call is recorded from its module's arguments, or else from those of PyTorch's operator."""

    matches: Callable[[Any], bool]
    # It gets a module's name, the module, and any reason why its class must not change. It returns
    # the summary's entry, if the module has one.
    install: Callable[[Router, str, Any, str], LayerUse | None]
    record_module: _OfAModule | None = None
    record_operators: Mapping[Any, _OfAnOperator] = field(default_factory=dict)
