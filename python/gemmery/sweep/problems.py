"""Problem lists: CSV, JSON, YAML, or MxNxK inline."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from gemmery.errors import InputError
from gemmery.sweep.documents import Entry, read_document, read_text

MOST_PROBLEMS = 10_000
_LARGEST_SIDE = 2**31 - 1
_COLUMNS = ("m", "n", "k", "name", "group", "split_k")
_INLINE = re.compile(r"\s*-?[\d.]+\s*[xX×][-\d.,;\sxX×]*")  # noqa: RUF001


@dataclass(frozen=True)
class Problem:
    m: int
    n: int
    k: int
    split_k: int | None = None  # pins the factor
    name: str = field(default="", compare=False)
    group: str = field(default="", compare=False)


def read_problems(entry: Entry, folder: Path) -> tuple[Problem, ...]:
    """From a list, inline sizes, or the name of a file, relative to `folder`."""
    if not isinstance(entry.value, str) or _INLINE.fullmatch(entry.value):
        return _collect(entry, _listed(entry))
    path = folder / Path(entry.text()).expanduser()
    if not path.exists():
        raise entry.error(
            f"there is no file {str(path)!r}; give a file, or sizes as in 16x4096x4096"
        )
    if path.suffix.lower() not in (".json", ".yaml", ".yml"):
        return _collect(Entry("", str(path)), _rows(path))
    document = read_document(path)
    if isinstance(document.value, dict):
        document = document.fields().get("problems", document)
    return _collect(document, _listed(document))


def _collect(origin: Entry, problems: Iterable[Problem]) -> tuple[Problem, ...]:
    distinct: dict[Problem, None] = {}
    for problem in problems:
        distinct.setdefault(problem)
        if len(distinct) > MOST_PROBLEMS:
            raise origin.error(f"there are more problems than the limit of {MOST_PROBLEMS:,}")
    if not distinct:
        raise origin.error("there are no problems")
    return tuple(distinct)


def _listed(entry: Entry) -> Iterator[Problem]:
    for item in entry.items():
        if not isinstance(item.value, str):
            yield _problem(item, item.fields())
            continue
        for sizes in filter(str.strip, re.split("[,;]", item.value)):
            sides = re.split("[xX×]", sizes)  # noqa: RUF001
            if len(sides) != 3:
                raise item.error(f"{sizes!r:.60} is not MxNxK, as in 16x4096x4096")
            where = f"{item.path} {sizes}".strip()
            m, n, k = (Entry(s, item.source, where).positive_number(_LARGEST_SIDE) for s in sides)
            yield Problem(m, n, k)


def _problem(origin: Entry, fields: dict[str, Entry]) -> Problem:
    given = {_column_name(key): entry for key, entry in fields.items()}
    given = {key: entry for key, entry in given.items() if key in _COLUMNS and entry.text()}
    if missing := [side.upper() for side in "mnk" if side not in given]:
        raise origin.error(f"{', '.join(missing)} is missing; a problem needs M, N and K")
    m, n, k = (given[side].positive_number(_LARGEST_SIDE) for side in "mnk")
    split_k = given["split_k"].positive_number() if "split_k" in given else None
    name, group = (given[key].text() if key in given else "" for key in ("name", "group"))
    return Problem(m, n, k, split_k, name, group)


def _column_name(cell: str) -> str:
    return re.sub(r"^split.?k$", "split_k", cell.strip().lower())


def _rows(path: Path) -> Iterator[Problem]:
    lines = io.StringIO(read_text(path), newline=None).readlines()
    try:
        first, delimiter, header = _find_header(path, lines)
        reader = csv.reader(
            lines[first + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True
        )
        for cells in reader:
            filled = [cell for cell in cells if cell.strip()]
            if not filled or [_column_name(cell) for cell in cells] == header:
                continue
            row = Entry("", str(path), f"line {first + 1 + reader.line_num}")
            if re.fullmatch(r"(grand )?totals?:?", filled[0].strip().lower()):
                raise row.error("it looks like a spreadsheet's total; remove it, or rename it")
            if any(cell.strip() for cell in cells[len(header) :]):
                raise row.error(f"it has {len(cells)} cells, and the header has {len(header)}")
            fields = {
                key: Entry(cell, row.source, f"{row.path}, column {key.upper()}")
                for key, cell in zip(header, cells, strict=False)
            }
            yield _problem(row, fields)
    except csv.Error as error:
        raise InputError(f"{path}: it is not valid CSV: {error}") from None


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names M, N and K. What splits it so is the delimiter."""
    for index, line in enumerate(lines[:100]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [_column_name(cell) for cell in cells]
            if not {"m", "n", "k"} <= set(header):
                continue
            if twice := [name for name in _COLUMNS if header.count(name) > 1]:
                raise InputError(f"{path}: line {index + 1}: the column {twice[0]!r} appears twice")
            return index, delimiter, header
    raise InputError(
        f"{path}: no header names the columns M, N and K, between commas, semicolons or tabs"
    )
