"""`declare_variants`: several declared operations that one sweep and one family serve."""

import copy
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from gemmery.archs import Arch
from gemmery.contracts.operation import Operation
from gemmery.contracts.ops import Op
from gemmery.contracts.parameters import Parameter, Value
from gemmery.contracts.problem_formats import ProblemFormats, Record, Translation
from gemmery.errors import InputError, unknown
from gemmery.operations.declared.checker import DeclaredChecker
from gemmery.operations.declared.operation import Declared
from gemmery.operations.declared.signature import DeclaredSignature

Values = Mapping[str, Value]
_TRUTHS = {"1": "true", "yes": "true", "0": "false", "no": "false"}


def _spelled(value: Value) -> str:
    return str(value).lower()


@dataclass(frozen=True)
class _Columns(ProblemFormats):
    """A problem's column with a parameter's name sends it to the variants with that value."""

    parameters: tuple[Parameter, ...]
    served: tuple[Values, ...] = ()  # each combination that declares this variant

    @property
    def keys(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(parameter.name for parameter in self.parameters)

    def translate(self, record: Record) -> Translation:
        needs = {}
        for parameter in (each for each in self.parameters if each.name in record):
            text, choices = record[parameter.name].lower(), [*map(_spelled, parameter.choices)]
            needs[parameter.name] = text if text in choices else _TRUTHS.get(text, text)
            if needs[parameter.name] not in choices:
                raise ValueError(unknown(parameter.name, text, choices))
        return Translation(settled=frozenset(needs), needs=needs)

    def unmet(self, needs: Mapping[str, str], dtype: str) -> list[str]:
        lacking = (
            [f"the variant `{k}: {x}`" for k, x in needs.items() if _spelled(values[k]) != x]
            for values in self.served
        )
        return min(lacking, key=len, default=[])


@dataclass(eq=False)
class DeclaredVariants(Operation):
    """An operation that stands for its variants while a sweep is read. It is never built."""

    name: str
    parameters: tuple[Parameter, ...]
    declare: Callable[..., Operation]
    size_defaults: Mapping[str, int]

    @functools.cached_property
    def _variants(self) -> dict[tuple[Value, ...], Declared]:
        """The variants by their values, declared on first use so that other sweeps do not wait."""
        names = [parameter.name for parameter in self.parameters]
        declared: dict[str, tuple[Declared, list[Values]]] = {}
        for combination in itertools.product(*(each.choices for each in self.parameters)):
            values = dict(zip(names, combination, strict=True))
            if not isinstance(operation := self.declare(**values), Declared):
                raise InputError(f"the operation {self.name!r}: for {values}, it is not declared")
            declared.setdefault(operation.name, (operation, []))[1].append(values)
        variants: dict[tuple[Value, ...], Declared] = {}
        for operation, served in declared.values():
            columns = self._columns(operation.signature, tuple(served))
            operation.signature.problem_formats, operation.variant_values = columns, served[0]
            variants |= {tuple(values.values()): operation for values in served}
        return variants

    def _columns(self, signature: DeclaredSignature, served: tuple[Values, ...] = ()) -> _Columns:
        """The problem-file columns that choose a variant: the parameters that are not sizes."""
        return _Columns(tuple(p for p in self.parameters if p.name not in signature.sizes), served)

    @functools.cached_property
    def _widest(self) -> Declared:
        widest = max(self._variants.values(), key=lambda variant: len(variant.signature.sizes))
        sizes = widest.signature.sizes
        for variant in self._variants.values():
            own = variant.signature.sizes
            if own != sizes[: len(own)] or not set(sizes[len(own) :]) <= set(self.size_defaults):
                raise InputError(
                    f"the operation {self.name!r}: {variant.name} must have the sizes {sizes}, or "
                    "lack only some at the end that have size_defaults"
                )
        return widest

    @functools.cached_property
    def signature(self) -> DeclaredSignature:
        widest = self._widest.signature
        columns = self._columns(widest)
        return replace(widest, problem_formats=columns, size_defaults=self.size_defaults)

    @property
    def checker(self) -> DeclaredChecker:
        return self._widest.checker

    @property
    def dtypes(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(dict.fromkeys(d for each in self._variants.values() for d in each.dtypes))

    @property
    def variant_values(self) -> Values:  # type: ignore[override]
        return self._widest.variant_values

    def variant_parameters(self, ops: Mapping[str, Op]) -> tuple[Parameter, ...]:
        return self.parameters

    def variant(self, values: Values, arch: Arch, ops: Mapping[str, Op]) -> Operation:
        variant = copy.copy(self._variants[tuple(values[each.name] for each in self.parameters)])
        variant.source_digest = self.source_digest
        return variant


def declare_variants(
    *,
    name: str,
    parameters: Sequence[Parameter],
    declare: Callable[..., Operation],
    size_defaults: Mapping[str, int] | None = None,
) -> Operation:
    """Makes one operation of several declared ones.

    `declare` takes a value of each parameter, and returns what `declare_operation` does.
    """
    if not parameters or not all(isinstance(p, Parameter) and p.choices for p in parameters):
        raise InputError(f"the operation {name!r}: it needs Parameters, each with its choices")
    return DeclaredVariants(name, tuple(parameters), declare, dict(size_defaults or {}))
