"""Interprets the keys of one problem's row or mapping, and notes those that are ignored."""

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
    """The dtype, layout and features that a problem requires of a kernel. Empty means any."""

    dtype: str = ""
    layout: str = ""
    needs: tuple[tuple[str, str], ...] = ()  # features such as a bias, as the operation names them
    obstacle: str = ""  # why no kernel can serve the problem, if none can
    source: str = field(default="", compare=False)
    place: str = field(default="", compare=False)  # where in the source, such as "line 3"


class RecordReader:
    """Reads the records of one file, and collects the notes to show about them."""

    def __init__(self, signature: Signature) -> None:
        self._formats = signature.formats
        sizes = [size.lower() for size in signature.sizes]
        self.columns = [*sizes, *LABELS, *signature.pins, "batch_count"]
        # If the operation has a size called batch or count, that key means only the size.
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
        """Match a heading to a known column. `Batch Count` and `batchcount` are batch_count."""
        name = heading.strip().lower()
        known = (each for each in self.columns if re.fullmatch(each.replace("_", ".?"), name))
        return next(known, name)

    def _key(self, written: str) -> str:
        key = written.strip().lower()
        return self._formats.spelling(key) if " " in key else key

    def ignore_outside(self, key: str) -> None:
        """Note a key that stands beside the list of problems, where it has no effect."""
        inside = {known.lower(): f"a problem's own {known}" for known in self._known}
        self._ignored.add(key, self._known, self._resemblances | inside)

    def notes(self, source: str) -> list[str]:
        return [f"{source}: {each}." for each in (self._ignored, *self._remarks) if each]

    def read(self, origin: Entry, cells: Mapping[str, Entry]) -> tuple[dict[str, Entry], Demand]:
        """Return the filled cells under their standard names, and what the problem requires."""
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
        """Accept a positive count. It is only a weight, so another value is noted and ignored."""
        try:
            count.positive_number()
            given["count"] = count
        except InputError:
            self._ignored.add_value("count", count.text())

    def _take_batch(self, batch: Entry, given: dict[str, Entry]) -> None:
        """Accept a batch count. Some files put labels under `batch`, and those are ignored."""
        try:
            count = batch.positive_number()
        except InputError:
            if re.fullmatch(r"[1-9][\d.,]*([eE]\+?\d+)?", batch.text()):
                raise  # An ambiguous number, such as 1,024, is an error and not a label.
            count = 0
        if not count or given.setdefault("batch_count", batch).whole_number() != count:
            self._ignored.add_value("batch", batch.text())


def _kind_value(key: str, text: str) -> str:
    """Convert a dtype or a layout to Gemmery's name for it, or to "" if it is unknown."""
    if key == "dtype":
        return dtype_called(text) or ""
    return text.lower() if re.fullmatch("[rc]{1,4}", text, re.I) else ""
