"""Nothing is lost, whatever goes wrong."""

import os
import resource
import signal
import threading
import time
from pathlib import Path

import pytest

from gemmery.files import folder_lock
from gemmery.machine import compiler_slots
from support import Project, faulty, finish


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def children_of(pid):
    return [
        int(child)
        for f in Path(f"/proc/{pid}/task").glob("*/children")
        for child in f.read_text().split()
    ]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_a_compile_error_is_shown_once_and_tried_again(project):
    project.write_sweep(faulty(), faulty("does_not_compile", copy=[1, 2, 3]))
    for expected in ({"compiled": 1, "measured": 1, "finals": 1, "failed": 3}, {"failed": 3}):
        run = project.scons(succeeds=False)
        assert run.did == expected
        assert run.output.count("failed to compile") == 1
        assert [row["status"] for row in project.rows()] == [*["build_failed"] * 3, "ok"]
        assert "no_such_function" in project.rows()[0]["detail"]
        assert "no_such_function" in project.path("s/report.html").read_text()
    assert project.scons("kernels", succeeds=False).did == {"failed": 3}


def test_a_killed_compiler_is_named_and_tried_again(project):
    project.write_sweep(faulty())
    project.wrap_compiler('[ "$1" != -v ] && [ -n "$STARVE" ] && kill -9 $$')
    project.environment["STARVE"] = "1"
    project.scons("bench", succeeds=False)
    assert "killed by SIGKILL" in project.rows()[0]["detail"]
    del project.environment["STARVE"]
    assert project.scons("bench").did == {"compiled": 1, "measured": 1, "finals": 1}


@pytest.mark.exhaustive
def test_a_crash_is_tried_again_and_a_wrong_result_stays_a_failure(project):
    project.write_sweep(
        faulty("crashes_if_told", "writes_half"), problems="8x8x8,9x8x8,10x8x8,11x8x8"
    )
    project.environment["FAULTY_CRASH"] = "1"
    assert project.scons("bench", succeeds=False).did == {"compiled": 2, "measured": 7, "failed": 2}
    assert project.rows()[6]["detail"] == "not run after 3 failures in a row: killed by SIGABRT"
    project.environment.clear()
    assert project.scons("bench", succeeds=False).did == {"measured": 4, "finals": 4, "failed": 1}
    assert project.scons("bench", succeeds=False).did == {"failed": 1}


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_while_measuring(project, how):
    project.write_sweep(faulty("declines", "hangs", "none"))
    process = project.start("bench", "timeout=100")
    while process.stderr.readline() not in ("Measuring...\n", ""):
        pass
    [worker] = wait_for(lambda: children_of(process.pid))
    wait_for(lambda: "faulty_hangs" in Path(f"/proc/{worker}/maps").read_text())
    process.send_signal(how)
    run = finish(process)
    assert run.status != 0
    assert "Traceback" not in run.output
    wait_for(lambda: not is_running(worker), seconds=5)

    did = project.scons("bench", "only=*declines*,*none*").did
    assert (did.get("compiled"), did["measured"]) == (None, 1)


def test_edit_build_kill_revert(project):
    project.write_sweep(faulty(copy=[1, 2]))
    project.wrap_compiler('case "$* $STALL" in *none_2*yes) sleep 5;; esac')
    project.scons("kernels")
    first = project.libraries()[0]
    original = first.read_bytes()

    project.edit("kernels/common/job.hpp", "alpha == 0", "alpha == 7")
    project.environment["STALL"] = "yes"
    process = project.start("kernels", "-j1")
    wait_for(lambda: len(list(project.path(".cache").glob("*/*/[0-9a-f]*"))) == 3)
    wait_for(first.exists)  # A compile reaches the cache before its library is written.
    process.kill()
    finish(process)
    assert first.read_bytes() != original

    project.environment["STALL"] = ""
    project.edit("kernels/common/job.hpp", "alpha == 7", "alpha == 0")
    assert "compiled" not in project.scons("kernels").did
    assert first.read_bytes() == original


