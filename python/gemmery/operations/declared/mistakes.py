"""Finds what is wrong with a declaration, so that no kernel is blamed for it later."""

import keyword
import math
import re
from collections.abc import Collection, Iterator, Mapping
from numbers import Integral, Real
from typing import Any

from gemmery.calls.expressions import names_in
from gemmery.contracts.operands import KNOWN_EXTREMES, ROLES
from gemmery.contracts.signature import MOST_SIZES, Scalar
from gemmery.contracts.tolerance import Tolerance
from gemmery.errors import unknown
from gemmery.operations.declared.functions import PyTorch, unknown_arguments
from gemmery.operations.declared.signature import NO_DEFAULT
from gemmery.operations.declared.tensors import Free, Indices, Tensor
from gemmery.operations.pytorch import pytorch_name
from gemmery.runtime.abi import MOST_DIMENSIONS, SCALAR_DTYPES
from gemmery.runtime.dtypes import DTYPES

MOST_TENSORS = 32  # a call's outputs are the bits of one word
RESERVED_OPERATIONS = ("gemm", "variant")  # gemmery.h already has structs with these names
_LISTS = {
    "dtypes": str, "sizes": str, "tensors": Tensor, "scalars": Scalar, "restrictions": str,
    "extremes": str, "edge_cases": Mapping, "hard_inputs": object,
}  # fmt: skip
# A name becomes a member of a C++ struct and an argument of Python functions, and these have a use.
_TAKEN = """
    auto bool case catch char const default delete do double enum explicit export extern false
    float friend goto inline int long mutable namespace new operator private protected public
    register restrict short signed sizeof static struct switch template this throw true typedef
    typename union unsigned using virtual void volatile xor
    call read empty size gemmery dtype random shape kernel options operation first
""".split()  # noqa: SIM905 (as a list it would fill a page)
_PROBLEM_COLUMNS = ("name", "group", "batch_count", "layout")


def mistakes_in(given: Mapping[str, Any]) -> Iterator[str]:
    """Yields the mistakes in `declare_operation`'s arguments.

    Take only the first, since each check assumes that the earlier ones passed.
    """
    for key, kind in _LISTS.items():
        if not isinstance(given[key], tuple | list):
            yield f"{key} must be a tuple; one of a single item needs a comma"
        yield from (
            f"in {key}, {x!r} is no {kind.__name__}" for x in given[key] if not isinstance(x, kind)
        )
    yield from _in_names(given)
    yield from (mistake for dtype in given["dtypes"] for mistake in _in_dtype(dtype))
    yield from _in_extremes(given["extremes"])
    sizes, tensors = given["sizes"], given["tensors"]
    if not given["dtypes"] or not 1 <= len(sizes) <= MOST_SIZES or len(tensors) > MOST_TENSORS:
        yield f"it needs a dtype, 1 to {MOST_SIZES} sizes, and at most {MOST_TENSORS} tensors"
    for tensor in tensors:
        yield from (f"{tensor.name}: {mistake}" for mistake in _in_tensor(tensor, given))
    if all(tensor.role == "in" for tensor in tensors):
        yield "no tensor has the role 'out' or 'inout'"
    yield from _in_sizes(given)
    if tensors[0].optional:
        yield "the first tensor cannot be optional, since a call's device and dtype come from it"
    for scalar in given["scalars"]:
        yield from (f"{scalar.name}: {mistake}" for mistake in _in_scalar(scalar))
    for case in given["edge_cases"]:
        if set(case) != set(sizes) or not all(isinstance(n, int) and n >= 0 for n in case.values()):
            yield f"the edge case {case} must give a whole number for each of {list(sizes)}"
    yield from _in_functions(given)


def is_free_name(name: str) -> bool:
    return not keyword.iskeyword(name) and name not in _TAKEN


def _in_names(given: Mapping[str, Any]) -> Iterator[str]:
    names = [*given["sizes"], *(each.name for each in (*given["tensors"], *given["scalars"]))]
    for name in (given["name"], *names):
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9])*", name):
            yield f"the name {name!r} must be letters, digits and single underscores between them"
    if given["name"] in RESERVED_OPERATIONS:
        yield "that name is taken; for a GEMM, use GEMM"
    for name in names:
        if not is_free_name(name) or names.count(name) > 1:
            yield f"the name {name!r} is taken, by C++, Python, Gemmery or the operation itself"
    columns = [*_PROBLEM_COLUMNS, *(size.lower() for size in given["sizes"])]
    for size in given["sizes"]:
        if columns.count(size.lower()) > 1:
            yield f"the size {size!r} is taken: problem files have that column, in any letter case"


def _in_sizes(given: Mapping[str, Any]) -> Iterator[str]:
    """Checks that a call gives each size, unless the size appears only in `Free` extents."""
    for restriction in given["restrictions"]:
        yield from _in_expression(restriction, given["sizes"])
    settings = given["settings"] or {}
    if not isinstance(settings, Mapping) or not all(type(n) is int for n in settings.values()):
        yield "settings must be a dict of whole numbers"
    defaulted = [name for name in settings if settings[name] != NO_DEFAULT]
    yield from (unknown("size", n, given["sizes"]) for n in settings if n not in given["sizes"])
    if defaulted != list(given["sizes"][len(given["sizes"]) - len(defaulted) :]):
        yield f"the settings {defaulted} must be the last of the sizes, in their order"
    extents = [x for tensor in given["tensors"] for x in tensor.shape]
    required = [x for tensor in given["tensors"] if not tensor.optional for x in tensor.shape]
    fixed = [x for x in (*extents, *given["restrictions"]) if not isinstance(x, Free)]
    only_free = {n for x in required for n in names_in(x)} - {n for x in fixed for n in names_in(x)}
    for size in given["sizes"]:
        if size not in required and size not in only_free and size not in settings:
            which = "required tensor" if size in extents else "tensor"
            yield f"no {which} has an extent that is {size!r} alone, so a call could not give it"


