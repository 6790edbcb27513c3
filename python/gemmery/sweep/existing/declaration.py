"""Builds the operation that a kernel block declares."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from gemmery.calls.expressions import evaluate
from gemmery.contracts.operands import EXTREMES
from gemmery.contracts.operation import Operation
from gemmery.contracts.signature import Scalar
from gemmery.contracts.tolerance import Tolerance
from gemmery.errors import InputError, unknown
from gemmery.files import digest, user_path
from gemmery.operations.declared.blas import LIBRARIES, with_blas_baseline
from gemmery.operations.declared.default_tolerance import MeasuredReference
from gemmery.operations.declared.functions import PyTorch, bound, unknown_arguments
from gemmery.operations.declared.mistakes import is_free_name
from gemmery.operations.declared.operation import declare_operation
from gemmery.operations.declared.signature import NO_DEFAULT
from gemmery.operations.declared.tensors import Indices, Tensor, Uniform
from gemmery.plugins import load_module
from gemmery.runtime.dtypes import DTYPES
from gemmery.sweep.documents import Entry
from gemmery.sweep.existing.arguments import Argument
from gemmery.sweep.existing.dtypes import by_dtype, one_of
from gemmery.sweep.expressions import Expression, Vocabulary
from gemmery.sweep.restrictions import listed

DECLARING_KEYS = ("sizes", "reference", "tolerance", "extremes", "baseline", "flops")
FROM_THE_FORWARD = "the gradient of the forward's"  # a backward's default reference
_TOLERANCE_KEYS = ("relative", "absolute")
ONLY_SIZE = "extent"  # the size that a kernel gets if all its shapes are constant
_LARGEST_EXPONENT, _MOST_ELEMENTS, _MOST_POINTS = 14, 1 << 18, 1 << 24  # bounds of an edge case


class _Functions:
    """Loads the functions that a sweep names as `file.py:name`. Each file runs once."""

    def __init__(self) -> None:
        self.digests: list[str] = []
        self._load = functools.cache(load_module)

    def named(self, entry: Entry, default: str, available: Sequence[str]) -> Any:
        if entry.value is FROM_THE_FORWARD:
            return lambda **arguments: None  # `link_backward` puts the real one in its place
        file, colon, name = entry.text().rpartition(":")
        file, name = (file, name) if colon else (name, default)
        if not (path := Path(entry.source).parent / user_path(file)).is_file():
            raise entry.error(f"there is no file {str(path)!r}; write it as in file.py:{default}")
        try:
            module, source_digest = self._load(path.absolute())
        except InputError as error:
            raise entry.error(str(error)) from None
        self.digests.append(source_digest)
        held = {k: x for k, x in vars(module).items() if callable(x) or isinstance(x, PyTorch)}
        if name not in held:
            raise entry.error(f"in {file}, {unknown('function', name, held)}")
        for stray in unknown_arguments(getattr(held[name], "function", held[name]), available):
            raise entry.error(f"{name} takes an {unknown('argument', stray, available)}")
        return held[name]


def declare(
    block: Entry,
    name: str,
    dtypes: Sequence[str],
    sizes: Sequence[str],
    arguments: Sequence[Argument],
    restrictions: Sequence[Expression],
) -> tuple[Operation, tuple[int, ...]]:
    """Return the operation, and the sizes of its only problem if all shapes are constant."""
    fields, functions = block.fields(), _Functions()
    if "reference" not in fields:
        raise block.error("the key 'reference' is missing; write it as in file.py:reference")
    operands = [each for each in arguments if each.is_operand]
    if not any(each.role in ("out", "inout") for each in operands):
        raise fields["arguments"].error("none is a tensor with the role 'out' or 'inout'")
    if operands[0].is_optional:  # A call's device and dtype come from its first tensor.
        first = next((x for x in operands if x.role == "in" and not x.is_optional), operands[0])
        operands.sort(key=lambda each: each is not first)
    for size in (size for size in sizes if not is_free_name(size)):
        where = fields.get("sizes", fields["arguments"])
        raise where.error(f"the name {size!r} is taken, by C++, Python or Gemmery; rename the size")
    _check_names(arguments, sizes)
    shapes = [_shape(each) for each in operands]
    texts = [each.text for each in restrictions]
    only_problem: tuple[int, ...] = ()
    if not sizes:
        sizes, only_problem = [ONLY_SIZE], (evaluate(shapes[0][0], {}),)
        texts.append(f"{ONLY_SIZE} == {only_problem[0]}")
        shapes[0] = (ONLY_SIZE, *shapes[0][1:])
    tensors = [
        Tensor(
            each.name,
            shape,
            "in" if each.role == "constant" else each.role,
            each.dtype or None,
            _fill(each, sizes, functions, dtypes),
            optional=each.is_optional,
        )
        for each, shape in zip(operands, shapes, strict=True)
    ]
    numbers = [each for each in arguments if each.role == "scalar"]
    derived = {
        each.name: each.expression.value
        for each in arguments
        if each.expression and each.expression.names <= set(sizes)
    }
    inputs = [tensor.name for tensor in tensors if tensor.role != "out"]
    available = list(dict.fromkeys([*inputs, *(n.name for n in numbers), *derived, *sizes]))
    given = functions.named(fields["reference"], "reference", [*available, "dtype"])
    measured = MeasuredReference(getattr(given, "function", given), tensors, derived)
    scalars = [_scalar(each, measured.reference, shapes) for each in numbers]
    baseline = fields.get("baseline")
    is_blas = baseline is not None and baseline.text().lower() in LIBRARIES
    own = None
    if baseline and not is_blas:
        own = functions.named(
            baseline, "baseline", [n for n in available if n not in derived or n in sizes]
        )
    flops = Vocabulary(sizes).read(fields["flops"]).text if "flops" in fields else 0
    outputs = [tensor.name for tensor in tensors if tensor.role != "in"]
    bounds = by_dtype(fields["tolerance"], dtypes) if "tolerance" in fields else {}
    measured.stated = stated_by = {d: _tolerances(x, outputs) for d, x in bounds.items()}
    is_stated = all(len(stated_by.get(dtype, ())) == len(outputs) for dtype in dtypes)
    extents = {x for tensor in tensors if not tensor.optional for x in tensor.shape}
    asked = listed(fields.get("extremes"))
    extremes = ["large", "tiny", *(one_of(x, "extreme", EXTREMES) for x in asked)]
    try:
        operation = declare_operation(
            name=name,
            dtypes=dtypes,
            sizes=tuple(sizes),
            tensors=tensors,
            scalars=scalars,
            settings={size: NO_DEFAULT for size in sizes if size not in extents},
            restrictions=texts,
            reference=PyTorch(measured) if isinstance(given, PyTorch) else measured,
            tolerance=(lambda dtype: stated_by[dtype]) if is_stated else measured.tolerances,
            extremes=extremes,
            edge_cases=_whole_tile_cases(sizes, shapes, texts),
            flops=lambda **sizes: evaluate(flops, sizes),
            baseline=own,
        )
    except InputError as error:
        raise block.error(str(error)) from None
    if baseline and is_blas:
        try:
            operation = with_blas_baseline(operation)
        except InputError as error:
            raise baseline.error(str(error)) from None
    stated = [fields[key].value for key in ("arguments", *DECLARING_KEYS) if key in fields]
    operation.source_digest = digest(functions.digests, stated, texts)[:16]
    return operation, only_problem


def _check_names(arguments: Sequence[Argument], sizes: Sequence[str]) -> None:
    taken = list(sizes)
    for each in (each for each in arguments if each.role not in ("stride", "none", "text", "list")):
        if each.role == "derived" and each.name not in taken[len(sizes) :]:
            continue  # A derived argument may have the name of the size that it passes.
        if each.name in taken or not is_free_name(each.name):
            raise each.entry.error(
                f"the name {each.name!r} is taken, by a size, an argument, C++, Python or Gemmery. "
                "Any other will do, since arguments go by their order"
            )
        taken.append(each.name)


def _shape(argument: Argument) -> tuple[str, ...]:
    """Return the shape that a caller sees, which lacks the axis of partial results."""
    shape = [extent.text for extent in argument.shape]
    if argument.reduce:
        del shape[argument.reduced_axis]
    return tuple(shape) or ("1",)


def _whole_tile_cases(
    sizes: Sequence[str], shapes: Sequence[Sequence[str]], restrictions: Sequence[str]
) -> list[Mapping[str, int]]:
    """Pick small edge cases with sizes 2^n and 3 * 2^n, for kernels that need whole tiles."""

    def suits(case: Mapping[str, int]) -> bool:
        elements = [math.prod(evaluate(extent, case) for extent in shape) for shape in shapes]
        is_small = max(elements) <= _MOST_ELEMENTS and math.prod(case.values()) <= _MOST_POINTS
        return is_small and min(elements) > 0 and all(evaluate(x, case) for x in restrictions)

    def cases(times: int) -> Iterator[Mapping[str, int]]:
        for log in range(_LARGEST_EXPONENT, 0, -1):
            yield dict.fromkeys(sizes, 2**log) | {sizes[0]: times * 2**log}

    return [case for times in (1, 3) for case in islice(filter(suits, cases(times)), 1)]


def _real(entry: Entry) -> float:
    try:
        if math.isfinite(number := float(entry.text())):
            return number
    except ValueError:
        pass
    raise entry.error(f"expected a number, not {entry.text()!r:.60}")


def _scalar(
    number: Argument, reference: Callable[..., Any], shapes: Sequence[Sequence[str]]
) -> Scalar:
    """Declare a scalar. An integer that is an extent, or unused by the reference, is not varied."""
    is_float, others = DTYPES[number.dtype].is_float, None
    if number.others:
        others = tuple(_real(x) if is_float else x.whole_number() for x in listed(number.others))
    elif not is_float:
        is_named = number.name in bound(reference, {number.name: 0}).keywords
        is_extent = number.number > 1 and any(str(number.number) in shape for shape in shapes)
        others = () if is_extent or not is_named else None
    return Scalar(number.name, number.number, number.dtype, others, number.limits)


def _tolerances(entry: Entry, outputs: Sequence[str]) -> dict[str, Tolerance]:
    """Read one tolerance for all the outputs, or a mapping from some outputs to their own."""
    if isinstance(entry.value, dict) and not entry.fields().keys() <= set(_TOLERANCE_KEYS):
        by_output = {name.lower(): name for name in outputs}
        fields = entry.fields((*_TOLERANCE_KEYS, *by_output))
        if fields.keys() <= by_output.keys():
            return {by_output[key]: _tolerance(field) for key, field in fields.items()}
    return dict.fromkeys(outputs, _tolerance(entry))


def _tolerance(entry: Entry) -> Tolerance:
    keys = _TOLERANCE_KEYS
    fields = entry.fields(keys) if isinstance(entry.value, dict) else dict.fromkeys(keys, entry)
    relative, absolute = (_real(fields[key]) if key in fields else 0 for key in keys)
    if min(relative, absolute) < 0:
        raise entry.error("it cannot be negative")
    return Tolerance(relative, absolute)


def _fill(
    argument: Argument, sizes: Sequence[str], functions: _Functions, dtypes: Sequence[str]
) -> Callable[..., Any] | None:
    if (entry := argument.fill) is None:
        return None
    if isinstance(entry.value, str):
        function: Callable[..., Any] = functions.named(
            entry, "fill", ["random", "shape", "dtype", *sizes]
        )
        return function
    fields = entry.fields(("min", "max", "below"))
    if fields.keys() == {"below"}:
        return Indices(Vocabulary(sizes).read(fields["below"]).text)
    if fields.keys() != {"min", "max"} or _real(fields["min"]) > _real(fields["max"]):
        raise entry.error("give {min, max} in that order of size, or {below}, or file.py:function")
    is_whole = not DTYPES[argument.dtype or dtypes[0]].is_float  # an integer's range includes `max`
    return Uniform(_real(fields["min"]), _real(fields["max"]) + is_whole)
