"""`torch.ops.<release>.<name>`: an operator with its own schema for each of a release's calls.

Each operator wraps a Python function. That function is its kernel, it gives the shapes when it is
called on fake tensors, and it records the gradient when a tensor needs one.
"""

import inspect
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad, profiler

from .. import pickles
from ..calls.declarations import Declaration, function_for, parameters_of, with_functions
from ..calls.kernels import find_kernels
from ..runtime.plans import plans
from ..runtime.release import Origin
from .custom_op import TAGS, read_recipe

Function = Callable[..., Any]
# These methods compute no new tensor, or write to an operand as well.
_NOT_OPERATORS = ("run", "select", "preshuffle", "pack_weight", "streamed_gemm")
_SCHEMA_TYPES = {
    bool: "bool", int: "int", float: "float", str: "str", Any: "Tensor",
    bool | None: "bool?", int | None: "int?", float | None: "float?", str | None: "str?",
    tuple[int, int]: "int[2]", int | Sequence[int]: "int[2]", int | Sequence[int] | str: "int[2]",
    Sequence[Any]: "Tensor[]", Sequence[Any] | None: "Tensor?[]", list[Any]: "Tensor[]",
}  # fmt: skip


class _Operator:
    """An operator. PyTorch cannot safely drop one, so a later release replaces its `function`."""

    def __init__(self, namespace: str, name: str, schema: str, function: Function) -> None:
        self.schema, self.function = schema, function
        self._held = held = torch.library.Library(namespace, "FRAGMENT")
        held.define(name + schema, tags=TAGS)
        held.impl(name, self._launch, "CompositeExplicitAutograd")
        held.impl(name, self._with_autograd, "Autograd", with_keyset=True)
        held.impl(name, self._call, "FuncTorchBatchedDecomposition")
        torch.library.register_fake(f"{namespace}::{name}", self._call, lib=held)
        self._overload = getattr(getattr(torch.ops, namespace), name).default

    def _call(self, /, *arguments: Any, **named: Any) -> Any:
        return self.function(*arguments, **named)

    def _launch(self, /, *arguments: Any, **named: Any) -> Any:
        if not profiler._is_profiler_enabled:
            return self.function(*arguments, **named)
        plans.is_labelled = True
        try:
            return self.function(*arguments, **named)
        finally:
            plans.is_labelled = False

    def _with_autograd(self, keys: Any, /, *arguments: Any, **named: Any) -> Any:
        if forward_ad._current_level >= 0 or (
            torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments, **named)
        ):
            return self._launch(*arguments, **named)
        with torch._C._AutoDispatchBelowAutograd():
            below = keys & torch._C._after_autograd_keyset
            return self._overload.redispatch(below, *arguments, **named)


def define_operators(library: Any) -> None:
    """Defines a release's operators, or points those of the same name at it."""
    name = library._release.name
    # A wheel has its own copy of this module, so the table is kept where every copy finds it.
    operators = vars(getattr(torch.ops, name)).setdefault("_gemmery_operators", {})
    for call, (schema, function) in _operators_of(_known_by_name(library)).items():
        try:
            if call not in operators:
                operators[call] = _Operator(name, call, schema, function)
            elif operators[call].schema != schema:
                raise RuntimeError(
                    f"an earlier release gave it the schema {operators[call].schema}"
                )
            operators[call].function = function
        except RuntimeError as error:
            warnings.warn(
                f"torch.ops.{name}.{call} will not run {library._origin.path}: {error}. "
                "Give this release another release_name",
                stacklevel=4,
            )


def _known_by_name(library: Any) -> Any:
    """A copy of the library that traced graphs find by the release's name, and not by its checksum.

    PyTorch caches a compiled graph under the operator's name, and reuses it after an upgrade.
    """
    alias, key = object.__new__(type(library)), f"torch.ops.{library._release.name}"
    vars(alias).update(vars(library), _origin=Origin(library._origin.path, key))
    if key in pickles.libraries and pickles.libraries[key]._release.origin != library._origin:
        read_recipe.cache_clear()
        plans.by_key.clear()
    pickles.libraries[key] = alias
    return alias


def _operators_of(library: Any) -> dict[str, tuple[str, Function]]:
    declared = with_functions(library._declarations)
    own = {each.name: _for_declaration(library, each) for each in declared}
    parts = library._release.parts.values()
    if all(kernel.operation in own for part in parts for kernel in find_kernels(part.binary)):
        return own
    methods = inspect.getmembers(type(library), inspect.isfunction)
    names = (name for name, _ in methods if name[0] != "_" and name not in _NOT_OPERATORS)
    return {name: _for_method(getattr(library, name)) for name in names} | own


def _for_declaration(library: Any, declared: Declaration) -> tuple[str, Function]:
    """The schema and the function. As PyTorch requires, a tensor that is passed is not returned."""
    function, parameters = function_for(declared, library.run), parameters_of(declared)
    listed = []
    for index, (name, kind, is_required, default, is_written) in enumerate(parameters):
        spelled = f"Tensor{f'(a{index}!)' * is_written}" if kind == "Array" else kind
        if is_required:
            listed.append(f"{spelled} {name}")
        elif default is None or (kind == "int" and default >= 2**63):
            listed.append(f"{spelled}? {name}=None")
        else:
            listed.append(f"{spelled} {name}={default!r}")
    passed = {each.name for each in parameters}
    new = [i for i, at in enumerate(declared.written) if declared.names[at] not in passed]
    returned = ", ".join(f"Tensor {declared.names[declared.written[i]]}" for i in new)
    schema = f"({', '.join(listed)}) -> ({returned})"

    def only_new(*arguments: Any) -> Any:
        results = function(*arguments)
        kept = tuple(results[index] for index in new)
        return kept if len(kept) > 1 else kept[0] if kept else None

    return schema, function if len(new) == len(declared.written) else only_new


def _for_method(method: Function) -> tuple[str, Function]:
    signature = inspect.signature(method, eval_str=True)
    parameters, returned = signature.parameters.values(), _SCHEMA_TYPES[signature.return_annotation]
    schema = f"({', '.join(_spelled(list(parameters)))}) -> {returned}"
    starred = next((i for i, each in enumerate(parameters) if each.kind is each.VAR_POSITIONAL), 0)

    def unpacking(*arguments: Any, **named: Any) -> Any:
        return method(*arguments[:starred], *arguments[starred], **named)

    return schema, unpacking if starred else method


def _spelled(parameters: Sequence[inspect.Parameter]) -> Iterator[str]:
    """Spells a method's parameters for a schema, but not those that change what is returned."""
    is_named = False
    for each in parameters:
        kind, default = _SCHEMA_TYPES.get(each.annotation), each.default
        if each.kind is each.VAR_POSITIONAL:
            yield f"Tensor[] {each.name}"
        elif not kind or each.kind is each.VAR_KEYWORD or each.name.startswith("return_"):
            continue
        elif each.name != "out" and default != ():  # A list of tensors can have no default.
            if each.kind is each.KEYWORD_ONLY and not is_named:
                is_named = True
                yield "*"
            kind = "ScalarType" if each.name.endswith("dtype") else kind
            if default is each.empty:
                yield f"{kind} {each.name}"
            elif default is None:
                yield f"{kind.rstrip('?')}? {each.name}=None"
            else:
                text = repr(default) if isinstance(default, bool) else json.dumps(default)
                yield f"{kind} {each.name}={text}"
