"""A release's declared operations, and the Python function that each one gets."""

import keyword
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..runtime.dtypes import DTYPES
from .expressions import solve_sizes
from .kernels import Kernel


class Backward(NamedTuple):
    """The operation that computes another's gradients. Each mapping goes from its own names."""

    operation: str
    saved: Mapping[str, str]  # to the forward's tensors and numbers that it is given
    of_outputs: Mapping[str, str]  # to the forward's outputs whose gradients it is given
    of_inputs: Mapping[str, str]  # to the forward's inputs whose gradients it writes


class Parameter(NamedTuple):
    """A parameter of an operation's function."""

    name: str
    kind: str  # "Array", "bool", "int" or "float"
    is_required: bool
    default: float | None = None
    is_written: bool = False


class Declaration(NamedTuple):
    """What a caller needs to know of a declared operation."""

    name: str
    kernels: Sequence[Kernel]
    names: tuple[str, ...]  # of its tensors
    written: tuple[int, ...]  # the positions of those that it writes
    inputs: tuple[str, ...]  # those that it reads; none if some are optional
    sizes: tuple[str, ...]  # those that a call may pass
    not_scalars: frozenset[str]  # `names` and `sizes`
    passed_outputs: tuple[str, ...]  # those that are updated in place, or that give a size
    summary: str
    backward: Backward | None


def read_declarations(
    kernels: Iterable[Kernel], notes: Mapping[str, Mapping[str, Any]]
) -> dict[str, Declaration]:
    """Groups kernels by their declared operation. `notes` is a manifest's `operations`."""
    by_operation: dict[str, list[Kernel]] = {}
    for kernel in (kernel for kernel in kernels if kernel.tensors):
        by_operation.setdefault(kernel.operation, []).append(kernel)
    return {name: _declaration(its, notes.get(name, {})) for name, its in by_operation.items()}


def _declaration(kernels: Sequence[Kernel], notes: Mapping[str, Any]) -> Declaration:
    tensors, link = kernels[0].tensors, notes.get("backward")
    names = tuple(t["name"] for t in tensors)
    sizes = tuple(each["name"] for each in kernels[0].scalars if each.get("is_size"))
    return Declaration(
        kernels[0].operation,
        kernels,
        names,
        tuple(i for i, t in enumerate(tensors) if t["role"] != "in"),
        tuple(t["name"] for t in tensors if t["role"] != "out")
        * (not any(t.get("optional") for t in tensors)),
        sizes,
        frozenset(names + sizes),
        _passed_outputs(tensors, sizes),
        notes.get("description", ""),
        Backward(*(link[key] for key in Backward._fields)) if link else None,
    )


def _passed_outputs(tensors: Sequence[Mapping[str, Any]], sizes: Sequence[str]) -> tuple[str, ...]:
    def sizes_shown(given: Sequence[Mapping[str, Any]]) -> set[str]:
        extents = ((extent, 1) for tensor in given for extent in tensor["shape"])
        return set(solve_sizes(extents, dict.fromkeys(sizes, 1)))

    given = [t for t in tensors if t["role"] != "out" and not t.get("optional")]
    for output in (t for t in tensors if t["role"] == "out"):
        if sizes_shown([*given, output]) != sizes_shown(given):
            given.append(output)
    return tuple(t["name"] for t in given if t["role"] != "in")


def with_functions(declarations: Mapping[str, Declaration]) -> list[Declaration]:
    """Those that get a function, which are the user's own."""
    own = (each for each in declarations.values() if not each.kernels[0].has_method)
    return [each for each in own if not keyword.iskeyword(each.name)]


def parameters_of(declared: Declaration) -> list[Parameter]:
    """The inputs, the outputs that give a size and so cannot be allocated, and then the numbers."""
    kernel = declared.kernels[0]
    parameters = [
        Parameter(t["name"], "Array", not t.get("optional"), is_written=t["role"] != "in")
        for t in kernel.tensors
        if t["role"] == "in" or t["name"] in declared.passed_outputs
    ]
    parameters.sort(key=lambda each: not each.is_required)
    for scalar in kernel.scalars:
        default, kind = scalar["default"], "float" if DTYPES[scalar["dtype"]].is_float else "int"
        if kind == "int" and (type(default) is bool or scalar.get("limits") == [0, 1]):
            kind = "bool"
        default = {"bool": bool, "int": int, "float": float}[kind](default)
        is_derived = scalar.get("is_size")  # if it is left out, the tensors may show it
        parameters.append(Parameter(scalar["name"], kind, False, None if is_derived else default))
    return parameters


def function_source(declared: Declaration) -> str:
    """The definition of an operation's function, in a module that has `_run` and `Array`."""
    parameters = parameters_of(declared)
    more = "more_" if any(each.name == "more" for each in parameters) else "more"
    listed, passed = [], [repr(declared.name)]
    for name, kind, is_required, default, _ in parameters:
        optional = f"{' | None' * (default is None)} = {default!r}"
        listed.append(f"{name}: {kind}{optional * (not is_required)}")
        passed.append(f"{name}={name}")
    if declared.inputs == tuple(each.name for each in parameters if each.kind == "Array"):
        passed[1 : 1 + len(declared.inputs)] = declared.inputs  # which is the quickest call
    count = len(declared.written)
    returned = "Array" if count == 1 else f"tuple[{', '.join(['Array'] * count)}]"
    lines = (line.encode("unicode_escape").decode() for line in _documentation(declared, more))
    text = "\n".join(lines).replace('"', '\\"')
    return (
        f"def {declared.name}({', '.join(listed)}, **{more}: Any) -> {returned}:\n"
        + textwrap.indent(f'"""{text}\n"""\n', "    ")
        + f"    return _run({', '.join(passed)}, **{more})\n"
    )


def _documentation(declared: Declaration, more: str) -> Iterator[str]:
    kernel = declared.kernels[0]

    def described(position: int) -> str:
        tensor = kernel.tensors[position]
        dtypes = dict.fromkeys(each.tensors[position]["dtype"] for each in declared.kernels)
        shape = ", ".join(map(str, tensor["shape"]))
        remarks = [", updated in place"] * (tensor["role"] == "inout")
        remarks += [", or None"] * bool(tensor.get("optional"))
        return f"    {tensor['name']}: {' or '.join(dtypes)} of shape ({shape}){''.join(remarks)}"

    yield from (declared.summary.strip() or f"Runs {declared.name}.").splitlines()
    yield from ("", "Args:")
    for each in parameters_of(declared):
        if each.kind == "Array":
            yield described(declared.names.index(each.name))
        else:
            yield f"    {each.name}: {'a size' if each.name in declared.sizes else each.kind}"
    yield f"    {more}: an output to write to, by its name; or `kernel` and `options`"
    yield from ("", "Returns:", *map(described, declared.written))
    if declared.backward:
        inputs = ", ".join(declared.backward.of_inputs.values())
        yield from ("", f"PyTorch's autograd gets gradients for {inputs}.")


def function_for(declared: Declaration, run: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the function that `function_source` defines."""
    names: dict[str, Any] = {"_run": run}
    exec(f"from __future__ import annotations\n{function_source(declared)}", names)
    function: Callable[..., Any] = names[declared.name]
    return function
