"""Reads a sweep's `parameters`, each of which becomes a macro or chooses compiler flags."""

import inspect
import keyword
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from gemmery.archs import Arch
from gemmery.contracts.parameters import Value
from gemmery.errors import InputError
from gemmery.families import TAKEN_NAMES
from gemmery.files import digest
from gemmery.sweep.documents import Entry
from gemmery.sweep.existing.dtypes import by_dtype, is_by_dtype
from gemmery.sweep.spaces import for_arch, is_by_arch, read_values_with
from gemmery.toolchains.flags import split_words, with_absolute_paths

IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# A type such as ns::pair<int,2> or a literal such as 0.5f is one word too.
_WORD = re.compile(r"[\w.:<>,+-]+", re.ASCII)
_FLAG = re.compile(r"-(-?[a-z]|[GOWX]|D(?!BL_))")  # unlike a constant such as -FLT_MAX
_NO_FLAG = "none"
_LONGEST_SPELLING = 140
_LARGEST = 2**53
_TAKEN = (
    *TAKEN_NAMES, "wrapping", "macros", "integer", "dtypes", "view_mark", "version_mark",
    "signature", "self", "range", "specializations", "grid_of", "order",
)  # fmt: skip


@dataclass(frozen=True)
class Macro:
    name: str
    values: Sequence[Value]
    by_dtype: Mapping[str, Sequence[Value]] = field(default_factory=dict)  # if they differ
    flags: Mapping[Value, Sequence[str]] = field(default_factory=dict)  # by value, for no macro

    @property
    def key(self) -> str:
        """The macro's key in a point. A reserved name gets a trailing underscore."""
        return self.name + "_" * (self.name in _TAKEN or keyword.iskeyword(self.name))

    @property
    def words(self) -> list[str]:
        values = () if isinstance(self.values, range) else self.values
        return [value for value in values if isinstance(value, str)]

    def dtype_rule(self) -> Callable[..., str | None]:
        """Make the rule that keeps each dtype to its own values."""

        def by_dtype(**point: Value) -> str | None:
            dtype, value = str(point["dtype"]), point[self.key]
            return None if value in self.by_dtype[dtype] else f"{dtype} with {self.name}={value}"

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        arguments = [inspect.Parameter(name, kind) for name in ("dtype", self.key)]
        by_dtype.__signature__ = inspect.Signature(arguments)  # type: ignore[attr-defined]
        return by_dtype


def read_macros(
    entry: Entry | None, arch: Arch, dtypes: Collection[str], code: str | None
) -> list[Macro]:
    """Read the parameters of C or C++ `code`, in which true is 1, or else those of Triton."""

    def read_value(item: Entry) -> Value:
        value = _value(item)
        return value if code is None or isinstance(value, str) else int(value)

    if entry is None or entry.value == "":
        return []
    macros = []
    for name, stated in entry.fields(keep_case=True).items():
        if not IDENTIFIER.fullmatch(name):
            raise stated.error("a macro's name is letters, digits and underscores")
        if not (chosen := for_arch(stated, arch) if is_by_arch(stated) else stated):
            continue
        if isinstance(chosen.value, dict) and [*chosen.fields()] == ["values"]:
            chosen = chosen.fields()["values"]
        if is_by_dtype(chosen):
            lists = by_dtype(chosen, dtypes)
            own = {dtype: read_values_with(x, read_value, _bound) for dtype, x in lists.items()}
            macros.append(Macro(name, tuple(dict.fromkeys(chain(*own.values()))), own))
        elif code is not None and _are_flags(chosen) and not re.search(rf"\b{name}\b", code):
            flags = {" ".join(item.text().split()) or _NO_FLAG: item for item in chosen.items()}
            macros.append(Macro(name, tuple(flags), flags={x: _flags(flags[x]) for x in flags}))
        else:
            macros.append(Macro(name, read_values_with(chosen, read_value, _bound)))
    return macros


def _are_flags(entry: Entry) -> bool:
    values = [item.value for item in entry.items()]
    return any(isinstance(value, str) and _FLAG.match(value.strip()) for value in values)


def _flags(entry: Entry) -> tuple[str, ...]:
    if entry.text().lower() in ("", _NO_FLAG):
        return ()
    if not entry.text().startswith("-"):
        raise entry.error(f"{entry.text()!r:.60} is no compiler flag, as the other values are")
    try:
        return with_absolute_paths(split_words(entry.text()), Path(entry.source).parent)
    except InputError as error:
        raise entry.error(str(error)) from None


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
