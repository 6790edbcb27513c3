"""The files that a sweep's measurements are published in: results.csv, best.csv and run.json."""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemmery.errors import BuildError

RESULTS_FORMAT = 1
UNRECORDED_TIMING = "chained"  # the timing of our older files and of Composable Kernel's
Row = Mapping[str, str]

RESULT_COLUMNS = (
    "kernel", "problem_idx", "M", "N", "K", "device", "latency_ms", "tflops", "non_zero", "max_rel",
    "verified", "status", "detail", "options", "name", "group", "dtype", "layout", "samples",
    "spread", "clock_mhz", "final_ms", "barred", "cost", "registers", "shared_bytes", "spill_bytes",
    "driver", "compiler", "library_sha256", "format", "operation", "sizes", "family", "parameters",
    "reproduce", "compiler_note", "timing",
)  # fmt: skip
BEST_COLUMNS = (
    "M", "N", "K", "kernel", "latency_ms", "tflops", "baseline", "baseline_ms", "speedup",
    "options", "problem_idx", "name", "group", "dtype", "layout", "flops", "bytes", "samples",
    "spread", "baseline_spread", "clock_mhz", "device", "detail", "format", "operation", "sizes",
    "timing", "count",
)  # fmt: skip


@dataclass(frozen=True)
class ResultFiles:
    folder: Path

    @property
    def results(self) -> Path:
        return self.folder / "results.csv"

    @property
    def best(self) -> Path:
        return self.folder / "best.csv"

    @property
    def run(self) -> Path:
        return self.folder / "run.json"

    def read_run(self) -> dict[str, Any]:
        run: dict[str, Any] = json.loads(self.run.read_bytes())
        return run


def to_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return "'" + value  # otherwise a spreadsheet would run it as a formula
    return value


def read_rows(path: Path, columns: Sequence[str]) -> list[Row]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows: list[Row] = list(csv.DictReader(file, strict=True))
    except (UnicodeDecodeError, csv.Error) as error:
        raise BuildError(f"{path} is damaged: {error}") from None
    for line, row in enumerate(rows, start=2):
        version = row.get("format") or ""
        if version.isdecimal() and int(version) > RESULTS_FORMAT:
            raise BuildError(f"{path} has format {version}; upgrade Gemmery to read it")
        required = columns[: columns.index("format")]
        if not version.isdecimal() or any(row.get(column) is None for column in required):
            raise BuildError(f"{path}: line {line} is not a whole row of Gemmery's results")
    return [_with_later_columns(row, columns) for row in rows]


def _with_later_columns(row: Row, columns: Sequence[str]) -> Row:
    """Fill in the columns after `format`, which older files lack. Those hold only plain GEMMs."""
    sizes = f"{row['M']}x{row['N']}x{row['K']}"
    plain = {"operation": "gemm", "sizes": sizes, "timing": UNRECORDED_TIMING, "count": "1"}
    return {**row, **{c: plain.get(c, "") for c in columns if row.get(c) is None}}
