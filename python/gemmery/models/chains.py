"""Finds what a block can fuse, from what its forward does rather than from its names."""

import functools
import operator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from .assumptions import Assumptions, Child
from .bytecode import Method, NotUnderstood, Program, Value, name_of, read_program
from .classes import is_ordinary, original_class
from .linears import is_plain_linear, product_of
from .steps import Chain, FusedStep, Step

_SUMS, _PRODUCTS = ("_operator.add", "torch.add"), ("_operator.mul", "torch.mul")
_SEQUENTIAL = "torch.nn.modules.container.Sequential"
_DROPOUT = ("torch.nn.modules.dropout.Dropout.forward", "torch.nn.functional.dropout")
_ACTIVATIONS = {
    "torch.relu": "relu",
    "torch.nn.functional.relu": "relu",
    "torch.nn.functional.silu": "silu",
    "torch._C._nn.gelu": "gelu",
}
# These forwards spell an activation out in arithmetic.
_FORMULAS = {
    "transformers.activations.NewGELUActivation.forward": "gelu_tanh",
    "transformers.activations.FastGELUActivation.forward": "gelu_tanh",
}


def _activation_of(call: Value) -> str:
    """The activation that a call of a function is, or "none"."""
    function, keywords = call.function, call.keywords
    if type(function) is functools.partial and not function.args:
        keywords = function.keywords | keywords
        function = function.func
    name = _ACTIVATIONS.get(name_of(function), "none")
    if len(call.arguments) != 1 or any(type(x) not in (bool, str) for x in keywords.values()):
        return "none"
    if name == "gelu" and keywords == {"approximate": "tanh"}:
        return "gelu_tanh"
    usual = [{"approximate": "none"}] if name == "gelu" else [{"inplace": x} for x in (False, True)]
    return name if not keywords or keywords in usual else "none"