@pytest.mark.slow
def test_truncated_files_are_never_trusted(project):
    project.write_sweep(faulty())
    project.scons()
    [library], [entry] = project.libraries(), project.path(".cache").glob("*/*/*")
    beside = [library.with_suffix(suffix) for suffix in (".hpp", ".o", ".deps")]
    outputs, stored = [library, *beside, *project.path("s").iterdir()], entry.read_bytes()
    whole = [path.read_bytes() for path in outputs]
    for damaged, expected in (
        *(([path], {"cached": 1}) for path in (library, *beside[1:])),
        ([entry, *outputs], {"compiled": 1}),
    ):
        for path in damaged:
            os.truncate(path, path.stat().st_size // 2)
        assert project.scons().did == expected
        assert [path.read_bytes() for path in outputs] == whole
    assert entry.read_bytes() == stored


@pytest.mark.slow
def test_a_full_disk(project):
    """A limit on file size fails writes as a full disk does. The journal's log meets it first."""
    project.write_sweep(faulty(), problems=",".join(f"{m}x256x8" for m in range(200, 208)))
    project.scons("kernels")

    def fill_up():
        resource.setrlimit(resource.RLIMIT_FSIZE, (45_000, 45_000))

    assert "journal.sqlite" in project.scons("bench", succeeds=False, preexec_fn=fill_up).stderr
    assert not project.path("s/results.csv").exists()
    assert 0 < project.scons("bench").did["measured"] < 8
    assert [row["status"] for row in project.rows()] == ["ok"] * 8


@pytest.mark.slow
def test_compilers_are_capped_whatever_j_is(project):
    project.write_sweep(faulty(copy={"min": 1, "max": 2 * compiler_slots() + 2}))
    log = project.folder / "log"
    project.wrap_compiler(f'echo 1 >> "{log}"; sleep 0.3; echo -1 >> "{log}"')
    project.scons("kernels", "-j64")
    changes = [int(line) for line in log.read_text().split()]
    assert max(sum(changes[:end]) for end in range(len(changes))) == compiler_slots()


def test_two_builds_in_one_folder_take_turns(project):
    project.write_sweep(faulty(copy=[1, 2]))
    runs = [finish(process) for process in [project.start("bench") for _ in range(2)]]
    assert sorted((run.did for run in runs), key=len) == [
        {},
        {"compiled": 2, "measured": 2, "finals": 1},
    ]
    assert any("Waiting for another build" in run.stderr for run in runs)


@pytest.mark.parametrize("target", ["kernels", "bench"])
def test_nothing_compiles_or_is_timed_while_another_build_times(project, target):
    project.write_sweep(faulty())
    if target == "bench":
        project.scons("kernels")
    with folder_lock(project.locks / "gemmery-cpu.lock", lambda: None, threading.Event()):
        process = project.start(target)
        assert any(line.startswith("Waiting for another build") for line in process.stderr)
        assert not project.path("s/results.csv").exists()
        assert len(project.libraries()) == (target == "bench")
    assert finish(process).status == 0


@pytest.mark.slow
def test_eight_builds_on_one_empty_cache(project):
    project.write_sweep(faulty())
    processes = [project.start("kernels", f"build=b{i}", "cache=shared") for i in range(8)]
    assert [finish(process).status for process in processes] == [0] * 8
    libraries = [path.read_bytes() for path in project.folder.glob("b?/cpu/kernels/*.so")]
    assert libraries == libraries[:1] * 8
    assert project.scons("bench", "cache=shared").did == {"cached": 1, "measured": 1, "finals": 1}


@pytest.mark.slow
def test_awkward_paths_and_names_stay_text(tmp_path):
    project = Project(tmp_path / "a b $HOME é'(#", shortcuts=False)
    name = "=SUM(1)<script>alert('$x')</script>"
    (project.folder / "shapes $1.csv").write_text(f"M,N,K,name\n8,8,8,{name}\n")
    project.write_sweep(faulty(), name="my $sweep")
    flags = """flags='-DTEXT="a b; touch hacked"' -DMORE=$(touch\\ hacked)"""
    project.scons("sweep=my $sweep", "problems=shapes $1.csv", flags, "report", "package", "export")
    assert project.rows("my $sweep/best.csv")[0]["name"] == "'" + name
    report = project.path("my $sweep/report.html").read_text()
    assert "&lt;script&gt;" in report
    assert "<script>" not in report
    assert not list(tmp_path.rglob("hacked"))
