"""The adapter for CuPy arrays, which are used in place and on the current stream."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import cupy

from .abi import Binary, View
from .dtypes import numpy_type
from .errors import DeviceError, refuse_kind
from .numpy_arrays import strided_view
from .plans import ALIGNMENT_BITS, Plan

framework_type = numpy_type


def address(array: Any) -> int:
    return int(array.data.ptr)


def view(operand: str, array: Any, first: Any) -> View:
    if not isinstance(array, cupy.ndarray):
        refuse_kind(cupy.ndarray, operand, array)
    if array.device.id != first.device.id:
        raise DeviceError(f"device: {operand} is on {array.device}, and a is on {first.device}")
    return strided_view(operand, array, address(array))


def geometry(array: Any) -> Hashable:
    if not isinstance(array, cupy.ndarray):
        raise TypeError
    alignment = address(array) & ALIGNMENT_BITS
    return "cupy", array.device.id, array.dtype, array.shape, array.strides, alignment


@contextmanager
def on_device_of(first: Any) -> Iterator[Any]:
    with cupy.cuda.Device(first.device.id):
        yield cupy


def planning_context(
    binary: Binary, first: Any, outputs: Sequence[Any]
) -> AbstractContextManager[Any]:
    if binary.arch == "cpu":
        raise DeviceError("device: a is on a GPU, and this library is for the cpu")
    return on_device_of(first)


def launch(plan: Plan) -> None:
    workspace = cupy.cuda.alloc(plan.call.workspace_bytes)
    plan.call.launch(cupy.cuda.get_current_stream().ptr, workspace.ptr)
