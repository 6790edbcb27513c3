"""The winners and the failures, as the build's last words."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from gemmery.bench.results import Row

_MOST_FAILURES = 10


def sizes(row: Row) -> str:
    return f"{row['M']}x{row['N']}x{row['K']}"


def number(cell: str, pattern: str, scale: float = 1) -> str:
    return format(float(cell) * scale, pattern) if cell else ""


def mean_speedup(best: Sequence[Row]) -> float | None:
    speedups = [float(row["speedup"]) for row in best if row["speedup"]]
    return statistics.geometric_mean(speedups) if speedups else None


def baseline_of(best: Sequence[Row]) -> str:
    return next((row["baseline"] for row in best if row["baseline"]), "")


def plain_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 220  # a log keeps whole names on one line
    return console


def print_winners(best: Sequence[Row], run: Mapping[str, Any]) -> None:
    console = plain_console()
    for dtype, layout in dict.fromkeys((row["dtype"], row["layout"]) for row in best):
        rows = [row for row in best if (row["dtype"], row["layout"]) == (dtype, layout)]
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        table.add_column("M x N x K", no_wrap=True)
        table.add_column(f"winner (gemm_{dtype}_{layout}_...)", overflow="fold")
        for heading in ("us", "TFLOP/s", "vendor us", "speed-up"):
            table.add_column(heading, justify="right")
        for row in rows:
            winner = f"{row['kernel'].partition(f'_{layout}_')[2]} {row['options']}".strip()
            table.add_row(
                sizes(row), winner or "none", number(row["latency_ms"], ",.1f", 1e3),
                number(row["tflops"], "#.3g").rstrip("."), number(row["baseline_ms"], ",.1f", 1e3),
                number(row["speedup"], ".3f"),
            )  # fmt: skip
        console.print(table)
    console.soft_wrap = True
    where = f"{run['device']['model']} ({run['device']['driver']})"
    speedup = mean_speedup(best)
    verdict = f"{speedup:.3f}x {baseline_of(best)}, geometric mean" if speedup else "no vendor time"
    console.print(f"On {where}: {verdict}.")
    for row in best:
        if row["detail"]:
            lead = "On" if row["kernel"] else "No kernel ran"
            console.print(f"{lead} {row['dtype']} {row['layout']} {sizes(row)}: {row['detail']}")


def print_failures(run: Mapping[str, Any]) -> None:
    # A compile error has been shown already, once for all its kernels.
    failures = [failure for failure in run["failures"] if failure["status"] != "build_failed"]
    lines = [
        "{status}: {kernel} on {problem} {options}".format(**failure).strip()
        + " ({rows} in all): {detail}".format(**failure)
        for failure in failures
    ]
    failed = {failure["kernel"] for failure in failures}
    lines += [
        f"barred: {name} was {why}" for name, why in run["barred"].items() if name not in failed
    ]
    for line in lines[:_MOST_FAILURES]:
        print(line)
    if len(lines) > _MOST_FAILURES:
        print(f"...and {len(lines) - _MOST_FAILURES} more, which the report lists.")
