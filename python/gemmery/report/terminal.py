"""The winners, the failures and the comparison, as a build prints them when it ends."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from gemmery.compare.timings import Problem
from gemmery.compare.verdicts import BROKEN
from gemmery.report.cells import (
    common_prefix,
    counts_flop,
    devices_of,
    kind_of,
    none_ran,
    number,
    problem_labels,
    rate,
)
from gemmery.report.changes import Changes
from gemmery.report.speedups import omissions, speedups_of, weighed_by_time
from gemmery.results.files import Row

_MOST_FAILURES = 10
_MOST_CHANGES = 20
_WIDEST_SIZES = 40


def plain_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 220  # This keeps whole names on one line in a log.
    return console


def _table() -> Table:
    return Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def _winners_table(rows: Sequence[Row]) -> Table:
    prefix = common_prefix(row["kernel"] for row in rows)
    in_flop = any(map(counts_flop, rows))
    has_baseline = any(row["baseline_ms"] for row in rows)
    table = _table()
    kind = " ".join(kind_of(rows[0])).strip()
    widest = max(len(kind), *(len(row["sizes"]) for row in rows))
    table.add_column(kind, overflow="fold", width=min(widest, _WIDEST_SIZES))
    has_names = any(row["name"] for row in rows)
    if has_names:
        table.add_column("name", overflow="fold")
    table.add_column(f"winner ({prefix}...)" if prefix else "winner", overflow="fold")
    headings = ["us", "TFLOP/s" if in_flop else "GB/s"]
    for heading in headings + ["baseline us", "speed-up"] * has_baseline:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        winner = f"{row['kernel'].removeprefix(prefix)} {row['options']}".strip()
        baseline = [number(row["baseline_ms"], ",.1f", 1e3), number(row["speedup"], ".3f")]
        table.add_row(
            row["sizes"], *[row["name"]] * has_names, winner or "none",
            number(row["latency_ms"], ",.1f", 1e3), rate(row, in_flop), *baseline * has_baseline,
        )  # fmt: skip
    return table


def print_winners(best: Sequence[Row], run: Mapping[str, Any]) -> None:
    console = plain_console()
    kinds = defaultdict(list)
    for row in best:
        kinds[kind_of(row)].append(row)
    for rows in kinds.values():
        console.print(_winners_table(rows))
    console.soft_wrap = True
    speedups = speedups_of(best)
    means = [f"{each.mean:.3f}x {each.baseline}" for each in speedups]
    verdict = f"{' and '.join(means)}, geometric mean" if means else "no baseline was timed"
    console.print(f"On {devices_of(best)} ({run['device']['driver']}): {verdict}.")
    for each in speedups:
        if remarks := each.remarks():
            lead = [f"Against {each.baseline}:"] if len(speedups) > 1 else []
            console.print(*lead, *remarks)
    if left_out := [f"{count} with {lack}" for lack, count in omissions(best).items()]:
        console.print(f"Of {len(best)} problems, the speed-ups leave out {' and '.join(left_out)}.")
    if weighed := weighed_by_time(best):
        console.print(weighed)
    labels = problem_labels(map(Problem.of, best))
    for row in best:
        if row["detail"]:
            lead_in = (
                "On" if row["kernel"] else "No kernel ran" if none_ran(row) else "No winner on"
            )
            console.print(f"{lead_in} {labels[Problem.of(row)]}: {row['detail']}")


def print_failures(run: Mapping[str, Any]) -> None:
    # A compile error has been shown already, once for all its kernels.
    failures = [failure for failure in run["failures"] if failure["status"] != "build_failed"]
    entries = [
        "{status}: {kernel} on {problem} {options}".format(**failure).strip()
        + " ({rows} in all): {detail}".format(**failure)
        + (f"\n  To reproduce: {failure['reproduce']}" if failure.get("reproduce") else "")
        for failure in failures
    ]
    failed = {failure["kernel"] for failure in failures}
    entries += [
        f"barred: {name} was {why}" for name, why in run["barred"].items() if name not in failed
    ]
    for entry in entries[:_MOST_FAILURES]:
        print(entry)
    if len(entries) > _MOST_FAILURES:
        print(f"...and {len(entries) - _MOST_FAILURES} more, which the report lists.")
    unbuilt = [f for f in run["failures"] if f["status"] == "build_failed" and f.get("reproduce")]
    if unbuilt:
        first = unbuilt[0]
        print(f"build_failed: {first['kernel']} (the first of {len(unbuilt)})")
        print(f"  To reproduce: {first['reproduce']}")


def print_changes(changes: Changes, most_rows: int | None = _MOST_CHANGES) -> None:
    console = plain_console()
    console.print(f"\nAgainst {changes.against}:", soft_wrap=True)
    for section in changes.sections:
        console.print(section.summary, soft_wrap=True)
        if not section.rows:
            continue
        table = _table()
        for column in section.columns:
            table.add_column(
                column.heading,
                justify="right" if column.figure else "left",
                overflow="fold",
                no_wrap=not column.quoted,
            )
        for row in section.rows[:most_rows]:
            table.add_row(*row, style="bold red" if row[0] in BROKEN else None)
        console.print(table)
        if most_rows and len(section.rows) > most_rows:
            console.print(f"...and {len(section.rows) - most_rows} more, in the report.")
    console.soft_wrap = True
    for what, before, after in changes.differences:
        console.print(f"Warning: the {what} differs. It was {before}, and is now {after}.")
    for line in (*changes.notes, changes.conclusion):
        console.print(line)
