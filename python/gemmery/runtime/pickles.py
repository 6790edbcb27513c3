"""Stable names for the classes that saved models hold.

A pickle names `blank` and a key of `_MODULES`, so the classes are free to move. This module, that
function and those keys are stored data, and must stay.
"""

import importlib
from typing import Any

_MODULES = dict.fromkeys(
    ("PackedLinear", "StoredLinear", "DividedActivation"), ".accelerating.packed"
)


def blank(name: str) -> Any:
    """An empty instance of the named class, for pickle or deepcopy to fill."""
    return object.__new__(getattr(importlib.import_module(_MODULES[name], __package__), name))


class PickledByName:
    """A base for the classes in `_MODULES`."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return blank, (type(self).__name__,), self.__getstate__()
