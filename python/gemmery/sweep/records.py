"""Sorts the keys of a problem's record into those that Gemmery knows and those that it ignores."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from gemmery.contracts.problem_formats import dtype_called
from gemmery.contracts.signature import Signature
from gemmery.errors import InputError
from gemmery.sweep.documents import Entry
from gemmery.sweep.ignored import IgnoredKeys

LABELS = ("name", "group")
_KIND_KEYS = ("dtype", "layout", "batch", "count")
_RESEMBLANCES = dict.fromkeys(("type", "datatype", "data_type", "precision", "prec"), "dtype")


@dataclass(frozen=True)
class Demand:
    """What a problem asks of the kernels that it goes to. By default it asks nothing."""

    dtype: str = ""
    layout: str = ""
    needs: tuple[tuple[str, str], ...] = ()  # in the operation's own words
    obstacle: str = ""  # why no kernel can serve it
    source: str = field(default="", compare=False)
    place: str = field(default="", compare=False)  # in the source, such as a line


class RecordReader:
    """Reads the records of one file, and remembers what its user should be told about them."""

    def __init__(self, signature: Signature) -> None:
        self._formats = signature.formats
        sizes = [size.lower() for size in signature.sizes]
        self.columns = [*sizes, *LABELS, *signature.pins, "batch_count"]
        # One of the operation's own sizes may be called batch or count, and is then only that.
        self._kind_keys = [key for key in _KIND_KEYS if key not in sizes]
        self._known = [
            *signature.sizes,
            *self.columns[len(sizes) :],
            *self._kind_keys,
            *self._formats.keys,
        ]
        self._resemblances = _RESEMBLANCES | dict(self._formats.resemblances)
        self._ignored = IgnoredKeys()
        self._remarks: dict[str, None] = {}
        self.known_as = functools.lru_cache(self._known_as)

    def _known_as(self, heading: str) -> str:
        """A known column of two words may have any one character between them, or none."""
        name = heading.strip().lower()
        known = (each for each in self.columns if re.fullmatch(each.replace("_", ".?"), name))
        return next(known, name)

    def _key(self, written: str) -> str:
        key = written.strip().lower()
        return self._formats.spelling(key) if " " in key else key

    def ignore_outside(self, key: str) -> None:
        """For a key beside the list of problems, where none applies to them."""
        inside = {known.lower(): f"a problem's own {known}" for known in self._known}
        self._ignored.add(key, self._known, self._resemblances | inside)

    def notes(self, source: str) -> list[str]:
        return [f"{source}: {each}." for each in (self._ignored, *self._remarks) if each]

    def read(self, origin: Entry, cells: Mapping[str, Entry]) -> tuple[dict[str, Entry], Demand]:
        """The cells that are not empty, by their names among `columns`, `groups` and `count`."""
        filled = {key: c for key, c in cells.items() if not isinstance(c.value, str) or c.text()}
        record = {self._key(k): c.text() for k, c in filled.items() if isinstance(c.value, str)}
        try:
            translation = self._formats.translate(record)
        except ValueError as error:
            raise origin.error(str(error)) from None
        if translation.remark:
            self._remarks[translation.remark] = None

        given = {
            k: Entry(text, origin.source, origin.path) for k, text in translation.given.items()
        }
        for written, cell in filled.items():
            key = self._key(written)
            name = self.known_as(translation.renamed.get(key, key))
            if key in translation.settled:
                continue
            is_groups = name == "groups" and isinstance(cell.value, list)
            is_kind = name in self._kind_keys and isinstance(cell.value, str)
            if name not in given and (name in self.columns or is_groups or is_kind):
                given[name] = cell
            elif name in self._known and isinstance(cell.value, str):
                self._ignored.add_value(written, cell.text())
            else:
                self._ignored.add(written, self._known, self._resemblances)

        kind = {key: given.pop(key) for key in self._kind_keys if key in given}
        if "batch" in kind:
            self._take_batch(kind.pop("batch"), given)
        if "count" in kind:
            self._take_count(kind.pop("count"), given)
        values = {key: _kind_value(key, cell.text()) for key, cell in kind.items()}
        for key, cell in kind.items():
            if not values[key] and not translation.obstacle:
                self._ignored.add_value(key, cell.text())
        return given, Demand(
            values.get("dtype", ""), values.get("layout", ""),
            tuple(sorted(translation.needs.items())), translation.obstacle,
            origin.source, origin.path,
        )  # fmt: skip

    def _take_count(self, count: Entry, given: dict[str, Entry]) -> None:
        """It only weighs the problem, so a value that is no count is only named."""
        try:
            count.positive_number()
            given["count"] = count
        except InputError:
            self._ignored.add_value("count", count.text())

    def _take_batch(self, batch: Entry, given: dict[str, Entry]) -> None:
        """Files have used the word for labels too, so a value that is no count is only named."""
        try:
            count = batch.positive_number()
        except InputError:
            if re.fullmatch(r"[1-9][\d.,]*([eE]\+?\d+)?", batch.text()):
                raise  # It is a number that could be misread.
            count = 0
        if not count or given.setdefault("batch_count", batch).whole_number() != count:
            self._ignored.add_value("batch", batch.text())


def _kind_value(key: str, text: str) -> str:
    """A dtype or a layout by our name, or nothing if the text is not one."""
    if key == "dtype":
        return dtype_called(text) or ""
    return text.lower() if re.fullmatch("[rc]{1,4}", text, re.I) else ""
