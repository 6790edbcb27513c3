"""Stable names for the classes that saved models hold.

A pickle names `blank` and a key of `_MODULES`, or `blank_module`, so the classes are free to move.
This module, those functions and those keys are stored data, and must stay.
"""

import importlib
from typing import Any

_MODULES = {
    "AttentionRunner": ".accelerating.attending",
    "BlockRunner": ".accelerating.blocks",
    "DividedActivation": ".accelerating.packed",
    "LinearRunner": ".accelerating.linears",
    "PackedLinear": ".accelerating.packed",
    "Router": ".accelerating.products",
    "StoredLinear": ".accelerating.packed",
}


def blank(name: str) -> Any:
    """An empty instance of the named class, for pickle or deepcopy to fill."""
    return object.__new__(getattr(importlib.import_module(_MODULES[name], __package__), name))


def blank_module(original: type) -> Any:
    """An empty accelerated module of the class `original`, for pickle or deepcopy to fill."""
    classes = importlib.import_module(".accelerating.classes", __package__)
    return object.__new__(classes.accelerated_class(original))


class PickledByName:
    """A base for the classes in `_MODULES`."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return blank, (type(self).__name__,), self.__getstate__()
