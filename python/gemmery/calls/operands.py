"""Checks and reshapes the operands that several calls have in common."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from ..runtime.abi import View
from ..runtime.dtypes import DTYPES, dtype_named
from ..runtime.errors import OperandError
from ..runtime.plans import Arrays
from .gemm_abi import absent

_BIAS, _RESIDUAL = 2, 3  # their positions in a call of linear


def is_symbolic(view: View) -> bool:
    """Whether the view is a traced tensor's, whose strides cannot be tested without a guard."""
    return not all(isinstance(number, int) for number in (*view.shape, *view.strides))


def folded(view: View) -> View | None:
    """The view with its leading dimensions folded into one, or None if their strides forbid it."""
    rows, columns = math.prod(view.shape[:-1]), view.shape[-1]
    if is_symbolic(view):
        return view._replace(shape=(rows, columns), strides=(0, *view.strides)[-2:])
    leading = [(n, s) for n, s in zip(view.shape[:-1], view.strides[:-1], strict=True) if n != 1]
    if rows and columns and any(s != n * inner for (_, s), (n, inner) in pairwise(leading)):
        return None
    strides = (leading[-1][1] if leading else 0, view.strides[-1])
    return view._replace(shape=(rows, columns), strides=strides)


def as_matrix(operand: str, view: View) -> View:
    matrix = folded(view)
    if matrix is None:
        raise OperandError(
            f"strides: the leading dimensions of {operand}, with shape {view.shape} and strides "
            f"{view.strides}, do not fold into one; make it contiguous"
        )
    return matrix


def check_out_dtype(wanted: object, out: View) -> None:
    if wanted not in (None, out.dtype):
        raise OperandError(f"dtype: out is {out.dtype}, and out_dtype is {wanted}")


def dtype_argument(dtype: Any) -> str | None:
    """Gemmery's name for an `out_dtype`, which may be that name already or a framework's dtype."""
    if dtype is None or (isinstance(dtype, str) and dtype in DTYPES):
        return dtype
    return dtype_named("out_dtype", getattr(dtype, "__name__", str(dtype)).removeprefix("torch."))


def has_order(order: str, matrix: View | None) -> bool:
    """Whether the matrix is row-major (r) or column-major (c), as the kernels judge it."""
    if matrix is None:
        return False
    if is_symbolic(matrix) or not all(matrix.shape):
        return True
    step = 1 if order == "r" else -1
    (lines, length), (leading, stride) = matrix.shape[::step], matrix.strides[::step]
    return (length == 1 or stride == 1) and (lines == 1 or leading >= length)


def transposed(matrix: View) -> View:
    return matrix._replace(shape=matrix.shape[::-1], strides=matrix.strides[::-1])


def rows_of(arrays: Arrays, position: int, name: str, order: str = "r") -> View:
    """An input as a matrix in that order, which each launch copies if it lies otherwise."""
    view = arrays.view(name, position)
    if not has_order(order, folded(view)):
        view = arrays.contiguous(position, last_axis_first=order == "c")
    return as_matrix(name, view)


def addend(arrays: Arrays, position: int, name: str, shape: Sequence[int], n: int) -> View:
    """An array that broadcasts to the result, as one row if possible, or else as a matrix."""
    view = arrays.view(name, position)
    missing = len(shape) - len(view.shape)
    if missing < 0 or any(
        own != 1 and own != whole for own, whole in zip(view.shape, shape[missing:], strict=True)
    ):
        raise OperandError(
            f"shape: {name} is {view.shape}, which does not broadcast to the result's "
            f"{tuple(shape)}"
        )
    extents = (1,) * missing + view.shape
    is_one_row = all(extent == 1 for extent in extents[:-1])
    needed = (*extents[:-1], n) if is_one_row else tuple(shape)
    matrix = folded(view) if view.shape and extents == needed else None
    if matrix is None or not has_order("r", matrix):
        return as_matrix(name, arrays.contiguous(position, needed))
    return matrix


def addends(arrays: Arrays, shape: Sequence[int], dtype: str, activation: int) -> list[View]:
    """The bias and the residual as the C ABI takes them, for a result of (..., N)."""
    found = [absent(dtype), absent(dtype)]
    for index, (position, name) in enumerate(((_BIAS, "bias"), (_RESIDUAL, "residual"))):
        if arrays.has(position):
            found[index] = addend(arrays, position, name, shape, shape[-1])
            if found[index].dtype != dtype:
                raise OperandError(f"dtype: {name} is {found[index].dtype}, and the result {dtype}")
    if not arrays.has(_BIAS) or found[0].shape[0] == 1:
        return found
    if activation or arrays.has(_RESIDUAL):
        raise OperandError("shape: a bias must be one row, if an activation or a residual follows")
    return found[::-1]
