"""Gemmery: a build-system-driven kernel pipeline. Only the names below are public."""

from gemmery.calls.preshuffle import Preshuffled
from gemmery.library import Library
from gemmery.locations import toolpath
from gemmery.models import Summary, accelerate, load_checkpoint
from gemmery.models.recording import record
from gemmery.quantization.formats import PackedWeight
from gemmery.runtime import (
    Choice,
    DeviceError,
    GemmeryError,
    LoadError,
    OperandError,
    UnsupportedError,
)
from gemmery.runtime.loader import load

__version__ = "0.1.0"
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
    "UnsupportedError",
    "accelerate",
    "load",
    "load_checkpoint",
    "record",
    "toolpath",
]
