"""NumPy arrays. A GPU library copies them to the device and back."""

from typing import Any

import numpy as np

from .abi import Binary, PlannedCall, View
from .errors import OperandError
from .operands import Settings, dtype_named, output_shape, plan_gemm, require_same_kind


def strided_view(operand: str, array: Any, address: int) -> View:
    """For any array with NumPy's dtypes and byte strides."""
    dtype = dtype_named(operand, array.dtype.name if array.dtype.isnative else "byte-swapped")
    if any(stride % array.itemsize for stride in array.strides):
        raise OperandError(f"strides: those of {operand}, {array.strides}, are not whole elements")
    return View(address, dtype, array.shape, tuple(s // array.itemsize for s in array.strides))


def _view(operand: str, array: Any) -> View:
    return strided_view(operand, array, array.ctypes.data)


def plan(binary: Binary, a: Any, b: Any, out: Any, settings: Settings) -> PlannedCall:
    require_same_kind(np.ndarray, b=b, out=out)
    if out is not None and not out.flags.writeable:
        raise OperandError("read-only: out cannot be written")
    views = _view("a", a), _view("b", b), None if out is None else _view("out", out)
    return plan_gemm(binary, *views, settings)


def gemm(binary: Binary, a: Any, b: Any, out: Any, settings: Settings) -> Any:
    if out is None:
        require_same_kind(np.ndarray, b=b)
        out = np.empty(output_shape(a.shape, b.shape), a.dtype)
    plan(binary, a, b, out, settings).run_on_host_operands()
    return out
