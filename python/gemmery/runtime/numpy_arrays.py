"""NumPy arrays. A GPU library copies them to the device and back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from .abi import Binary, PlannedCall, View
from .dtypes import dtype_named, numpy_type
from .errors import OperandError
from .operands import Settings, output_shape, plan_gemm, refuse_kind


def strided_view(operand: str, array: Any, address: int) -> View:
    """For any array with NumPy's dtypes and byte strides."""
    dtype = dtype_named(operand, array.dtype.name if array.dtype.isnative else "byte-swapped")
    if any(stride % array.itemsize for stride in array.strides):
        raise OperandError(f"strides: those of {operand}, {array.strides}, are not whole elements")
    return View(address, dtype, array.shape, tuple(s // array.itemsize for s in array.strides))


def view(operand: str, array: Any, first: Any) -> View:
    if not isinstance(array, np.ndarray):
        refuse_kind(np.ndarray, operand, array)
    return strided_view(operand, array, array.ctypes.data)


def empty(first: Any, shape: tuple[int, ...], dtype: str) -> Any:
    return np.empty(shape, numpy_type(dtype))


@contextmanager
def writing(binary: Binary, first: Any, outputs: Sequence[Any]) -> Iterator[None]:
    if not all(out.flags.writeable for out in outputs):
        raise OperandError("read-only: out cannot be written")
    yield


def launch(call: PlannedCall, first: Any, addresses: Sequence[int]) -> None:
    call.run_on_host_operands()


def plan(binary: Binary, a: Any, b: Any, out: Any, settings: Settings) -> PlannedCall:
    views = view("a", a, a), view("b", b, a), None if out is None else view("out", out, a)
    with writing(binary, a, [] if out is None else [out]):
        return plan_gemm(binary, *views, settings)


def gemm(binary: Binary, a: Any, b: Any, out: Any, settings: Settings) -> Any:
    if out is None:
        out = np.empty(output_shape(a.shape, view("b", b, a).shape), a.dtype)
    plan(binary, a, b, out, settings).run_on_host_operands()
    return out
