"""The adapter for NumPy arrays. A GPU library copies them to the device and back."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from .abi import Binary, View
from .dtypes import dtype_named, numpy_type
from .errors import OperandError, refuse_kind
from .plans import ALIGNMENT_BITS, Plan

framework_type = numpy_type


def strided_view(operand: str, array: Any, address: int) -> View:
    """The view of any array that has NumPy's dtypes and byte strides."""
    dtype = dtype_named(operand, array.dtype.name if array.dtype.isnative else "byte-swapped")
    if any(stride % array.itemsize for stride in array.strides):
        raise OperandError(f"strides: those of {operand}, {array.strides}, are not whole elements")
    return View(address, dtype, array.shape, tuple(s // array.itemsize for s in array.strides))


def address(array: Any) -> int:
    return int(array.ctypes.data)


def view(operand: str, array: Any, first: Any) -> View:
    if not isinstance(array, np.ndarray):
        refuse_kind(np.ndarray, operand, array)
    return strided_view(operand, array, address(array))


def geometry(array: Any) -> Hashable:
    """All that a plan depends on, of one array."""
    if not isinstance(array, np.ndarray):
        raise TypeError
    alignment = address(array) & ALIGNMENT_BITS
    return array.dtype, array.shape, array.strides, array.flags.writeable, alignment


def on_device_of(first: Any) -> AbstractContextManager[Any]:
    return nullcontext(np)


def planning_context(
    binary: Binary, first: Any, outputs: Sequence[Any]
) -> AbstractContextManager[Any]:
    """Checks that the library can write the outputs, and returns the context to plan in."""
    if not all(out.flags.writeable for out in outputs):
        raise OperandError("read-only: out cannot be written")
    return on_device_of(first)


def launch(plan: Plan) -> None:
    plan.call.run_on_host_operands()
