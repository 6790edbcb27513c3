"""Turns a sweep's `restrictions` into rules of its spaces."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gemmery.contracts.parameters import Value
from gemmery.errors import InputError
from gemmery.families import Families
from gemmery.sweep.documents import Entry
from gemmery.sweep.expressions import Expression, Vocabulary
from gemmery.sweep.spaces import Space

_MOST_SETTINGS = 10_000  # combinations of the run-time options that one restriction names


def listed(entry: Entry | None) -> list[Entry]:
    """Return a key's items, or none if the key is absent or empty."""
    return entry.items() if entry and entry.value != "" else []


def restricted(spaces: Sequence[Space], entry: Entry | None, families: Families) -> list[Space]:
    """Apply each restriction to the spaces whose family has every name that it uses."""
    for item in listed(entry):
        result: list[Space] = []
        mistakes: list[InputError] = []
        for space in spaces:
            try:
                expression = _vocabulary(space, families).read(item)
            except InputError as mistake:
                mistakes.append(mistake)
                result.append(space)
            else:
                result += restrict(space, expression)
        if mistakes and len(mistakes) == len(spaces):
            raise mistakes[0]
        spaces = result
    return list(spaces)


def _variant_names(space: Space) -> set[str]:
    """List the variant's keys, except those that a parameter of the family shadows."""
    own = {each.name for each in (*space.family.parameters, *space.family.options)}
    return set(space.family.operation.variant_values) - own


def _vocabulary(space: Space, families: Families) -> Vocabulary:
    family = space.family
    keys = family.operation.variant_parameters(families.ops)
    variant = (each for each in keys if each.name in _variant_names(space))
    parameters = (*family.parameters, *family.options, *variant)
    words = [w for each in parameters for w in (*each.choices, *each.words) if isinstance(w, str)]
    words += [*family.operation.dtypes, *family.operation.layouts]
    return Vocabulary([*(each.name for each in parameters), "dtype", "layout"], words)


def restrict(space: Space, expression: Expression) -> Iterator[Space]:
    """Add a restriction to a space.

    Rules cannot see run-time options, so the space is split by the options that it names.
    """
    options = [each for each in space.family.options if each.name in expression.names]
    if space.size(options) > _MOST_SETTINGS:
        raise expression.entry.error(f"it names options with over {_MOST_SETTINGS:,} settings")
    for values in itertools.product(*(space.values[each.name] for each in options)):
        setting = {each.name: value for each, value in zip(options, values, strict=True)}
        yield replace(
            space,
            values=space.values | {name: (value,) for name, value in setting.items()},
            rules=(*space.rules, _rule(space, expression, setting)),
        )


def _rule(
    space: Space, expression: Expression, setting: Mapping[str, Value]
) -> Callable[..., str | None]:
    # A value such as `auto` must be resolved to its number first, which needs the whole point.
    resolves = not expression.has_words and any(
        each.name in expression.names and each.words and _has_word(space.values[each.name])
        for each in space.family.parameters
    )

    of_variant = expression.names & _variant_names(space)

    def rule(**point: Any) -> str | None:
        values = {**(space.family.resolve(point) if resolves else point), **setting}
        values |= {name: point["operation"].variant_values[name] for name in of_variant}
        if expression.value(values):
            return None
        return " ".join(f"{name}={values[name]}" for name in sorted(expression.names)) or "any"

    rule.__name__ = f"restriction({expression})"
    if not resolves:
        kind, needs = inspect.Parameter.POSITIONAL_OR_KEYWORD, expression.names - setting.keys()
        needs = needs - of_variant | ({"operation"} if of_variant else set())
        arguments = [inspect.Parameter(name, kind) for name in sorted(needs)]
        rule.__signature__ = inspect.Signature(arguments)  # type: ignore[attr-defined]
    return rule


def _has_word(values: Sequence[Value]) -> bool:
    return not isinstance(values, range) and any(isinstance(value, str) for value in values)
