"""A verdict belongs to the checker that gave it, and stands until that checker changes."""

import signal
import sqlite3
from contextlib import closing

import pytest

from gemmery.errors import BuildError
from gemmery.results.journal import UNRECORDED_CHECKER, open_journal
from gemmery.results.measurement import Measurement
from support import faulty, finish

FORMAT_1 = """
CREATE TABLE screens (
    setting TEXT, library TEXT, options TEXT, problem TEXT, status TEXT, result TEXT,
    PRIMARY KEY (setting, library, options)
) WITHOUT ROWID;
CREATE INDEX wrong ON screens (library) WHERE status = 'wrong';
CREATE TABLE finals (
    setting TEXT, contenders TEXT, results TEXT, PRIMARY KEY (setting, contenders)
);
CREATE TABLE revision (number INTEGER);
INSERT INTO revision VALUES (7);
INSERT INTO screens VALUES ('s', 'lib', '', '8x8x8', 'wrong', '{"status": "wrong"}');
INSERT INTO finals VALUES ('s', 'f', '[{"status": "ok", "latency_ms": 2}]');
PRAGMA user_version = 1;
"""


def test_mending_a_reference_clears_the_bar_wherever_the_reference_lives(project):
    project.gemmery("new", "rows", "--like", "softmax")
    (project.folder / "kernels/rows/factors.py").write_text("def factor():\n    return 2\n")
    project.edit("kernels/rows/family.py", "powers / powers.sum", "factor() * powers / powers.sum")
    imports = "import sys\nsys.path.insert(0, 'kernels/rows')\nfrom factors import factor\n"
    project.edit("kernels/rows/family.py", "import numpy", f"{imports}import numpy")
    selection = ("sweep=rows", "only=*w64", "problems=3x7", "bench")
    assert project.scons(*selection, succeeds=False).did["failed"] == 1
    project.edit("kernels/rows/factors.py", "return 2", "return 1.0")
    assert project.scons(*selection).did == {"measured": 1, "finals": 1}
    assert project.rows("rows/best.csv")[0]["kernel"].endswith("w64")


def test_an_edit_to_the_shipped_reference_verifies_again(project):
    project.copy_gemmery()
    project.write_sweep(faulty())
    project.scons("bench")
    reference = "python/gemmery/operations/gemm/reference.py"
    project.edit(reference, "return alpha * self", "return 100 + alpha * self")
    assert project.scons("bench", succeeds=False).did == {"measured": 1, "failed": 1}
    project.edit(reference, "return 100 + alpha * self", "return alpha * self")
    assert project.scons("bench").did == {}


@pytest.mark.slow
def test_what_selftest_finds_stands_and_a_problem_with_only_barred_kernels_fails(project):
    project.write_sweep(faulty("wrong_when_m_is_33"))
    project.scons("bench")
    project.gemmery("selftest", "sweep=s", "arch=cpu", "problems=33x8x8", succeeds=False)
    run = project.scons("bench", "remeasure=1", succeeds=False)
    assert "bf16 rcr 32x32x32 has no winner, as every kernel that ran on it is barred" in run.stderr
    assert project.rows()[0]["barred"] == "wrong on bf16 rcr 33x8x8"


def test_a_stopped_remeasure_keeps_the_old_rows(project):
    project.write_sweep(faulty("crashes_if_told"))
    project.scons("bench")
    before = project.rows()
    project.environment["FAULTY_STALL"] = "1"
    process = project.start("bench", "remeasure=1")
    while process.stderr.readline() not in ("Measuring...\n", ""):
        pass
    process.send_signal(signal.SIGINT)
    assert finish(process).status != 0
    assert project.scons("bench").did == {}
    assert project.rows() == before


@pytest.mark.parametrize(
    "damage", [b'"latency_ms": 3.5', b'"latency_ms"; 2.5', b'"latency_m\xff": 2.5']
)
def test_one_changed_byte_in_the_journal_is_named(tmp_path, damage):
    path = tmp_path / "journal.sqlite"
    with open_journal(path) as journal:
        journal.record_screen("j", "s", ("lib", ""), "p", Measurement("ok", "", 2.5), again=False)
        assert journal.screens("s")["lib", ""].latency_ms == 2.5
    path.write_bytes(path.read_bytes().replace(b'"latency_ms": 2.5', damage))
    words = r"journal.sqlite is damaged \(a row of its screens has changed"
    with pytest.raises(BuildError, match=words), open_journal(path) as journal:
        journal.screens("s")


def test_a_journal_of_format_1_opens_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / "journal.sqlite")) as database:
        database.executescript(FORMAT_1)
    with open_journal(tmp_path / "journal.sqlite") as journal:
        assert journal.screens("s") == {("lib", ""): Measurement("wrong")}
        assert (journal.final("s", "f")[0].latency_ms, journal.revision()) == (2, 7)
        assert journal.wrong_libraries([UNRECORDED_CHECKER]) == {"lib": "8x8x8"}
        assert journal.wrong_libraries(["a later checker"]) == {}
        journal.record_trial(
            "a later checker", "edges", "cpu", ("lib", ""), Measurement("wrong", "x")
        )
        assert journal.wrong_libraries(["a later checker"]) == {"lib": "edges"}
