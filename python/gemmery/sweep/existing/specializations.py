"""Chooses which specializations of a Triton kernel to compile, and when a call may use each.

Triton's JIT compiles again for each pattern of aligned pointers, multiples of 16, ones and 64-bit
integers. Ahead of time, a kernel gets the patterns of the tuned problems, one that assumes only
that the lines of its tensors are aligned, and a general one that assumes nothing.
"""

import itertools
import json
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from gemmery.families import Point
from gemmery.runtime.dtypes import DTYPES
from gemmery.sweep.existing.arguments import Argument
from gemmery.sweep.existing.triton_entry import TritonEntry
from gemmery.sweep.existing.values import NUM_SMS
from gemmery.sweep.expressions import Expression
from gemmery.toolchains.triton.compiler import TritonFailure
from gemmery.toolchains.triton.messages import Constants, Number, Parameter, Tensor

Sizes = Mapping[str, int]
Call = dict[str, Number | Tensor | int | str]  # a sample call's values, by parameter
_ELEMENTS = {
    "e4m3": "fp8e4nv", "e5m2": "fp8e5", "e4m3fnuz": "fp8e4b8", "e5m2fnuz": "fp8e5b16",
    "int8": "i8", "uint8": "u8", "int16": "i16", "int32": "i32", "int64": "i64",
    "bool": "u1", "uint16": "u16", "uint32": "u32", "uint64": "u64",
}  # fmt: skip
_ROUND_SIZE = 1024
_MOST_CHANGES = 3  # the most sizes in which a neighbour differs from its problem


class _Assumes(Enum):
    EVERYTHING = auto()  # that holds in a tuned problem
    ALIGNED_LINES = auto()
    NOTHING = auto()


@dataclass
class Specialization:
    constants: dict[str, int | str]
    is_tuned: bool
    types: dict[str, str] = field(default_factory=dict)
    narrow_types: dict[str, str] = field(default_factory=dict)  # tried if `types` do not compile
    divisible: list[str] = field(default_factory=list)
    # The rest is C++.
    values: list[str] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)
    conditions_if_narrowed: list[str] = field(default_factory=list)
    heuristic_conditions: set[str] = field(default_factory=set)  # any one of them is enough

    @property
    def order(self) -> dict[str, Any]:
        """What Triton needs to know."""
        keys = "constants", "is_tuned", "types", "narrow_types", "divisible"
        return {key: getattr(self, key) for key in keys}


