"""`Library.run`: any operation, by the tensors and the scalars that its kernels declare."""

import functools
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from ..runtime.abi import ABSENT, Binary, View, declared_arguments
from ..runtime.dtypes import DTYPES
from ..runtime.errors import OperandError, UnsupportedError
from ..runtime.plans import Arrays, Call, describes
from .caller import Caller
from .declarations import Declaration
from .expressions import evaluate, solve_sizes
from .kernels import Kernel, find_kernels


class DeclaredCalls(Caller):
    """The method for any operation, such as one that a user has declared."""

    _declarations: Mapping[str, Declaration]

    def run(
        self,
        /,
        operation: str,
        *arrays: Any,
        kernel: str | None = None,
        options: str | None = None,
        **named: Any,
    ) -> Any:
        """Runs any operation. Its tensors go in their order or by name, and its scalars by name.

        Returns the output, or a tuple of several. In a declared operation, a tensor that is None or
        is left out is allocated if it is an output, and absent if it is an optional input.
        """
        site: tuple[Any, ...] = (self, operation, kernel, options, *named)
        given: Sequence[Any] = arrays
        sizes: tuple[Any, ...] = ()
        declared = named and self._declarations.get(operation)
        if declared and not declared.not_scalars.isdisjoint(named):
            arrays = _in_order(declared, arrays, named)
            if declared.sizes:
                sizes = tuple([(name, named.pop(name)) for name in declared.sizes if name in named])
            given = [array for array in arrays if array is not None]
            site += (*sizes, *map(type, arrays))
        call = self, operation, arrays, kernel, options, named, sizes
        if given and (repeat := self._repeaters.get(type(given[0]))):
            return repeat(site, given, _launch, call, scalars=(*named.values(),) if named else ())
        return _launch(call)


def _launch(given: tuple[Any, ...]) -> Any:
    library, operation, arrays, kernel, options, scalars, sizes = given
    declared = library._declarations.get(operation)
    written = declared.written if declared else (len(arrays) - 1,)
    if declared and len(arrays) < len(declared.names):
        arrays = _in_order(declared, arrays, {})
    call, settings = "run", (operation, kernel, options, (*scalars, *sizes), *scalars.values())
    if not arrays or arrays[0] is None:
        # A call's first array decides its framework and device, so the Nones go to the end.
        present = [at for at, array in enumerate(arrays) if array is not None]
        if not present:
            known = "" if declared else f"; names work only for {list(library._declarations)}"
            raise OperandError(f"operands: {operation} was given no tensor{known}")
        shift, count = present[0], len(arrays)
        call, settings = "run_rotated", (shift, *settings)
        arrays = arrays[shift:] + arrays[:shift]
        written = tuple([(at - shift) % count for at in written])
    outputs = library._call(call, arrays, written, settings)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _in_order(
    declared: Declaration, arrays: tuple[Any, ...], named: dict[str, Any]
) -> tuple[Any, ...]:
    """Lists a call's tensors in their declared order, and takes the named ones out of `named`."""
    if not arrays:
        return tuple([named.pop(name, None) for name in declared.names])
    unnamed = [name for name in declared.inputs if name not in named]
    if len(arrays) == len(unnamed):  # The inputs alone may be given, wherever the outputs stand.
        given = dict(zip(unnamed, arrays, strict=True))
    else:
        given = dict(zip(declared.names, arrays, strict=False))
    for name in declared.names:
        if name in named:
            if name in given:
                raise OperandError(f"operands: {declared.name} was given {name} twice")
            given[name] = named.pop(name)
    return tuple([given.get(name) for name in declared.names]) + arrays[len(declared.names) :]


def unpacked(call: str, arrays: Sequence[Any], settings: Sequence[Any]) -> tuple[Any, ...]:
    """Takes a call of `run` apart: its operation, its arrays in order, and its numbers by name."""
    shift = settings[0] if call == "run_rotated" else 0
    operation, _, _, names, *values = settings[call == "run_rotated" :]
    numbers = {**dict(zip(names, values, strict=False)), **dict(names[len(values) :])}
    return operation, [*arrays[-shift:], *arrays[:-shift]], numbers


@describes("run", first_scalar=4)
def _run(binary: Binary, arrays: Arrays, *settings: Any) -> Call:
    return _run_rotated(binary, arrays, 0, *settings)


