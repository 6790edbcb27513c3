"""Reads a sweep's `parameters`, each of which becomes a preprocessor macro."""

import keyword
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gemmery.archs import Arch
from gemmery.contracts.parameters import Value
from gemmery.families import TAKEN_NAMES
from gemmery.files import digest
from gemmery.sweep.documents import Entry
from gemmery.sweep.spaces import for_arch, is_by_arch, read_values_with

IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# A type such as ns::pair<int,2> or a literal such as 0.5f is one word too.
_WORD = re.compile(r"[\w.:<>,+-]+", re.ASCII)
_LONGEST_SPELLING = 140
_LARGEST = 2**53
_TAKEN = (
    *TAKEN_NAMES, "wrapping", "macros", "integer", "dtypes", "view_mark", "signature", "self",
    "range", "specializations", "grid_of", "order",
)  # fmt: skip


@dataclass(frozen=True)
class Macro:
    name: str
    values: Sequence[Value]

    @property
    def key(self) -> str:
        """The macro's key in a point. A reserved name gets a trailing underscore."""
        return self.name + "_" * (self.name in _TAKEN or keyword.iskeyword(self.name))

    @property
    def words(self) -> list[str]:
        values = () if isinstance(self.values, range) else self.values
        return [value for value in values if isinstance(value, str)]


def read_macros(entry: Entry | None, arch: Arch, has_bools: bool = False) -> list[Macro]:
    """Read the parameters. Without `has_bools`, true and false become 1 and 0."""

    def read_value(item: Entry) -> Value:
        value = _value(item)
        return value if has_bools or isinstance(value, str) else int(value)

    if entry is None or entry.value == "":
        return []
    macros = []
    for name, field in entry.fields(keep_case=True).items():
        if not IDENTIFIER.fullmatch(name):
            raise field.error("a macro's name is letters, digits and underscores")
        if chosen := for_arch(field, arch) if is_by_arch(field) else field:
            macros.append(Macro(name, read_values_with(chosen, read_value, _bound)))
    return macros


def _bound(entry: Entry) -> int:
    if abs(number := entry.whole_number()) > _LARGEST:
        raise entry.error(f"{number} is too large")
    return number


def _value(entry: Entry) -> Value:
    text = entry.text()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[+-]?\d+", text):
        return _bound(entry)
    if not _WORD.fullmatch(text) or re.fullmatch(r"[\d,]+", text):
        raise entry.error(
            f"{text!r:.60} is neither a whole number nor one word; write several as a list, "
            "as in [1, 2]"
        )
    return text


def spell(macros: Sequence[Macro], point: Mapping[str, object]) -> str:
    """Name a point. A hash is appended if the name cannot show the values exactly."""
    values = [str(point[macro.key]) for macro in macros]
    text = "_".join(f"{macro.name}_{x}" for macro, x in zip(macros, values, strict=True))
    if all(value.isalnum() for value in values) and len(text) <= _LONGEST_SPELLING:
        return text or "plain"
    shown = re.sub(r"\W", "_", text if len(text) <= _LONGEST_SPELLING else "_".join(values))
    return f"{shown[:_LONGEST_SPELLING]}_{digest(values)[:8]}"