class Specializer:
    """Specializes one point of a sweep."""

    def __init__(self, entry: TritonEntry, point: Point, constants: Mapping[str, object]) -> None:
        self._entry, self._point, self._constants = entry, point, constants
        self._parameters = entry.process.description.parameters
        shapes = (self._shape(each) for each in entry.arguments.values() if each.is_pointer)
        self._line_lengths = {name for shape in shapes if shape for name in _names(shape[-1])}

    def specializations(self, problems: Sequence[Sizes]) -> list[Specialization]:
        """List them with the most demanding first, so that a call takes the first that it can."""
        calls = [self._call(sizes) for sizes in problems]
        traces = self._traces(calls)
        if any(conditions for _, conditions in traces):
            calls += [self._call(sizes) for sizes in _neighbours(problems)]
            traces = self._traces(calls)
        found: dict[str, Specialization] = {}
        tuned: list[object] = []
        for index, (call, (computed, conditions)) in enumerate(zip(calls, traces, strict=True)):
            is_problem = index < len(problems)
            for assumes in (each for each in _Assumes if is_problem or each != _Assumes.EVERYTHING):
                each = self._specialized(call, computed, assumes)
                # A neighbour counts only if it differs from a problem in no constant but a bool.
                numbers = [x for x in each.constants.values() if not isinstance(x, bool)]
                pattern = numbers, each.types, each.divisible
                tuned += [pattern] * is_problem
                if pattern in tuned:
                    each = found.setdefault(repr((each.constants, pattern)), each)
                    each.is_tuned |= assumes == _Assumes.EVERYTHING
                    each.heuristic_conditions.add(" && ".join(dict.fromkeys(conditions)) or "true")
        return sorted(found.values(), key=lambda x: (-len(x.conditions), json.dumps(x.order)))

    def _traces(self, calls: Sequence[Call]) -> list[tuple[Constants, list[str]]]:
        if not self._entry.heuristics:
            return [({}, [])] * len(calls)
        try:
            traces, _ = self._entry.process.ask("trace", calls, self._entry.heuristics)
        except TritonFailure as failure:
            raise self._entry.origin.error(
                f"a heuristic cannot be run ahead of time: {str(failure).strip()}\n"
                f"Give it a value under `parameters`; they are {', '.join(self._entry.heuristics)}"
            ) from None
        return list(traces)

    def _call(self, sizes: Sizes) -> Call:
        entry = self._entry
        call: Call = {**entry.defaults, **{m.name: self._point[m.key] for m in entry.macros}}
        call |= {name: Number(sizes[name], name) for name in entry.sizes}
        return call | {name: self._value(each, sizes) for name, each in entry.arguments.items()}

    def _value(self, argument: Argument, sizes: Sizes) -> Number | Tensor | str:
        if argument.role == "none" or _is_absent(argument, sizes):
            return "None"
        if argument.is_pointer:
            shape = [self._number(extent, sizes) for extent in self._shape(argument)]
            if argument.role == "given" and self._is_transposed(argument):
                shape.reverse()
            strides = [self._stride(argument, axis, sizes) for axis in range(len(shape))]
            return Tensor(argument.dtype or self._point["dtype"], argument.in_cpp, shape, strides)
        if argument.tensor:
            return self._stride(argument.tensor, argument.axis, sizes)
        if argument.expression:
            return self._number(argument.expression, sizes)
        if argument.name.startswith("ld") and argument.role == "given":
            matrix = Argument(argument.entry, argument.name[-1].upper(), "given")
            return self._stride(matrix, int(self._is_transposed(matrix)), sizes)
        if argument.role == "given":
            scalars = self._point["operation"].signature.scalars
            default = next(each.default for each in scalars if each.name == argument.name)
            return Number(float(default), argument.in_cpp)
        return Number(argument.number, argument.in_cpp)

    def _is_transposed(self, tensor: Argument) -> bool:
        return tensor.is_column_major(self._point["layout"])

    def _shape(self, tensor: Argument) -> Sequence[Expression | str]:
        """Return the extents in their order in memory."""
        if tensor.role != "given":
            return tensor.shape
        shape = {"A": ["M", "K"], "B": ["K", "N"], "C": ["M", "N"]}[tensor.name]
        return shape[::-1] if self._is_transposed(tensor) else shape

    def _number(self, expression: Expression | str, sizes: Sizes) -> Number:
        if isinstance(expression, str):
            return Number(sizes[expression], expression)
        value, cpp = expression.value({**self._point, **sizes}), expression.in_cpp(self._constants)
        return Number(value, cpp, varies=not expression.names.isdisjoint(sizes))

    def _stride(self, tensor: Argument, axis: int, sizes: Sizes) -> Number:
        if _is_absent(tensor, sizes):
            return Number(0, "int64_t(0)", varies=False)
        shape = self._shape(tensor)
        inner = shape[(1 - axis if self._is_transposed(tensor) else axis) + 1 :]
        extents = [self._number(extent, sizes) for extent in inner]
        cpp = tensor.stride_in_cpp(axis, self._point["layout"])
        if tensor.role == "workspace" or tensor.reduce:
            cpp = f"({' * '.join(extent.cpp for extent in extents) or 1})"
        return Number(math.prod(extent.value for extent in extents), cpp, varies=bool(inner))

    def _specialized(self, call: Call, computed: Constants, assumes: _Assumes) -> Specialization:
        constants = {name: x for name, x in call.items() if isinstance(x, int | str)}
        result = Specialization(constants | dict(computed), is_tuned=False)
        for name, argument in self._entry.arguments.items():
            if argument.is_optional:
                result.conditions.append("!" * (call[name] == "None") + argument.given_flag)
        for parameter in self._parameters:
            name, value = parameter.name, call.get(parameter.name)
            if isinstance(value, Tensor):
                self._pass_tensor(result, parameter, value, assumes)
            elif isinstance(value, Number) and parameter.is_constexpr:
                is_whole = isinstance(value.value, int)
                result.constants[name] = int(value.value) if is_whole else repr(value.value)
                result.conditions.append(f"{value.cpp} == decltype(+{value.cpp})({value.value})")
            elif isinstance(value, Number):
                self._pass_number(result, parameter, value, assumes)
        result.narrow_types = result.types | result.narrow_types
        return result

    def _pass_tensor(
        self, result: Specialization, parameter: Parameter, tensor: Tensor, assumes: _Assumes
    ) -> None:
        element = _ELEMENTS.get(tensor.dtype, tensor.dtype)
        result.types[parameter.name] = (
            parameter.annotation or f"*{'k' * parameter.is_const}{element}"
        )
        result.values.append(tensor.cpp)
        argument = self._entry.arguments[parameter.name]
        is_scratch = argument.role == "workspace" or bool(argument.reduce)
        if parameter.specializes_multiples and (is_scratch or assumes != _Assumes.NOTHING):
            result.divisible.append(parameter.name)
            result.conditions += [f"existing::is_aligned({tensor.cpp})"] * (not is_scratch)

    def _pass_number(
        self, result: Specialization, parameter: Parameter, number: Number, assumes: _Assumes
    ) -> None:
        name, cpp, argument = parameter.name, number.cpp, self._entry.arguments.get(parameter.name)
        assert argument
        if DTYPES[argument.dtype].is_float or parameter.annotation.startswith("fp"):
            result.types[name] = kind = parameter.annotation or argument.dtype
            result.values.append(f"{DTYPES[kind].storage}({cpp})")
            return
        is_exact = assumes == _Assumes.EVERYTHING or not number.varies
        if assumes == _Assumes.ALIGNED_LINES and argument.role != "scalar":
            names = argument.expression.names if argument.expression else set()
            is_exact |= names - self._constants.keys() <= self._line_lengths
        stated = parameter.annotation or ("u1" if argument.limits == (0, 1) else "")
        if is_exact and number.value == 1 and parameter.specializes_one and not stated:
            result.constants[name] = 1
            result.conditions += [f"existing::fits({cpp}, 32)", f"{cpp} == 1"] * number.varies
            return
        if (
            is_exact
            and number.value % 16 == 0
            and parameter.specializes_multiples
            and stated != "u1"
        ):
            result.divisible.append(name)
            result.conditions += [f"{cpp} % 16 == 0"] * number.varies
        result.values.append(f"int64_t({cpp})")
        is_narrow = -(2**31) <= number.value < 2**31
        fits = f"existing::fits({cpp}, 32)"
        if argument.is_uint64:
            fits = f"({cpp} >> 31 == 0)"
        wide = "u64" if argument.is_uint64 else "i64"
        if stated:
            result.types[name], bits = stated, int(stated[1:])
            signed, unsigned = f"existing::fits({cpp}, {bits})", f"{cpp} >> {bits} == 0"
            result.conditions += [signed if stated[0] == "i" else unsigned] * (bits < 64)
        elif not is_narrow:
            result.types[name] = wide
        elif assumes != _Assumes.NOTHING or not number.varies:
            result.types[name] = "i32"
            result.conditions += [fits] * number.varies
        elif argument.role == "scalar" and argument.dtype == "int32":
            result.types[name] = "i32"
        else:
            result.types[name], result.narrow_types[name] = wide, "i32"
            result.conditions_if_narrowed.append(fits)


def _is_absent(tensor: Argument, sizes: Sizes) -> bool:
    return tensor.is_optional and not sizes[tensor.given_flag]


def _names(extent: Expression | str) -> frozenset[str]:
    return frozenset([extent]) if isinstance(extent, str) else extent.names


def _neighbours(problems: Sequence[Sizes]) -> Iterator[Sizes]:
    """Yield nearby sizes, odd and round, on which a heuristic such as EVEN_K may differ."""
    for sizes in problems:
        choices = [
            {x}
            if name == NUM_SMS or name.endswith("_")
            else {x, x + 1, x + 16, x + -x % _ROUND_SIZE}
            for name, x in sizes.items()
        ]
        for extents in itertools.product(*map(sorted, choices)):
            if sum(map(operator.ne, extents, sizes.values())) <= _MOST_CHANGES:
                yield dict(zip(sizes, extents, strict=True))
