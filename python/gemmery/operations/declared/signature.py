"""The operands, the C struct and the checks of a call that follow from a declaration."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gemmery.calls.expressions import as_cpp, evaluate, names_in
from gemmery.contracts.cases import Case, Shape
from gemmery.contracts.operands import EXTREMES, Array, Fill, Operand
from gemmery.contracts.problem_formats import ProblemFormats
from gemmery.contracts.signature import Call, Scalar, Signature, SizeSource
from gemmery.operations.declared.functions import bound
from gemmery.operations.declared.tensors import Free, Indices, Tensor, Uniform
from gemmery.runtime.abi import ABSENT, View, declared_arguments
from gemmery.runtime.dtypes import DTYPES

NO_DEFAULT = -1
_MOST_COMBINED = 4  # up to this many optional tensors, every combination of them is verified


def _without(tensor: Tensor) -> str:
    """The word in a case's `fusion` which says that the tensor is absent."""
    return f"no_{tensor.name}"


def _retyped(tensor: Tensor) -> str:
    """The word in a case's `fusion` which says that the tensor has its other dtype."""
    return f"other_{tensor.name}"


def _dtype_in(case: Case, tensor: Tensor) -> str:
    return tensor.dtypes(case.dtype)[-1 if _retyped(tensor) in case.fusion else 0]


def _member_type(tensor: Tensor, dtype: str) -> str:
    first, *others = (f"gemmery::{each.capitalize()}" for each in tensor.dtypes(dtype))
    if tensor.other_dtype:
        return f"gemmery::TwoTyped<{first}, {(others or [first])[0]}, {len(tensor.shape)}>"
    return f"gemmery::Strided<{first}, {len(tensor.shape)}, {str(tensor.role != 'in').lower()}>"


