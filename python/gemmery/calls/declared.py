"""`Library.run`: any operation, by the tensors and the scalars that its kernels declare."""

import functools
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

from ..runtime.abi import ABSENT, Binary, View, declared_arguments
from ..runtime.dtypes import DTYPES
from ..runtime.errors import OperandError, UnsupportedError
from ..runtime.plans import Arrays, Call, describes
from ..runtime.release import Release
from .caller import Caller
from .expressions import evaluate
from .kernels import Kernel, find_kernels


class Tensors(NamedTuple):
    """A declared operation's tensors."""

    names: tuple[str, ...]
    written: tuple[int, ...]  # the positions of those that it writes
    inputs: tuple[str, ...]  # those that it reads; none if some are optional


Roles = dict[str, Tensors]


def roles_in(release: Release) -> Roles:
    kernels = (each for part in release.parts.values() for each in find_kernels(part.binary))
    declared = {kernel.operation: kernel.tensors for kernel in kernels if kernel.tensors}
    return {
        operation: Tensors(
            tuple(t["name"] for t in tensors),
            tuple(i for i, t in enumerate(tensors) if t["role"] != "in"),
            tuple(t["name"] for t in tensors if t["role"] != "out")
            * (not any(t.get("optional") for t in tensors)),
        )
        for operation, tensors in declared.items()
    }


class DeclaredCalls(Caller):
    """The method for any operation, such as one that a user has declared."""

    _roles: Roles

    def run(
        self,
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
        tensors = self._roles.get(operation)
        written = tensors.written if tensors else (len(arrays) - 1,)
        if tensors and (named or len(arrays) < len(tensors.names)):
            arrays = _in_order(operation, tensors, arrays, named)
        call = "run"
        settings = (operation, kernel, options, tuple(named)) + tuple(named.values())  # noqa: RUF005
        if not arrays or arrays[0] is None:
            # A call's first array decides its framework and device, so the Nones go to the end.
            given = [at for at, array in enumerate(arrays) if array is not None]
            if not given:
                known = "" if tensors else f"; names work only for {list(self._roles)}"
                raise OperandError(f"operands: {operation} was given no tensor{known}")
            shift, count = given[0], len(arrays)
            call, settings = "run_rotated", (shift, *settings)
            arrays = arrays[shift:] + arrays[:shift]
            written = tuple([(at - shift) % count for at in written])
        outputs = self._call(call, arrays, written, settings)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _in_order(
    operation: str, tensors: Tensors, arrays: tuple[Any, ...], named: dict[str, Any]
) -> tuple[Any, ...]:
    """Lists a call's tensors in their declared order, and takes the named ones out of `named`."""
    unnamed = [name for name in tensors.inputs if name not in named]
    if len(arrays) == len(unnamed):  # The inputs alone may be given, wherever the outputs stand.
        given = dict(zip(unnamed, arrays, strict=True))
    else:
        given = dict(zip(tensors.names, arrays, strict=False))
    for name in tensors.names:
        if name in named:
            if name in given:
                raise OperandError(f"operands: {operation} was given {name} twice")
            given[name] = named.pop(name)
    return tuple([given.get(name) for name in tensors.names]) + arrays[len(tensors.names) :]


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
    names: Sequence[str],
    *values: float,
) -> Call:
    """Describes a call whose first `shift` operands were moved to the end of its arrays.

    The library checks the tensors itself, so that C and Python agree.
    """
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
    views = [view or ABSENT for view in given]
    for position, tensor in enumerate(declared.tensors):
        if given[position] or tensor.get("optional"):
            continue
        if tensor["role"] != "out":
            raise OperandError(f"operands: {operation} also needs {tensor['name']}")
        shape = _output_shape(tensor, declared, given)
        views[position] = arrays.output(tensor["name"], places[position], shape, tensor["dtype"])

    arguments = declared_arguments(
        {name: scalar["dtype"] for name, scalar in scalars.items()},
        {name: scalar["default"] for name, scalar in scalars.items()},
    )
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


def _output_shape(
    tensor: Mapping[str, Any], kernel: Kernel, views: Sequence[View | None]
) -> tuple[int, ...]:
    """The shape of an output that was left out, from the sizes that the given tensors show."""
    sizes: dict[str, int] = {}
    for view, given in zip(views, kernel.tensors, strict=False):
        if view is None:
            continue
        if len(view.shape) != len(given["shape"]):
            raise OperandError(
                f"rank: {given['name']} has rank {len(view.shape)}, not {len(given['shape'])}"
            )
        sizes |= dict(zip(given["shape"], view.shape, strict=True))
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
        if dtype.is_float:
            fits, span = isinstance(value, (float, Real)), ""
        else:
            half = 2 ** (dtype.bits - 1)
            least, most = scalar.get("limits") or (-half, half - 1)
            fits = isinstance(value, (int, Integral)) and least <= int(value) <= most
            span = f", from {least} to {most}"
        if not fits:
            raise OperandError(f"scalar: {name} is {value!r}, and must be {scalar['dtype']}{span}")
        setattr(arguments, name, value)
