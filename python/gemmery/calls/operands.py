"""Turns any framework's arrays into a GEMM's three matrices."""

import math
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

from ..runtime.abi import Binary, View
from ..runtime.dtypes import DTYPES
from ..runtime.errors import OperandError, UnsupportedError
from ..runtime.plans import Arrays, Call, describes
from .gemm_abi import gemm_arguments


class Settings(NamedTuple):
    alpha: float = 1.0
    beta: float = 0.0
    kernel: str | None = None
    options: str | None = None


def output_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if len(a) < 1 or len(b) != 2 or a[-1] != b[0]:
        raise OperandError(f"shape: a is {a} and b is {b}; they must be (..., K) and (K, N)")
    return (*a[:-1], b[1])


def is_symbolic(view: View) -> bool:
    """Whether it is a traced tensor's. A test of its strides would narrow the compiled graph."""
    return not all(isinstance(number, int) for number in (*view.shape, *view.strides))


def folded(view: View) -> View | None:
    """The view with its leading dimensions as one, if their strides allow that."""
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


def check_settings(settings: Settings, op_scale: float = 1.0) -> None:
    for name, scalar in (
        ("alpha", settings.alpha),
        ("beta", settings.beta),
        ("op_scale", op_scale),
    ):
        if not isinstance(scalar, Real):
            raise OperandError(f"scalar: {name} is a {type(scalar).__name__}, not a real number")
    for name, text in (("kernel", settings.kernel), ("options", settings.options)):
        if not isinstance(text, str | None):
            raise OperandError(f"type: {name} is a {type(text).__name__}, not a str")


@describes("gemm")
def _gemm(binary: Binary, arrays: Arrays, *given: Any) -> Call:
    a, b, out = arrays.view("a", 0), arrays.view("b", 1), arrays.optional("out", 2)
    for name, view in (("a", a), ("b", b), ("out", out)):
        if view and view.dtype not in ("fp16", "bf16"):
            raise UnsupportedError(
                f"dtype: {name} is {DTYPES[view.dtype].framework_name}, not float16 or bfloat16"
            )
    shape, settings = output_shape(a.shape, b.shape), Settings(*given)
    check_settings(settings)
    if out is None and settings.beta != 0:
        raise OperandError("beta: it scales the old contents of out, and no out was given")
    operands = as_matrix("a", a), b, as_matrix("out", arrays.output("out", 2, shape, a.dtype))
    arguments = gemm_arguments(settings.alpha, settings.beta)
    return Call("gemm", operands, arguments, settings.kernel, settings.options)
