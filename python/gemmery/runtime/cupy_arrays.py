"""CuPy arrays, in place and on the current stream."""

from collections.abc import Sequence
from typing import Any

import cupy

from .abi import Binary, PlannedCall, View
from .dtypes import numpy_type
from .errors import DeviceError
from .numpy_arrays import strided_view
from .operands import Settings, output_shape, plan_gemm, refuse_kind


def view(operand: str, array: Any, first: Any) -> View:
    if not isinstance(array, cupy.ndarray):
        refuse_kind(cupy.ndarray, operand, array)
    if array.device.id != first.device.id:
        raise DeviceError(f"device: {operand} is on {array.device}, and a is on {first.device}")
    return strided_view(operand, array, array.data.ptr)


def empty(first: Any, shape: tuple[int, ...], dtype: str) -> Any:
    with cupy.cuda.Device(first.device.id):
        return cupy.empty(shape, numpy_type(dtype))


def writing(binary: Binary, first: Any, outputs: Sequence[Any]) -> Any:
    if binary.arch == "cpu":
        raise DeviceError("device: a is on a GPU, and this library is for the cpu")
    return cupy.cuda.Device(first.device.id)


def launch(call: PlannedCall, first: Any, addresses: Sequence[int]) -> None:
    workspace = cupy.cuda.alloc(call.choice.workspace_bytes)
    call.run(addresses, cupy.cuda.get_current_stream().ptr, workspace.ptr)


def plan(binary: Binary, a: Any, b: Any, out: Any, settings: Settings) -> PlannedCall:
    with writing(binary, a, ()):
        views = view("a", a, a), view("b", b, a), None if out is None else view("out", out, a)
        return plan_gemm(binary, *views, settings)


def gemm(binary: Binary, a: Any, b: Any, out: Any, settings: Settings) -> Any:
    call = plan(binary, a, b, out, settings)
    with cupy.cuda.Device(a.device.id):
        if out is None:
            out = cupy.empty(output_shape(a.shape, b.shape), a.dtype)
        launch(call, a, (a.data.ptr, b.data.ptr, out.data.ptr))
    return out
