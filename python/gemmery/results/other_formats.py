"""Converts a CSV of times, from any Gemmery or from Composable Kernel, to today's columns.

Composable Kernel writes two formats. Its sweep driver writes the columns that ours start with. Its
C++ profiler writes a row for each verified run, with columns that vary by kind of kernel.
"""

import re
from collections.abc import Callable, Sequence

from gemmery.results.files import Row
from gemmery.results.measurement import Status

RowReader = Callable[[Sequence[str]], Row]

_SHARED_COLUMNS = ("kernel", "problem_idx", "M", "N", "K", "latency_ms", "verified")
_PROFILER_COLUMNS = ("m", "n", "k", "latency(ms)")
_DTYPE = r"(?:fp|bf|int)\d+\w*?"
# A fourth letter in the layout is the order of the Ds.
_NAME = re.compile(rf"(?P<kind>\w+?)_(?P<dtype>{_DTYPE})_(?P<layout>[rc]{{3}})[rc]?_")
_VARIANT_SUFFIX = re.compile(r"_(preshuffle|batched|grouped|multid|multiabd)(_.*)?$")
_PLAIN_KINDS = ("gemm", "gemm_universal", "gemm_streamk")
_ORDERS = {"RowMajor": "r", "ColumnMajor": "c"}


def row_reader(header: Sequence[str]) -> RowReader:
    """Return a converter for the rows under this header. Both raise ValueError on bad input."""
    header = [column.strip() for column in header]
    if is_profilers := "latency(ms)" in map(str.lower, header):
        header = [column.lower() for column in header]
    needed = _PROFILER_COLUMNS if is_profilers else _SHARED_COLUMNS
    if absent := [column for column in needed if column not in header]:
        what = "a profile of a GEMM with its sizes" if is_profilers else "a results.csv"
        raise ValueError(f"it is not {what}, as it has no column {', '.join(absent)}")

    def read(cells: Sequence[str]) -> Row:
        if is_profilers:
            cells = [cell.strip() for cell in cells]
        if is_profilers and len(cells) > len(header):
            return _from_profiler(_ends_of_long_row(header, cells))
        if len(cells) != len(header):
            raise ValueError(f"it has {len(cells)} cells, and the header has {len(header)}")
        row = dict(zip(header, cells, strict=True))
        if is_profilers:
            return _from_profiler(row)
        if "status" not in row:
            return _from_driver(row)
        # The oldest of our own files hold only plain GEMMs, and have neither column.
        return row if row.get("sizes") else {**row, "operation": "gemm", "sizes": _sizes(row)}

    return read


def _whole(row: Row, column: str) -> str:
    """Read a whole number, also in a spreadsheet's form such as 4096.0."""
    if not (digits := re.fullmatch(r"(\d+)(\.0)?", row[column].strip())):
        raise ValueError(f"{column} is {row[column]!r:.60}, which is no whole number")
    return digits[1]


def _sizes(row: Row, columns: str = "MNK") -> str:
    return "x".join(_whole(row, column) for column in columns)


def _implied_by_name(kernel: str) -> dict[str, str]:
    """Infer the operation, dtype and layout from a name, with Composable Kernel's defaults."""
    name, suffix = _NAME.match(kernel), _VARIANT_SUFFIX.search(kernel)
    kind, dtype, layout = name.groups() if name else ("gemm", "fp16", "rcr")
    if kind in _PLAIN_KINDS:
        kind = f"gemm{suffix[0]}" if suffix else "gemm"
    return {"kernel": kernel, "operation": kind, "dtype": dtype, "layout": layout}


def _outcome(latency_ms: str) -> dict[str, str]:
    """Give the status for a time. A kernel that declines a problem has 0, -1 or no time."""
    declined = re.fullmatch(r"(0|-1)(\.0*)?|", latency_ms.strip())
    return {"status": Status.UNSUPPORTED if declined else Status.OK, "latency_ms": latency_ms}


def _from_driver(row: Row) -> Row:
    is_wrong = row["verified"].strip().lower() == "false"
    outcome = {"status": Status.WRONG} if is_wrong else _outcome(row["latency_ms"])
    return {**_implied_by_name(row["kernel"]), "sizes": _sizes(row), **row, **outcome}


def _ends_of_long_row(header: Sequence[str], cells: Sequence[str]) -> Row:
    """Drop the extra cells that the multi-D profiler writes between K and the kernel's name."""
    first = header.index("k") + 1
    last = len(header) - header.index("name" if "name" in header else "latency(ms)")
    columns, kept = ([*each[:first], *each[-last:]] for each in (header, cells))
    return dict(zip(columns, kept, strict=True))


def _from_profiler(row: Row) -> Row:
    if not (name := row.get("name", "Composable Kernel's best")):  # the oldest have no names
        raise ValueError("it names no kernel")
    ours = _implied_by_name(name)
    if dtypes := [row[column] for column in ("dtype_a", "dtype_b") if row.get(column)]:
        ours["dtype"] = "/".join(dict.fromkeys(dtypes))
    orders = [_ORDERS.get(row.get(f"layout_{operand}", ""), "") for operand in "abc"]
    if all(orders):
        ours["layout"] = "".join(orders)
    # These columns change what is computed, so such a row must not match a plain GEMM.
    if row.get("structured_sparsity", "").lower() not in ("", "0", "0.0", "false"):
        ours["operation"] += "_sparse"
    if ours["operation"] == "gemm" and row.keys() & {"dtype_aq", "dtype_bq"}:
        ours["operation"] += "_scaled"
    split_k = _whole(row, "split_k") if row.get("split_k") else "1"
    return {
        **ours,
        **_outcome(row["latency(ms)"]),
        "sizes": _sizes(row, "mnk"),
        "problem_idx": "",
        "options": "" if split_k == "1" else f"split_k={split_k}",
        "device": row.get("device_name", ""),
        "driver": row.get("rocm_version", ""),
    }
