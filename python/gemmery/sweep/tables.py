"""Reads a table as people and spreadsheets save one, whatever its delimiter."""

import csv
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gemmery.errors import InputError
from gemmery.sweep.documents import Entry

_LINES_BEFORE_HEADER = 100


@dataclass(frozen=True)
class Columns:
    """The columns that a header must have. `known_as` maps a heading to its standard name."""

    known_as: Callable[[str], str]
    needed: Collection[str]
    single: Collection[str]  # the columns that may appear only once


class Header(NamedTuple):
    line: int  # from 0
    delimiter: str
    cells: list[str]


def read_table(
    source: str, lines: Sequence[str], found: Header, columns: Columns
) -> Iterator[tuple[Entry, dict[str, Entry]]]:
    """Yield each row's position, and its cells by their headings as written."""
    first, delimiter, header = found
    try:
        names, headings = list(map(columns.known_as, header)), _distinct(header)
        reader = csv.reader(
            lines[first + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True
        )
        for cells in reader:
            filled = [cell for cell in cells if cell.strip()]
            # Concatenated tables repeat their header.
            if not filled or all(map(operator.eq, map(columns.known_as, cells), names)):
                continue
            row = Entry("", source, f"line {first + 1 + reader.line_num}")
            if re.fullmatch(r"(grand )?totals?:?", filled[0].strip().lower()):
                raise row.error("it looks like a spreadsheet's total; remove it, or rename it")
            if any(cell.strip() for cell in cells[len(header) :]):
                raise row.error(f"it has {len(cells)} cells, and the header has {len(header)}")
            yield row, cells_of(row, dict(zip(headings, cells, strict=False)))
    except csv.Error as error:
        raise InputError(f"{source}: it is not valid CSV: {error}") from None


def cells_of(row: Entry, texts: Mapping[str, str]) -> dict[str, Entry]:
    return {
        heading: Entry(text, row.source, f"{row.path}, column {heading.upper()}")
        for heading, text in texts.items()
    }


def _distinct(header: Sequence[str]) -> list[str]:
    """Add the column's number to each empty or repeated heading, to make it unique."""
    seen, headings = {""}, []
    for number, heading in enumerate(map(str.strip, header), start=1):
        headings.append(
            f"{heading} (column {number})".strip() if heading.lower() in seen else heading
        )
        seen.add(heading.lower())
    return headings


def find_header(source: str, lines: Sequence[str], columns: Columns) -> Header | None:
    """Find the first line that has the needed columns, and the delimiter that splits it."""
    for index, line in enumerate(lines[:_LINES_BEFORE_HEADER]):
        for delimiter in ",;\t|":
            # A log's line can be longer than the csv module lets a cell be.
            start = line[: csv.field_size_limit()]
            cells = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True), [])
            names = list(map(columns.known_as, cells))
            if not set(columns.needed) <= set(names):
                continue
            if twice := [name for name in columns.single if names.count(name) > 1]:
                raise InputError(
                    f"{source}: line {index + 1}: the column {twice[0]!r} appears twice"
                )
            return Header(index, delimiter, cells)
    return None
