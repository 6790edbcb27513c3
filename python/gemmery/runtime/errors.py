"""The errors that a caller can get. Messages read "rule: explanation"."""

from typing import NoReturn


class GemmeryError(Exception):
    """The base of all of Gemmery's errors."""


class OperandError(GemmeryError):
    """A call that no kernel could take."""


class UnsupportedError(GemmeryError):
    """A valid call that this kernel or library declines."""


class DeviceError(GemmeryError):
    """The device is absent, unsuitable or has failed."""


class LoadError(GemmeryError):
    """A library or release is missing, damaged or too new."""


def refuse_kind(kind: type, name: str, operand: object) -> NoReturn:
    """Reports an operand that is not of the first operand's framework."""
    raise OperandError(
        f"type: {name} is a {type(operand).__module__}.{type(operand).__name__}, "
        f"and a is a {kind.__module__}.{kind.__name__}"
    )