@dataclass
class DeclaredSignature(Signature):
    name: str
    sizes: tuple[str, ...]
    tensors: tuple[Tensor, ...]
    scalars: tuple[Scalar, ...] = ()
    restrictions: tuple[str, ...] = ()
    extremes: tuple[str, ...] = EXTREMES
    problem_formats: ProblemFormats = field(default_factory=ProblemFormats)
    size_defaults: Mapping[str, int] = field(default_factory=dict)
    # The sizes that no tensor reveals, such as a stride, with their defaults. A call passes them.
    # One whose default is NO_DEFAULT must be given.
    settings: Mapping[str, int] = field(default_factory=dict)

    implementation = "gemmery::Checked<Arguments, Implementation>"

    @property
    def formats(self) -> ProblemFormats:
        return self.problem_formats

    @property
    def _passed(self) -> tuple[Scalar, ...]:
        """The fields of the arguments' struct, after its size."""
        return (*(Scalar(*each, "int32") for each in self.settings.items()), *self.scalars)

    def source_of(self, size: str) -> SizeSource | None:
        """The first extent that is this size alone, or else the simplest free one that names it."""
        if size in self.settings:
            return SizeSource(0, 0, offset=4 + 4 * list(self.settings).index(size))
        extents = {
            SizeSource(i, axis): extent
            for i, tensor in enumerate(self.tensors)
            if not tensor.optional
            for axis, extent in enumerate(tensor.shape)
            if extent == size or (isinstance(extent, Free) and size in names_in(extent))
        }
        return min(extents, key=lambda at: len(str(extents[at])), default=None)

    @property
    def _sizes_in_a_call(self) -> list[str]:
        shown = (size for size in self.sizes if any(size in t.shape for t in self.tensors))
        return [size for size in shown if size not in self.settings]

    @property
    def size_sources(self) -> tuple[SizeSource, ...]:  # type: ignore[override]
        return tuple(filter(None, map(self.source_of, self.sizes)))

    def present(self, case: Case) -> list[Tensor]:
        """The tensors that the case's call has."""
        return [tensor for tensor in self.tensors if _without(tensor) not in case.fusion]

    def omissions(self, case: Case) -> list[Case]:
        """Every subset of a few optional tensors. Of many, each is omitted alone or kept alone.

        Then each tensor that has an other dtype is given in that.
        """
        words = [_without(tensor) for tensor in self.tensors if tensor.optional]
        count = len(words)
        lengths = range(1, count + 1) if count <= _MOST_COMBINED else (1, count - 1, count)
        subsets = (subset for n in lengths for subset in itertools.combinations(words, n))
        retyped = ((_retyped(tensor),) for tensor in self.tensors if tensor.other_dtype)
        return [replace(case, fusion=subset) for subset in (*subsets, *retyped)]

    def operands(self, case: Case) -> tuple[Operand, ...]:
        return tuple(
            Operand(
                tensor.name,
                _dtype_in(case, tensor),
                tuple(evaluate(extent, case.by_name) for extent in tensor.shape),
                role=tensor.role,
                fill=_fill_for(tensor, case),
                extremes=self.extremes if tensor.extremes is None else tensor.extremes,
                may_repeat=isinstance(tensor.fill, Uniform | Indices)
                and not getattr(tensor.fill, "distinct", False),
            )
            for tensor in self.present(case)
        )

    def call(self, case: Case, views: Sequence[View]) -> Call:
        dtypes = {scalar.name: scalar.dtype for scalar in self._passed}
        given = dict(zip((tensor.name for tensor in self.present(case)), views, strict=True))
        listed = [given.get(tensor.name, ABSENT) for tensor in self.tensors]
        while listed[-1] is ABSENT:
            listed.pop()
        settings = {name: case.by_name[name] for name in self.settings}
        return listed, declared_arguments(dtypes, {**settings, **self.scalars_of(case)})

    def refusal(self, case: Case) -> str | None:
        for restriction in self.restrictions:
            if not evaluate(restriction, case.by_name):
                return f"{self.name} needs {restriction}"
        for operand in self.operands(case):
            if min(operand.shape) < 0:
                return f"{operand.name} would have the shape {operand.shape}"
        return super().refusal(case)

    def traits(self, dtype: str) -> dict[str, object]:
        tensors = [
            {"name": t.name, "dtype": t.dtype or dtype, "shape": t.shape, "role": t.role}
            | ({"optional": True} if t.optional and t.role != "out" else {})
            | ({"other_dtype": t.dtypes(dtype)[-1]} if t.other_dtype else {})
            for t in self.tensors
        ]
        scalars = [
            {"name": s.name, "dtype": s.dtype, "default": s.default}
            | ({"limits": s.limits} if s.limits else {})
            | ({"is_size": True} if s.name in self.settings else {})
            for s in self._passed
        ]
        return {"tensors": tensors, "scalars": scalars}

    def headers(self) -> list[str]:
        return ["common/tensors.hpp"]

    def c_declarations(self) -> str:
        struct = f"gemmery_{self.name}_args"
        operands = "".join(
            f"     {t.name}: {t.role}, "
            f"({', '.join('any' if isinstance(x, Free) else str(x) for x in t.shape)})"
            f"{', which may be absent' if t.optional else ''}\n"
            for t in self.tensors
        )
        fields = "".join(
            f"  {DTYPES[s.dtype].storage} {s.name}; /* by default {_literal(s.default)} */\n"
            for s in self._passed
        )
        return (
            f'/* "{self.name}" takes these operands, in this order:\n{operands}*/\n'
            f"typedef struct {struct} {{\n  uint32_t size; /* sizeof({struct}) */\n{fields}"
            f"}} {struct};\n"
        )

    def definition(self, dtype: str, layout: str) -> str:
        """`Arguments` has a member for each tensor, size and scalar, and reads them from a call."""
        members = [
            *(f"{_member_type(t, dtype)} {t.name}" for t in self.tensors),
            *(f"int64_t {name}" for name in (*self._sizes_in_a_call, *self.settings)),
            *(f"{DTYPES[scalar.dtype].storage} {scalar.name}" for scalar in self.scalars),
        ]
        written = [(i, t.name) for i, t in enumerate(self.tensors) if t.role != "in"]
        nothing_to_write = " && ".join(f"{name}.empty()" for _, name in written)
        return (
            f"{super().definition(dtype, layout)}\n{self.c_declarations()}\nstruct Arguments {{\n"
            + "".join(f"  {member};\n" for member in members)
            + f"\n  static constexpr uint32_t kOutputs = {sum(1 << i for i, _ in written)};\n"
            + f"  bool empty() const {{ return {nothing_to_write}; }}\n"
            + "\n  gemmery::Status read(const gemmery::Call& call) {\n"
            + "".join(f"    {statement};\n" for statement in self._reading())
            + "  }\n};\n"
        )

    def _reading(self) -> list[str]:
        """The statements of `Arguments::read`."""
        names = [tensor.name for tensor in self.tensors]
        defaults = ", ".join(["0", *(_literal(scalar.default) for scalar in self._passed)])
        least = max(i for i, tensor in enumerate(self.tensors) if not tensor.optional) + 1
        counts = f'{len(names)}, "{", ".join(names)}", {len(names) - least}'
        lines = [f"GEMMERY_TRY(gemmery::check_count(call, {counts}))"]

        def if_given(index: int, check: str) -> str:
            condition = f"if (gemmery::has_operand(call, {index})) "
            return f"{condition * self.tensors[index].optional}GEMMERY_TRY({check})"

        lines += [
            f"gemmery_{self.name}_args scalars_ = {{{defaults}}}",
            'GEMMERY_TRY(gemmery::read_sized(call.args, "the arguments", scalars_))',
            *(f"{scalar.name} = scalars_.{scalar.name}" for scalar in self._passed),
            *(
                f'GEMMERY_TRY(gemmery::require({name} >= 0, "a value for {name}"))'
                for name, default in self.settings.items()
                if default == NO_DEFAULT
            ),
        ]
        lines += [f"{tensor.name} = {{}}" for tensor in self.tensors if tensor.optional]
        lines += [if_given(i, f'{name}.read(call, {i}, "{name}")') for i, name in enumerate(names)]
        for size, source in zip(self.sizes, self.size_sources, strict=True):
            if size in self._sizes_in_a_call:
                lines.append(f"{size} = {names[source.operand]}.extent[{source.axis}]")
        free = sorted({x for tensor in self.tensors for x in tensor.shape if isinstance(x, Free)})
        lines += [f"int64_t free{i}_ = -1" for i in range(len(free))]
        for i, t in enumerate(self.tensors):
            extents = ", ".join(
                f"gemmery::first_extent(free{free.index(x)}_, {t.name}.extent[{axis}])"
                if isinstance(x, Free)
                else as_cpp(x)
                for axis, x in enumerate(t.shape)
            )
            lines.append(if_given(i, f'{t.name}.check_shape("{t.name}", {{{extents}}})'))
        for text in self.restrictions:
            lines.append(f"GEMMERY_TRY(gemmery::require({as_cpp(text)}, {json.dumps(text)}))")
        return [
            *lines,
            f"const char* const names_[] = {{{', '.join(map(json.dumps, names))}}}",
            "GEMMERY_TRY(gemmery::check_outputs_apart(call, kOutputs, names_))",
            "return GEMMERY_OK",
        ]


def _literal(value: float) -> str:
    """An unsigned 64-bit number is carried as the int64 with its bits."""
    if isinstance(value, float):
        return repr(value)
    signed = int(value) - 2**64 * (value >= 2**63)
    return "INT64_MIN" if signed == -(2**63) else str(signed)


def _fill_for(tensor: Tensor, case: Case) -> Fill | None:
    if (function := tensor.fill) is None:
        return None
    dtype = _dtype_in(case, tensor)

    def fill(random: np.random.Generator, shape: Shape, exact: bool) -> Array:
        available: dict[str, Any] = {"random": random, "shape": shape, "dtype": dtype}
        values = np.asarray(bound(function, available | case.by_name)())
        return values if DTYPES[dtype].is_float or values.dtype.kind != "f" else np.floor(values)

    return fill