@describes("run_rotated", first_scalar=5)
def _run_rotated(
    binary: Binary,
    arrays: Arrays,
    shift: int,
    operation: str,
    kernel: str | None,
    options: str | None,
    names: Sequence[Any],
    *values: float,
) -> Call:
    """Describes a call whose first `shift` operands were moved to the end of its arrays.

    `names` has the name of each value, and then a name and a value for each size that is passed.
    The library checks the tensors itself, so that C and Python agree.
    """
    names, passed = names[: len(values)], dict(names[len(values) :])
    places = [(i - shift) % len(arrays) for i in range(len(arrays))]
    held = (t for each in find_kernels(binary, operation=operation) for t in each.tensors)
    arrays.takes_uint32 = any(tensor["dtype"] == "uint32" for tensor in held)
    given = [arrays.optional(f"operand {i}", at) for i, at in enumerate(places)]
    declared = _declared_kernel(binary, operation, given)
    if declared is None:
        if names:
            raise OperandError(f"scalar: this library has no {operation} with {', '.join(names)}")
        views = [arrays.view(f"operand {i}", at) for i, at in enumerate(places)]
        return Call(operation, views, None, kernel, options)

    scalars = {scalar["name"]: scalar for scalar in declared.scalars}
    if unknown := [name for name in names if name not in scalars]:
        raise OperandError(
            f"scalar: {operation} has no {unknown[0]}; it has {list(scalars)}, and the tensors "
            + ", ".join(tensor["name"] for tensor in declared.tensors)
        )
    arguments = declared_arguments(
        {name: scalar["dtype"] for name, scalar in scalars.items()},
        {name: scalar["default"] for name, scalar in scalars.items()},
    )
    _write_scalars(arguments, [scalars[name] for name in passed], list(passed.values()))
    for view, tensor in zip(given, declared.tensors, strict=False):
        if not view and not tensor.get("optional") and tensor["role"] != "out":
            raise OperandError(f"operands: {operation} also needs {tensor['name']}")
    sizes = _sizes(declared, given, passed)
    for name in (name for name, scalar in scalars.items() if scalar.get("is_size")):
        if name not in sizes:
            raise OperandError(f"scalar: {operation} also needs {name}")
        if isinstance(sizes[name], Integral):  # A traced size is never launched.
            setattr(arguments, name, sizes[name])
    views = [view or ABSENT for view in given]
    for position, tensor in enumerate(declared.tensors):
        if not given[position] and not tensor.get("optional"):
            name, shape = tensor["name"], _output_shape(tensor, sizes)
            views[position] = arrays.output(name, places[position], shape, tensor["dtype"])
    write = functools.partial(_write_scalars, arguments, [scalars[name] for name in names])
    write(values)
    return Call(operation, views, arguments, kernel, options, write_scalars=write)


def _declared_kernel(binary: Binary, operation: str, views: Sequence[View | None]) -> Kernel | None:
    """A kernel whose tensors have the views' dtypes, or None if the operation is not declared."""
    held = [kernel for kernel in find_kernels(binary, operation=operation) if kernel.tensors]
    given = [view.dtype if view else "None" for view in views]
    taken = {tuple(tensor["dtype"] for tensor in kernel.tensors): kernel for kernel in held}
    fitting = [
        kernel
        for kernel in taken.values()
        if all(
            found in (tensor["dtype"], tensor.get("other_dtype"), "None")
            for found, tensor in zip(given, kernel.tensors, strict=False)
        )
    ]
    if held and not fitting:
        raise UnsupportedError(
            f"dtype: the tensors are {', '.join(given)}; this library's {operation} takes "
            + " or ".join(", ".join(dtypes) for dtypes in taken)
        )
    if len(fitting) > 1:
        raise OperandError(f"dtype: {operation} has several output types; pass the outputs")
    return fitting[0] if fitting else None


def _sizes(
    kernel: Kernel, views: Sequence[View | None], passed: Mapping[str, int | None]
) -> dict[str, int]:
    """The sizes that are passed, those that the given tensors show, and then the defaults."""
    extents: list[tuple[str | int, int]] = []
    for view, tensor in zip(views, kernel.tensors, strict=False):
        if view and len(view.shape) != len(tensor["shape"]):
            raise OperandError(
                f"rank: {tensor['name']} has rank {len(view.shape)}, not {len(tensor['shape'])}"
            )
        extents += zip(tensor["shape"], view.shape, strict=True) if view else ()
    sizes = solve_sizes(extents, {name: int(x) for name, x in passed.items() if x is not None})
    defaults = (each for each in kernel.scalars if each.get("is_size") and each["default"] >= 0)
    return solve_sizes(extents, {each["name"]: each["default"] for each in defaults} | sizes)


def _output_shape(tensor: Mapping[str, Any], sizes: Mapping[str, int]) -> tuple[int, ...]:
    try:
        return tuple(max(evaluate(extent, sizes), 0) for extent in tensor["shape"])
    except KeyError as size:
        raise OperandError(f"operands: pass {tensor['name']}, since it gives {size}") from None


def _write_scalars(
    arguments: Any, scalars: Sequence[Mapping[str, Any]], values: Sequence[Any]
) -> None:
    """Checks each value against its scalar's declaration, and stores it in the argument struct."""
    for scalar, value in zip(scalars, values, strict=True):
        name, dtype = scalar["name"], DTYPES[scalar["dtype"]]
        if value is None:
            fits, value = True, scalar["default"]
        elif dtype.is_float:
            fits, span = isinstance(value, (float, Real)), ""
        else:
            half = 2 ** (dtype.bits - 1)
            least, most = scalar.get("limits") or (-half, half - 1)
            fits = isinstance(value, (int, Integral)) and least <= int(value) <= most
            span = f", from {least} to {most}"
        if not fits:
            raise OperandError(f"scalar: {name} is {value!r}, and must be {scalar['dtype']}{span}")
        setattr(arguments, name, value)
