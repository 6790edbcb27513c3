"""Loads a kernel library and calls it. Wheels carry a copy, so its imports are relative."""

from .abi import Choice
from .errors import DeviceError, GemmeryError, LoadError, OperandError, UnsupportedError

__all__ = ["Choice", "DeviceError", "GemmeryError", "LoadError", "OperandError", "UnsupportedError"]
