"""The rows of a results.csv, Gemmery's or Composable Kernel's, as a comparison needs them."""

import csv
import io
import math
import re
from collections.abc import Iterator
from typing import NamedTuple, Self

from gemmery.errors import InputError
from gemmery.results.files import RESULTS_FORMAT, UNRECORDED_TIMING, Row
from gemmery.results.measurement import Status
from gemmery.results.other_formats import row_reader

_STATUSES = frozenset(Status)
_TRAILING_ONES = re.compile(r"(x1)+$")


class Problem(NamedTuple):
    """The columns that identify a problem within one file."""

    operation: str
    dtype: str
    layout: str
    sizes: str
    number: str  # This is problem_idx. It tells apart problems that pin an option differently.
    name: str = ""

    @classmethod
    def of(cls, row: Row) -> Self:
        return cls(
            row["operation"], row.get("dtype", ""), row.get("layout", ""), row["sizes"],
            row["problem_idx"], row.get("name", ""),
        )  # fmt: skip

    @property
    def shape(self) -> tuple[str, ...]:
        """The part that identifies a problem across files, since its number can change.

        Older files fill an operation's sizes up to three with ones, so trailing ones do not count.
        """
        return self.operation, self.dtype, self.layout, _TRAILING_ONES.sub("", self.sizes)


class Timing(NamedTuple):
    """One candidate's result on one problem. Only a row whose status is ok has times."""

    kernel: str
    options: str
    problem: Problem
    status: str
    detail: str
    screen_ms: float | None
    final_ms: float | None
    spread: float
    barred: bool
    device: str
    driver: str
    timing: str = UNRECORDED_TIMING


def parse_timings(content: bytes, source: str) -> list[Timing]:
    try:
        timings = list(_timings(content.decode("utf-8-sig")))
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{source}: it is not CSV in UTF-8: {error}") from None
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None
    if not timings:
        raise InputError(f"{source}: it has no rows")
    return timings


def _timings(text: str) -> Iterator[Timing]:
    lines = io.StringIO(text, newline="")
    delimiter = max(",;\t", key=lines.readline().count)
    lines.seek(0)
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    header = next(reader, [])
    read_row = row_reader(header)
    for cells in reader:
        if not any(cells) or cells == header:  # Concatenated files repeat their header.
            continue
        try:
            yield _timing(read_row(cells))
        except ValueError as error:
            raise ValueError(f"line {reader.line_num}: {error}") from None


def _timing(row: Row) -> Timing:
    if (_number(row, "format") or 0) > RESULTS_FORMAT:
        raise ValueError(f"it has format {row['format']}; upgrade Gemmery to read it")
    if row["status"] not in _STATUSES:
        raise ValueError(f"{row['status']!r:.60} is not a status")
    screen_ms = final_ms = None
    if row["status"] == Status.OK:
        screen_ms, final_ms = _number(row, "latency_ms"), _number(row, "final_ms") or None
        if not screen_ms:
            raise ValueError("its status is ok, but it has no latency_ms above 0")
    return Timing(
        row["kernel"], row.get("options", ""), Problem.of(row), row["status"],
        row.get("detail", ""), screen_ms, final_ms, _number(row, "spread") or 0,
        bool(row.get("barred")), row.get("device", ""), row.get("driver", ""),
        row.get("timing") or UNRECORDED_TIMING,
    )  # fmt: skip


def _number(row: Row, column: str) -> float | None:
    if not row.get(column):
        return None
    try:
        value = float(row[column])
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"{column} is {row[column]!r:.60}, which is no number from 0 up")
    return value