def _in_extremes(extremes: Collection[str]) -> Iterator[str]:
    return (unknown("extreme", x, KNOWN_EXTREMES) for x in extremes if x not in KNOWN_EXTREMES)


def _in_dtype(dtype: str) -> Iterator[str]:
    if dtype not in DTYPES:
        yield unknown("dtype", dtype, (name for name in DTYPES if DTYPES[name].bits >= 8))
    if DTYPES[dtype].bits < 8:
        yield f"{dtype} has less than a byte; declare the packed tensor as uint8"


def _in_expression(expression: object, sizes: Collection[str]) -> Iterator[str]:
    if not isinstance(expression, str | int):
        yield f"{expression!r} is neither a whole number nor an expression"
        return
    try:
        yield from (unknown("size", n, sizes) for n in names_in(expression) if n not in sizes)
    except ValueError as error:
        yield str(error)


def _in_tensor(tensor: Tensor, given: Mapping[str, Any]) -> Iterator[str]:
    if tensor.role not in ROLES:
        yield unknown("role", tensor.role, ROLES)
    if not isinstance(tensor.shape, tuple | list) or not 1 <= len(tensor.shape) <= MOST_DIMENSIONS:
        yield f"its shape must be a tuple of 1 to {MOST_DIMENSIONS} extents, not {tensor.shape!r}"
    limits = [tensor.fill.below] if isinstance(tensor.fill, Indices) else []
    for expression in (*tensor.shape, *limits):
        yield from _in_expression(expression, given["sizes"])
    for dtype in [tensor.dtype] if tensor.dtype else given["dtypes"]:
        yield from _in_dtype(dtype)
    if tensor.other_dtype not in (None, "same"):
        yield from _in_dtype(str(tensor.other_dtype))
    if tensor.other_dtype and tensor.role != "in":
        yield "only a tensor with the role 'in' can have an other_dtype"
    if tensor.optional and tensor.role == "inout":
        yield "a tensor with the role 'inout' cannot be optional"
    if not isinstance(tensor.extremes, tuple | list | None):
        yield "extremes must be a tuple; one of a single item needs a comma"
    yield from _in_extremes(tensor.extremes or ())
    if tensor.fill is not None:
        if tensor.role == "out":
            yield "an output has no fill; to read it too, give it the role 'inout'"
        yield from _in_function("fill", tensor.fill, ["random", "shape", "dtype", *given["sizes"]])


def _in_scalar(scalar: Scalar) -> Iterator[str]:
    if scalar.dtype not in SCALAR_DTYPES:
        yield unknown("dtype", scalar.dtype, SCALAR_DTYPES)
    if not isinstance(scalar.others, tuple | list | None):
        yield "others must be a tuple; one of a single item needs a comma"
    kind = Real if DTYPES[scalar.dtype].is_float else Integral
    for value in (scalar.default, *(scalar.others or ())):
        if not isinstance(value, kind) or not math.isfinite(value):
            yield f"{value!r} is no finite {scalar.dtype}"
        elif not scalar.is_float and not scalar.bounds[0] <= value <= scalar.bounds[1]:
            yield f"{value} is not from {scalar.bounds[0]} to {scalar.bounds[1]}"


def _in_function(what: str, function: Any, available: Collection[str]) -> Iterator[str]:
    if not callable(function):
        yield f"its {what} must be a function, not {function!r}"
    for name in unknown_arguments(function, available):
        yield f"its {what} takes an {unknown('argument', name, available)}"


def _in_functions(given: Mapping[str, Any]) -> Iterator[str]:
    numbers = ["dtype", *given["sizes"], *(scalar.name for scalar in given["scalars"])]
    everything = [*(t.name for t in given["tensors"] if t.role != "out"), *numbers]
    if isinstance(given["reference"], PyTorch) and not pytorch_name():
        yield "its reference needs PyTorch, which is not installed"
    baselines = given["baseline"] if isinstance(given["baseline"], tuple) else (given["baseline"],)
    if len(baselines) != 1 and {type(each) for each in baselines} != {PyTorch}:
        yield "a tuple of baselines must hold PyTorch functions"
    functions = [("baseline", each) for each in baselines if each is not None]
    for what, function in (("reference", given["reference"]), *functions):
        yield from _in_function(what, getattr(function, "function", function), everything)
    for function in given["hard_inputs"]:
        yield from _in_function("hard input", function, everything)
    for count in ("flops", "bytes_moved"):
        if given[count] is not None:
            yield from _in_function(count, given[count], numbers)
    outputs = [tensor.name for tensor in given["tensors"] if tensor.role != "in"]
    if isinstance(given["tolerance"], Mapping):
        yield from (unknown("output", n, outputs) for n in given["tolerance"] if n not in outputs)
    elif not isinstance(given["tolerance"], Tolerance | None):
        yield from _in_function("tolerance", given["tolerance"], numbers)
