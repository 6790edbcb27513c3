"""Reads a search space: one family, and the values to try for each of its parameters."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gemmery.archs import ARCHS, KINDS, Arch
from gemmery.contracts.parameters import Parameter, Value
from gemmery.errors import InputError, unknown
from gemmery.families import Families, Family
from gemmery.sweep.documents import Entry

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
_LONGEST_RANGE = 1_000_000
_ESTIMATED_KEYS = ("shortlist", "fallback")
_FALLBACK = Parameter("fallback", choices=(False, True))
ARCH_KEYS = tuple(dict.fromkeys((*ARCHS, *KINDS)))


@dataclass(frozen=True)
class Space:
    family: Family
    archs: tuple[str, ...]  # names or kinds; none means wherever the family runs
    values: dict[str, Sequence[Value]]  # of the parameters and the options
    rules: tuple[Callable[..., str | None], ...] = ()  # the sweep's restrictions
    shortlist: int | None = None  # the most kernels that one problem gets
    fallback: bool = False  # its candidates ship in every release, for problems never tuned

    @property
    def is_estimated(self) -> bool:
        """Whether the family's estimate decides which problems a candidate is timed on."""
        return self.fallback or self.shortlist is not None

    def applies_to(self, arch: Arch) -> bool:
        wanted = not self.archs or arch.name in self.archs or arch.kind in self.archs
        return wanted and arch.name in self.family.archs

    def size(self, parameters: Sequence[Parameter]) -> int:
        return math.prod(len(self.values[parameter.name]) for parameter in parameters)


def is_by_arch(entry: Entry) -> bool:
    return isinstance(entry.value, dict) and not entry.fields().keys().isdisjoint(ARCH_KEYS)


def for_arch(entry: Entry, arch: Arch) -> Entry | None:
    by_arch = entry.fields(ARCH_KEYS)
    return by_arch.get(arch.name) or by_arch.get(arch.kind)


def read_space(entry: Entry, families: Families) -> Space:
    named = entry.fields().get("family")
    if named is None:
        raise entry.error("a space needs a family, as in `family: hopper`")
    name = named.text()
    try:
        family = families.named(name)
    except InputError as error:
        raise named.error(str(error)) from None
    parameters = (*family.parameters, *family.options)
    names = [each.name for each in parameters]
    fields = entry.fields(("family", "arch", "restrictions", *_ESTIMATED_KEYS, *names))
    values = read_parameters(entry, fields, parameters, f"the {name} family")
    archs = (
        read_values(fields["arch"], Parameter("arch", choices=ARCH_KEYS))
        if "arch" in fields
        else ()
    )
    # A family's own parameter of such a name comes first.
    given = {key: fields[key] for key in _ESTIMATED_KEYS if key in fields and key not in names}
    space = Space(
        family,
        tuple(map(str, archs)),
        values,
        shortlist=given["shortlist"].positive_number() if "shortlist" in given else None,
        fallback="fallback" in given and bool(_value(given["fallback"], _FALLBACK)),
    )
    if space.is_estimated and family.estimate is None:
        raise next(iter(given.values())).error(f"it needs an `estimate`, and {name} has none")
    return space


def read_parameters(
    entry: Entry, fields: dict[str, Entry], parameters: Sequence[Parameter], owner: str
) -> dict[str, Sequence[Value]]:
    values: dict[str, Sequence[Value]] = {}
    for parameter in parameters:
        if parameter.name in fields:
            values[parameter.name] = read_values(fields[parameter.name], parameter)
        elif parameter.default is None:
            raise entry.error(f"{parameter.name} is missing; {owner} has no default for it")
        else:
            values[parameter.name] = (parameter.default,)
    return values


def read_values(entry: Entry, parameter: Parameter) -> Sequence[Value]:
    return read_values_with(
        entry,
        lambda item: _value(item, parameter),
        lambda item: item.positive_number(parameter.most),
        checks_range=bool(parameter.choices),
    )


def read_values_with(
    entry: Entry,
    read_value: Callable[[Entry], Value],
    read_bound: Callable[[Entry], int],
    checks_range: bool = False,
) -> Sequence[Value]:
    """Read a value, a list, {values} or {min, max, step}. The last two may have `exclude`."""
    fields = {"values": entry}
    if isinstance(entry.value, dict):
        fields = entry.fields(("values", "min", "max", "step", "exclude"))
    values: Sequence[Value]
    if "values" in fields:
        if fields.keys() & {"min", "max", "step"}:
            raise entry.error("give either values, or min and max, not both")
        values = tuple(dict.fromkeys(map(read_value, fields["values"].items())))
    else:
        values = _range(entry, fields, read_bound)
        if checks_range:
            values = tuple(read_value(Entry(str(v), entry.source, entry.path)) for v in values)
    if "exclude" in fields:
        if len(values) > _LONGEST_RANGE:
            raise entry.error(f"{len(values):,} values are too many to exclude from")
        excluded = set(map(read_value, fields["exclude"].items()))
        values = tuple(value for value in values if value not in excluded)
    if not values:
        raise entry.error("it has no values")
    return values


def _range(entry: Entry, fields: dict[str, Entry], read_bound: Callable[[Entry], int]) -> range:
    if not fields.keys() >= {"min", "max"}:
        raise entry.error("a range needs min and max; or give values")
    least, most = (read_bound(fields[key]) for key in ("min", "max"))
    if least > most:
        raise entry.error(f"min {least} is above max {most}")
    return range(least, most + 1, fields["step"].positive_number() if "step" in fields else 1)


def _value(entry: Entry, parameter: Parameter) -> Value:
    text = entry.text().lower()
    if not parameter.choices:
        if parameter.words and text.isalpha() and text not in parameter.words:
            raise entry.error(unknown("value", text, (*parameter.words, "or a number")))
        return text if text in parameter.words else entry.positive_number(parameter.most)
    value: Value = dict(parameter.synonyms).get(text, text)
    if isinstance(parameter.choices[0], bool):
        value = _BOOLEANS.get(text, text)
    elif isinstance(parameter.choices[0], int):
        value = entry.whole_number()
    if value not in parameter.choices:
        raise entry.error(
            unknown(parameter.name, text, (str(c).lower() for c in parameter.choices))
        )
    return value
