"""Describes the calls that are no GEMM: by the signature that their kernels report, if any."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from ..runtime.abi import Binary, View, declared_arguments
from ..runtime.dtypes import DTYPES
from ..runtime.errors import OperandError, UnsupportedError
from ..runtime.plans import Arrays, Call, describes
from .expressions import evaluate
from .operands import Settings, as_matrix, check_out_dtype, check_settings

Signature = Mapping[str, Any]  # the "signature" in a kernel's traits


def roles_in(binary: Binary) -> dict[str, tuple[int, tuple[int, ...]]]:
    """For each declared operation, how many tensors it has and the positions that it writes."""
    declared = {
        traits["operation"]: traits["signature"]["tensors"]
        for traits in binary.traits.values()
        if "signature" in traits
    }
    return {
        operation: (len(tensors), tuple(i for i, t in enumerate(tensors) if t["role"] != "in"))
        for operation, tensors in declared.items()
    }


@describes("run")
def _run(
    binary: Binary,
    arrays: Arrays,
    operation: str,
    kernel: str | None,
    options: str | None,
    names: Sequence[str],
    *values: float,
) -> Call:
    """The library itself checks the tensors, so that C and Python agree."""
    check_settings(Settings(kernel=kernel, options=options))
    given = max(i for i in range(len(arrays)) if arrays.has(i)) + 1
    views = [arrays.view(f"operand {i}", i) for i in range(given)]
    signature = _signature_for(binary, operation, views)
    if signature is None:
        if names:
            raise OperandError(f"scalar: this library has no {operation} with {', '.join(names)}")
        return Call(operation, views, None, kernel, options)

    for missing in signature["tensors"][given:]:
        if missing["role"] != "out":
            raise OperandError(f"operands: {operation} also needs {missing['name']}")
        shape = _shape(missing, signature, views)
        views.append(arrays.output(missing["name"], len(views), shape, missing["dtype"]))
    arguments = _arguments(operation, signature, dict(zip(names, values, strict=True)))
    return Call(operation, views, arguments, kernel, options)


@describes("elementwise")
def _elementwise(binary: Binary, arrays: Arrays, op: str, out_dtype: str | None) -> Call:
    last = len(arrays) - 1
    views = [arrays.view("input", i) for i in range(last)]
    shape, dtype = views[0].shape, out_dtype or views[0].dtype
    views.append(arrays.optional("out", last) or arrays.output("out", last, shape, dtype))
    check_out_dtype(out_dtype, views[-1])
    if any(view.shape != shape for view in views) or not shape:
        raise OperandError(f"shape: {[v.shape for v in views]} must be one, with a dimension")
    matrices = [as_matrix("an operand", view) for view in views]
    return Call(f"elementwise_{op}_to_{views[-1].dtype}", matrices)


def _signature_for(binary: Binary, operation: str, views: Sequence[View]) -> Signature | None:
    """That of the kernels whose dtypes are the tensors'. None for an operation without one."""
    held = [
        traits["signature"]
        for traits in binary.traits.values()
        if traits["operation"] == operation and "signature" in traits
    ]
    given = [view.dtype for view in views]
    taken = {tuple(t["dtype"] for t in each["tensors"]): each for each in held}
    fitting = [each for dtypes, each in taken.items() if list(dtypes) == given[: len(dtypes)]]
    fitting = fitting or [each for d, each in taken.items() if list(d[: len(given)]) == given]
    if held and not fitting:
        raise UnsupportedError(
            f"dtype: the tensors are {', '.join(given)}; this library's {operation} takes "
            + " or ".join(", ".join(dtypes) for dtypes in taken)
        )
    if len(fitting) > 1:
        raise OperandError(f"dtype: {operation} has several output types; pass the outputs")
    return fitting[0] if fitting else None


def _shape(
    tensor: Mapping[str, Any], signature: Signature, views: Sequence[View]
) -> tuple[int, ...]:
    sizes: dict[str, int] = {}
    for view, given in zip(views, signature["tensors"], strict=False):
        if len(view.shape) != len(given["shape"]):
            raise OperandError(
                f"rank: {given['name']} has rank {len(view.shape)}, not {len(given['shape'])}"
            )
        sizes |= dict(zip(given["shape"], view.shape, strict=True))
    try:
        return tuple(max(evaluate(extent, sizes), 0) for extent in tensor["shape"])
    except KeyError as size:
        raise OperandError(f"operands: pass {tensor['name']}, since it gives {size}") from None


def _arguments(operation: str, signature: Signature, given: Mapping[str, float]) -> Any:
    dtypes = {scalar["name"]: scalar["dtype"] for scalar in signature["scalars"]}
    limits = {scalar["name"]: scalar.get("limits") for scalar in signature["scalars"]}
    for name, value in given.items():
        if name not in dtypes:
            raise OperandError(f"scalar: {operation} has no {name}; it has {list(dtypes)}")
        dtype = DTYPES[dtypes[name]]
        least, most = limits[name] or (-(2 ** (dtype.bits - 1)), 2 ** (dtype.bits - 1) - 1)
        fits = isinstance(value, Integral) and least <= int(value) <= most
        if not (isinstance(value, Real) if dtype.is_float else fits):
            span = "" if dtype.is_float else f", from {least} to {most}"
            raise OperandError(f"scalar: {name} is {value!r}, and must be {dtypes[name]}{span}")
    defaults = {scalar["name"]: scalar["default"] for scalar in signature["scalars"]}
    return declared_arguments(dtypes, {**defaults, **given})
