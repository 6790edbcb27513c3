"""Matches a sweep's `backward` with its forward operation, by the names of their arguments."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields as fields_of
from dataclasses import replace

from gemmery.calls.declarations import Backward
from gemmery.contracts.operands import Operand
from gemmery.contracts.operation import Operation
from gemmery.files import digest
from gemmery.operations.declared.backward import BackwardChecker, Forward
from gemmery.operations.declared.checker import DeclaredChecker
from gemmery.operations.declared.default_tolerance import MeasuredReference
from gemmery.operations.declared.functions import PyTorch
from gemmery.operations.declared.operation import Declared
from gemmery.operations.declared.tensors import Tensor, Uniform
from gemmery.operations.pytorch import pytorch_name
from gemmery.sweep.documents import Entry
from gemmery.sweep.existing.declaration import FROM_THE_FORWARD, ONLY_SIZE
from gemmery.sweep.problems import Problem

_GRADIENT_NAMES = ("d{}", "d_{}", "grad_{}", "{}_grad")
_SAMPLE_SIZES = range(384, 1 << 20, 640)  # on which two shapes are compared


def with_defaults(
    own: Mapping[str, Entry], origin: Entry, forward: Operation, problems: Sequence[Problem]
) -> tuple[dict[str, Entry], bool]:
    """Give a backward the forward's sizes, problems and reference, unless it has its own.

    The flag says whether its reference is to be derived.
    """
    fields, sizes = dict(own), forward.signature.sizes
    if listed := [dict(zip(sizes, map(str, each.extents), strict=True)) for each in problems]:
        place = f"{origin.path}, which must have the forward's sizes: problems"
        fields.setdefault("problems", Entry(listed, origin.source, place))
    is_derived = "kernel" in fields and "reference" not in fields["kernel"].fields()
    if is_derived and not pytorch_name():
        raise origin.error("deriving its reference needs PyTorch; install it, or write one")
    if block := fields.get("kernel"):
        # With its sizes in the forward's order, `problems=` means the same to both.
        usual = {"reference": FROM_THE_FORWARD} | (
            {} if sizes == (ONLY_SIZE,) else {"sizes": [*sizes]}
        )
        added = {key: value for key, value in usual.items() if key not in block.fields()}
        fields["kernel"] = replace(block, value=block.value | added)
    return fields, is_derived


def only_operation(operations: Sequence[Operation], origin: Entry) -> Declared:
    first = operations[0]
    if len(operations) > 1 or not isinstance(first, Declared) or not first.checker.is_users:
        raise origin.error(f"{first.name} must be your own operation, and have no variants")
    return first


def link_backward(
    forward: Declared, backward: Declared, dtypes: Sequence[str], is_derived: bool, origin: Entry
) -> Backward:
    """Make the backward's checker answer to the forward's reference, and return their link."""
    link = _link(forward, backward, origin)
    for mistake in _mistakes(forward, backward, link, dtypes):
        raise origin.error(mistake)
    seen = Forward(forward.checker, forward.dtypes, link)
    kept = {each.name: getattr(backward.checker, each.name) for each in fields_of(DeclaredChecker)}
    checker = backward._checker = BackwardChecker(**kept, forward=seen, is_derived=is_derived)
    backward.source_digest = digest(backward.source_digest, forward.source_digest, link)[:16]
    theirs = {each.name: each for each in forward.signature.tensors}

    def with_fill(tensor: Tensor) -> Tensor:
        """A saved input keeps its domain. No trial may vary a saved output that is computed."""
        saved = theirs.get(tensor.name)
        if saved and saved.role == "out" and is_derived:
            return replace(tensor, fill=Uniform(0, 1))
        return replace(tensor, fill=tensor.fill or saved.fill) if saved else tensor

    checker.signature.tensors = tuple(map(with_fill, checker.signature.tensors))
    if is_derived:
        measured = checker.reference
        assert isinstance(measured, MeasuredReference)
        measured.reference = seen.gradients
        if isinstance(forward.checker.reference, PyTorch):
            checker.reference = PyTorch(measured)
    return link


def _numbers(operation: Declared) -> list[str]:
    return [*operation.signature.settings, *(each.name for each in operation.signature.scalars)]


def _link(forward: Declared, backward: Declared, origin: Entry) -> Backward:
    theirs = {each.name: each for each in forward.signature.tensors}
    gradients = {form.format(name): name for name in theirs for form in _GRADIENT_NAMES}
    saved = {name: name for name in _numbers(backward) if name in _numbers(forward)}
    of_outputs, of_inputs = {}, {}
    for tensor in backward.signature.tensors:
        name, is_saved = tensor.name, tensor.name in theirs and tensor.role != "out"
        other = theirs.get(name if is_saved else gradients.get(name, ""))
        if other and is_saved:
            saved[name] = name
        if other and other.role == "in" and tensor.role != "in":
            of_inputs[name] = other.name
        elif other and other.role == "out" and tensor.role == "in" and not is_saved:
            of_outputs[name] = other.name
        elif not (is_saved and tensor.role == "in"):
            raise origin.error(
                f"{name} matches nothing in {forward.name}, which has {', '.join(theirs)}. A "
                "backward reads those and the outputs' gradients, and writes the inputs' "
                "gradients. The gradient of x is named dx, d_x, grad_x or x_grad"
            )
    return Backward(backward.name, saved, of_outputs, of_inputs)


def _mistakes(
    forward: Declared, backward: Declared, link: Backward, dtypes: Sequence[str]
) -> Iterator[str]:
    ours, theirs = backward.signature, forward.signature
    if backward.name == forward.name:
        yield f"it has the forward's name, {forward.name}; give it another `name`"
    for tensor in (each for each in theirs.tensors if each.role == "inout"):
        yield f"{forward.name} overwrites {tensor.name}, so autograd could not keep its values"
    if not link.of_outputs:
        yield "it reads no output's gradient; that of y is named dy, d_y, grad_y or y_grad"
    for gradients in (list(each.values()) for each in (link.of_inputs, link.of_outputs)):
        yield from (f"it has two gradients of {x}" for x in gradients if gradients.count(x) > 1)
    if ours.sizes != theirs.sizes:
        yield f"its sizes are {', '.join(ours.sizes)}, and must be {', '.join(theirs.sizes)}"
    sizes = dict(zip(theirs.sizes, _SAMPLE_SIZES, strict=False))
    for dtype in dtypes:
        if len(backward.dtypes) > 1 and dtype not in backward.dtypes:
            yield f"it lacks the dtype {dtype}"
        own_dtype = dtype if dtype in backward.dtypes else backward.dtypes[0]
        own, other = _operands(backward, own_dtype, sizes), _operands(forward, dtype, sizes)
        given = {**link.saved, **link.of_outputs}
        for name, match in (pair for pair in {**given, **link.of_inputs}.items() if pair[0] in own):
            if own[name].shape != other[match].shape:
                yield f"{name} must have the shape of the forward's {match}"
            # Autograd converts the gradients that it receives.
            if name in given and own[name].dtype != other[match].dtype:
                yield f"{name} is {own[name].dtype}, and must be {other[match].dtype} as {match} is"


def _operands(operation: Declared, dtype: str, sizes: Mapping[str, int]) -> dict[str, Operand]:
    signature = operation.signature
    case = signature.case(dtype, "r", *(sizes[name] for name in signature.sizes))
    return {each.name: each for each in signature.operands(case)}