class _Reader:
    """Reads a forward from its result back to its first argument, and must use every call."""

    def __init__(self, block: Any) -> None:
        self.block, self.assumptions = block, Assumptions(block)
        self.program = self._sequence() or self._program_of(block, "")
        self.unread = set(self.program.calls)

    def _program_of(self, module: Any, path: str) -> Program:
        forward = self.assumptions.keep(original_class(module), "forward")
        attribute = functools.partial(self.assumptions.attribute, module, path)
        program = read_program(forward, module, attribute)
        self.assumptions.keep(forward, "__code__")  # IPython's autoreload replaces it.
        return program

    def _sequence(self) -> Program | None:
        """The loop of a Sequential, unrolled."""
        cls, methods = original_class(self.block), ("forward", "__iter__")
        if any(name_of(getattr(cls, name, None)) != f"{_SEQUENTIAL}.{name}" for name in methods):
            return None
        self.assumptions.keep(cls, "forward")
        self.assumptions.order = tuple(self.block._modules)
        program = Program([Value()])
        [program.result] = program.arguments
        for name in self.block._modules:
            program.result = program.call(Child(name), program.result)
        return program

    def chain(self) -> Chain:
        steps: list[Step | FusedStep] = []
        step: Step | FusedStep
        value = self.program.result
        while value is not self.program.arguments[0]:
            if type(value) is Value and name_of(value.function) in (*_SUMS, *_PRODUCTS):
                step, value = self._joined(value)
            elif self._is_linear(source := self._source(value)) and (
                activation := self._activation(value)
            ):
                step = FusedStep((self._linear(source),), self._step(value), activation)
                value = self._source(source)
            else:
                step, value = self._step(value), source
            steps.insert(0, self._with_kind(step) if isinstance(step, FusedStep) else step)
        if self.unread:
            raise NotUnderstood
        return Chain(tuple(steps), len(self.program.arguments), self.assumptions)

    def _with_kind(self, step: FusedStep) -> FusedStep:
        is_conv1d = not isinstance(self.block._modules[step.linears[0]], torch.nn.Linear)
        traits = (is_conv1d, step.is_gated, step.activation, step.is_residual_first)
        return replace(step, kind=str(traits))

    def _child(self, value: Any) -> Any:
        is_call = type(value) is Value and type(value.function) is Child
        return self.block._modules[value.function] if is_call else None

    def _is_linear(self, value: Any) -> bool:
        return is_plain_linear(self._child(value))

    def _source(self, value: Any) -> Value:
        """The one input of a call."""
        if type(value) is not Value or [type(each) for each in value.arguments] != [Value]:
            raise NotUnderstood
        return value.arguments[0]  # type: ignore[no-any-return]

    def _step(self, value: Value) -> Step:
        self._source(value)
        self.unread.discard(value)
        if self._child(value) is not None and not value.keywords:
            is_bypassed = value.function in dict(self.assumptions.children)
            return Step(str(value.function), is_bypassed=is_bypassed)
        if _activation_of(value) == "none":
            raise NotUnderstood
        return Step(function=functools.partial(value.function, **value.keywords))

    def _bypass(self, value: Value) -> Any:
        """Notes that a fused call stands for this call of a child. Returns its forward."""
        child, entry = self._child(value), (str(value.function), type(self._child(value)))
        if entry not in self.assumptions.children:
            self.assumptions.children.append(entry)
        self.assumptions.keep(type(child), "forward")
        return self.assumptions.keep(original_class(child), "forward")

    def _linear(self, value: Value) -> str:
        self._bypass(value)
        self.assumptions.keep(F, "linear")
        return self._step(value).child

    def _is_called_plainly(self, value: Any) -> bool:
        child = self._child(value)
        if child is None or "forward" in vars(child) or not is_ordinary(child):
            return False
        return type(child).__call__ is torch.nn.Module.__call__

    def _activation(self, value: Value) -> str:
        """The activation that a call applies, if that is all that it does."""
        name, child = _activation_of(value), self._child(value)
        if self._is_called_plainly(value):
            name = _FORMULAS.get(name_of(type(child).forward)) or self._activation_in(value)
            if name != "none":
                self._bypass(value)
        return "" if name == "none" else name

    def _activation_in(self, value: Value) -> str:
        shared, entries = len(self.assumptions.shared), len(self.assumptions.entries)
        try:
            inner = self._program_of(self._child(value), str(value.function))
            is_one_call = len(inner.calls) == len(inner.arguments) == 1
            is_of_input = is_one_call and self._source(inner.result) is inner.arguments[0]
            if is_of_input and (name := _activation_of(inner.result)) != "none":
                return name
        except NotUnderstood:
            pass
        # The child will be called, so nothing is assumed about it.
        del self.assumptions.shared[shared:], self.assumptions.entries[entries:]
        return "none"

    def _joined(self, value: Value) -> tuple[FusedStep, Value]:
        if value.keywords or [type(each) for each in value.arguments] != [Value, Value]:
            raise NotUnderstood
        self.unread.discard(value)
        first, second = value.arguments
        if name_of(value.function) in _SUMS:
            if first in self.program.arguments:
                return self._with_residual(second, first, is_first=True)
            return self._with_residual(first, second, is_first=False)
        is_up_first = self._is_linear(first) or first.function is operator.getitem
        return self._gated(*((second, first) if is_up_first else (first, second)))

    def _with_residual(
        self, value: Value, residual: Value, is_first: bool
    ) -> tuple[FusedStep, Value]:
        dropout = Step()
        if type(self._child(value)) is torch.nn.Dropout and self._is_called_plainly(value):
            functions = self._bypass(value), self.assumptions.keep(F, "dropout")
            if tuple(map(name_of, functions)) != _DROPOUT:
                raise NotUnderstood
            dropout, value = self._step(value), self._source(value)
        if not self._is_linear(value) or residual not in self.program.arguments:
            raise NotUnderstood
        position = self.program.arguments.index(residual)
        linears = (self._linear(value),)
        step = FusedStep(linears, dropout, residual=position, is_residual_first=is_first)
        return step, self._source(value)

    def _gated(self, activated: Value, up: Value) -> tuple[FusedStep, Value]:
        gate, activation = self._source(activated), self._activation(activated)
        values = [gate, up] if self._is_linear(gate) else [self._halved(gate, up)]
        if not activation or gate is up or not all(map(self._is_linear, values)):
            raise NotUnderstood
        [source, *other_sources] = set(map(self._source, values))
        [product, *others] = {product_of(self._child(value)) for value in values}
        kinds = {isinstance(self._child(value), torch.nn.Linear) for value in values}
        if len(kinds) > 1:
            raise NotUnderstood
        if others or other_sources or product.bias or (len(values) == 1 and product.n % 2):
            raise NotUnderstood
        linears = tuple(map(self._linear, values))
        return FusedStep(linears, self._step(activated), activation, is_gated=True), source

    def _halved(self, gate: Value, up: Value) -> Any:
        """The `whole` of `gate, up = whole.chunk(2, dim=-1)`."""
        if gate.function is not operator.getitem or up.function is not operator.getitem:
            raise NotUnderstood
        chunks = gate.arguments[0]
        if type(chunks) is not Value or [gate.arguments, up.arguments] != [
            (chunks, 0),
            (chunks, 1),
        ]:
            raise NotUnderstood
        given = chunks.arguments
        if type(chunks.function) is Method and chunks.function.name == "chunk":
            given = (chunks.function.owner, *given)
        elif name_of(chunks.function) != "torch.chunk":
            raise NotUnderstood
        named = dict(zip(("input", "chunks", "dim"), given, strict=False)) | chunks.keywords
        whole = named.pop("input", None)
        if any(type(x) is not int for x in named.values()) or named != {"chunks": 2, "dim": -1}:
            raise NotUnderstood
        self.unread -= {gate, up, chunks}
        return whole


def chain_of(block: Any) -> Chain | None:
    """The block's forward as steps, or None unless all of it is understood and a part fuses."""
    if "forward" in vars(block) or not any(map(is_plain_linear, block._modules.values())):
        return None
    try:
        chain = _Reader(block).chain() if is_ordinary(block) else None
    except NotUnderstood:
        return None
    return chain if chain and chain.fused else None
