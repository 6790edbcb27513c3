"""CuPy arrays, in place and on the current stream."""

from typing import Any

import cupy

from .abi import Binary, PlannedCall, View
from .errors import DeviceError
from .numpy_arrays import strided_view
from .operands import Settings, output_shape, plan_gemm, require_same_kind


def plan(binary: Binary, a: Any, b: Any, out: Any, settings: Settings) -> PlannedCall:
    require_same_kind(cupy.ndarray, b=b, out=out)
    if binary.arch == "cpu":
        raise DeviceError("device: a is on a GPU, and this library is for the cpu")

    def view(operand: str, array: Any) -> View:
        if array.device.id != a.device.id:
            raise DeviceError(f"device: {operand} is on {array.device}, and a is on {a.device}")
        return strided_view(operand, array, array.data.ptr)

    views = view("a", a), view("b", b), None if out is None else view("out", out)
    with cupy.cuda.Device(a.device.id):
        return plan_gemm(binary, *views, settings)


def gemm(binary: Binary, a: Any, b: Any, out: Any, settings: Settings) -> Any:
    call = plan(binary, a, b, out, settings)
    with cupy.cuda.Device(a.device.id):
        if out is None:
            out = cupy.empty(output_shape(a.shape, b.shape), a.dtype)
        workspace = cupy.cuda.alloc(call.choice.workspace_bytes)
        stream = cupy.cuda.get_current_stream().ptr
        call.run((a.data.ptr, b.data.ptr, out.data.ptr), stream, workspace.ptr)
    return out
