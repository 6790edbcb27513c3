"""A sweep's results as dicts of numbers and text, for a script or a data frame."""

import re
from typing import Any

from gemmery.results.files import BEST_COLUMNS, RESULT_COLUMNS, ResultFiles, Row, read_rows

TypedRow = dict[str, Any]
_TEXTS = {
    "kernel", "device", "status", "detail", "options", "name", "group", "dtype", "layout", "barred",
    "driver", "compiler", "library_sha256", "operation", "sizes", "family", "parameters",
    "reproduce", "compiler_note", "timing", "baseline",
}  # fmt: skip
_FLOATS = {
    "latency_ms", "tflops", "max_rel", "spread", "final_ms", "cost", "baseline_ms", "speedup",
    "baseline_spread",
}  # fmt: skip


def typed_rows(files: ResultFiles) -> tuple[list[TypedRow], list[TypedRow]]:
    """Read results.csv and best.csv, and give each row its kernel's parameters."""
    results, best = read_rows(files.results, RESULT_COLUMNS), read_rows(files.best, BEST_COLUMNS)
    parameters = {row["kernel"]: row["parameters"] for row in results}
    return (
        [_typed(row, row["parameters"]) for row in results],
        [_typed(row, parameters.get(row["kernel"], "")) for row in best],
    )


def _typed(row: Row, parameters: str) -> TypedRow:
    """Type a row's cells. Each parameter gets a column too, unless its name is taken."""
    cells = {column: _cell(column, text) for column, text in row.items()}
    pairs = (word.partition("=") for word in re.split(r" (?=\w+=)", parameters) if word)
    values = {name: _value(text) for name, _, text in pairs}
    return cells | {"parameters": values} | {k: x for k, x in values.items() if k not in cells}


def _cell(column: str, text: str) -> object:
    if column in _TEXTS:
        return re.sub(r"^'(?=[-=+@\t\r])", "", text)  # the quote is there for spreadsheets
    if not text:
        return None
    return float(text) if column in _FLOATS else _value(text)


def _value(text: str) -> object:
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    if re.fullmatch(r"-?\d*\.?\d+(e[-+]?\d+)?", text):
        return float(text)
    return {"true": True, "false": False}.get(text.lower(), text)
