"""Sweeps, problem files, results and journals of the released commits, through the commands."""

import csv
import json
import re
import shutil
import sqlite3
from contextlib import closing

import pytest

CPU = ("arch=cpu", "isa=x86-64")
IDENTITY = ("kernel", "sizes", "name", "group", "dtype", "layout", "options", "status")


def rows_of(path):
    rows = csv.DictReader(path.read_text().splitlines())
    return sorted(tuple(row[column] for column in IDENTITY) for row in rows)


def records_in(journal):
    """Every measurement and verdict, whichever table holds it."""
    with closing(sqlite3.connect(journal)) as database:
        tables = database.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall()
        rows = [row for [table] in tables for row in database.execute(f"SELECT * FROM {table}")]
    return [set(row) for row in rows if any('"status"' in str(cell) for cell in row)]


def without_shipped_tiles(names):
    """A recorded sweep extends the shipped spaces, whose tiles a later release may choose anew."""
    return list(dict.fromkeys(re.sub(r"_cpu_\d\w+(?=_linear|_gated)", "", name) for name in names))


def test_sweeps_expand_to_the_same_kernels(stored):
    for listing in json.loads((stored.folder / "listings.json").read_text()):
        run = stored.scons(f"sweep={','.join(listing['sweeps'])}", *listing["target"], "list")
        assert without_shipped_tiles(run.stdout.split()) == without_shipped_tiles(
            listing["kernels"]
        )


def test_results_are_read_for_every_kernel_and_problem(stored):
    """The results are compared with a copy whose times are a thousand times as long."""
    rows = list(csv.DictReader((stored.folder / "results.csv").read_text().splitlines()))
    with (stored.folder / "slower.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        for row in rows:
            timed = [column for column in ("latency_ms", "final_ms") if row[column]]
            writer.writerow(row | {column: 1000 * float(row[column]) for column in timed})
    stored.gemmery("compare", "slower.csv", "results.csv", "markdown=compare.md")
    lines = (stored.folder / "compare.md").read_text().splitlines()
    changes = "\n".join(line for line in lines if "-99.9%" in line)
    for row in rows:
        assert row["kernel"] in changes
        assert row["sizes"] in changes


@pytest.mark.slow
def test_problem_files_give_the_same_problems(stored):
    """The first commit's are in YAML and JSON, and `record` wrote one of the later commit's."""
    names = ("groups", "variants") if stored.commit == "337f583" else ("recorded", "axpy")
    sweeps = ",".join(f"configs/own/{name}.yaml" for name in names)
    stored.scons(f"sweep={sweeps}", *CPU, "only=*_1024x512x256_6x2_*,axpy*", "bench")
    rows = rows_of(stored.folder / "build/cpu" / "+".join(names) / "results.csv")
    kernels = {row[0] for row in rows}
    assert len(kernels) >= len(names)
    assert rows == [row for row in rows_of(stored.folder / "results.csv") if row[0] in kernels]


@pytest.mark.slow
def test_a_build_folder_is_built_on_and_its_journal_loses_nothing(stored):
    build = stored.folder / "build/cpu"
    shutil.copy(build / "plain/results.csv", stored.folder / "old.csv")
    before = records_in(shutil.copy(build / "journal.sqlite", stored.folder))
    against = ("against=old.csv", "threshold=10000000")
    command = ("sweep=configs/own/plain.yaml", *CPU, *against, "compare", "package")

    assert stored.scons(*command).did["compiled"] == 2
    assert rows_of(build / "plain/results.csv") == rows_of(stored.folder / "old.csv")
    after = records_in(build / "journal.sqlite")
    assert len(before) > 10
    assert all(any(old <= new for new in after) for old in before)
    assert stored.scons(*command).did == {}
