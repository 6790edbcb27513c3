"""Gemmery: a build-system-driven kernel pipeline. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING

from gemmery.calls.preshuffle import Preshuffled
from gemmery.calls.quantized import PackedWeight
from gemmery.library import Library, load
from gemmery.locations import toolpath
from gemmery.runtime import (
    Choice,
    DeviceError,
    GemmeryError,
    LoadError,
    OperandError,
    UnsupportedError,
)

__version__ = "0.2.0"
__all__ = [
    "Choice",
    "DeviceError",
    "GemmeryError",
    "Library",
    "LoadError",
    "OperandError",
    "PackedWeight",
    "Preshuffled",
    "Summary",
    "Tuning",
    "TuningError",
    "UnsupportedError",
    "accelerate",
    "load",
    "load_checkpoint",
    "record",
    "toolpath",
    "tune",
]

if TYPE_CHECKING:
    from gemmery.commands.tune import Tuning, TuningError, tune
    from gemmery.models import Summary, accelerate, load_checkpoint
    from gemmery.models.recording import record
else:

    def __getattr__(name):
        """Imports the functions for models and for tuning when one is first used."""
        if name not in __all__:
            raise AttributeError(f"module 'gemmery' has no attribute {name!r}")
        homes = dict.fromkeys(("Tuning", "TuningError", "tune"), "commands.tune")
        module = "gemmery." + (homes | {"record": "models.recording"}).get(name, "models")
        return getattr(importlib.import_module(module), name)

    def __dir__():
        return sorted({*globals(), *__all__})
