"""Exactly what changed is redone."""

import json
import os
import shutil

import pytest

from support import Project, faulty, output_of

CPU = {"family": "cpu", "micro_m": [2, 4]}
PROBLEMS = "32x32x32,48x16x8"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("original"))
    project.write_sweep(CPU, faulty(), problems=PROBLEMS)
    assert project.scons().did == {"compiled": 3, "measured": 6, "finals": 2}
    return project


@pytest.fixture
def built(original, project):
    shutil.copytree(original.folder, project.folder, dirs_exist_ok=True)
    project.scons()
    return project


def rewritten_by(project, *arguments):
    before = project.stamps()
    run = project.scons(*arguments)
    return run, {path.name for path, stamp in project.stamps().items() if before.get(path) != stamp}


def test_touching_reordering_and_reformatting(built):
    for path in built.folder.rglob("*"):
        if "build" not in path.parts:
            path.touch()
    (built.folder / "configs/s.yaml").write_text(
        f"problems: {PROBLEMS}  # as before\nlayout: rcr\ndtype: [bf16]\nspaces:\n"
        "- family: faulty\n- micro_m: {values: [4, 2]}\n  family: cpu\n"
    )
    run, rewritten = rewritten_by(built)
    assert (run.did, rewritten) == ({}, set())


def test_values_added_removed_and_shared(built):
    built.write_sweep(CPU | {"micro_m": [2, 4, 6]}, faulty(), problems=PROBLEMS)
    did = built.scons("bench").did
    assert (did["compiled"], did["measured"]) == (1, 2)

    built.write_sweep(CPU | {"micro_m": 4}, problems=PROBLEMS)
    assert built.scons("bench").did == {"finals": 2}
    assert {row["kernel"][-3:] for row in built.rows()} == {"4x2"}
    assert len(built.libraries()) == 4

    built.write_sweep(CPU | {"micro_m": [2, 3]}, name="t", problems=PROBLEMS)
    assert built.scons("bench", "sweep=t").did == {"compiled": 1, "measured": 2, "finals": 2}
    built.write_sweep(CPU, faulty(), problems=PROBLEMS)
    assert built.scons("bench").did == {}


def test_a_problem_added(built):
    assert built.scons("bench", f"problems=8x8x8,{PROBLEMS}").did == {"measured": 3, "finals": 1}
    assert built.scons("bench", "problems=8x8x8").did == {}
    assert len(built.rows()) == 3


def test_a_comment_and_then_code_in_a_header(built):
    before = [path.read_bytes() for path in built.libraries()]
    built.edit("kernels/common/cpu/vector.hpp", "#pragma once", "// A remark.\n\n#pragma once")
    run, rewritten = rewritten_by(built)
    assert run.did == {"compiled": 2}
    assert all(name.endswith((".so", ".o", ".deps")) for name in rewritten)
    assert [path.read_bytes() for path in built.libraries()] == before

    header = built.folder / "kernels/cpu/gemm.hpp"
    stamp = header.stat()
    built.edit("kernels/cpu/gemm.hpp", "1 << 18", "1 << 19")  # the same size and, below, time
    os.utime(header, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    run = built.scons("bench", "--debug=explain")
    assert run.did == {"compiled": 2, "measured": 4, "finals": 2}
    assert "because `kernels/cpu/gemm.hpp' changed" in run.stdout


def test_a_template_and_the_generator(built):
    built.edit("kernels/faulty/kernel.hpp.j2", "usleep(300)", "usleep(200)")
    assert built.scons("bench").did == {"compiled": 1, "measured": 2, "finals": 2}
    built.copy_gemmery()
    built.edit("python/gemmery/codegen/headers.py", "def ", "# A comment.\ndef ")
    assert built.scons("bench").did == {}
    built.edit("python/gemmery/codegen/headers.py", '"family":', '"kernel_family":')
    assert built.scons("bench").did == {"compiled": 3, "measured": 6, "finals": 2}


@pytest.mark.slow
def test_flags_and_compilers(built):
    assert built.scons("bench", "flags=-DUNUSED").did == {"compiled": 3}
    assert built.scons("kernels").did == {"cached": 3}
    (built.folder / "alias").symlink_to(shutil.which("g++"))
    built.environment["CXX"] = str(built.folder / "alias")
    assert built.scons("kernels").did == {}
    built.wrap_compiler('[ "$1" = -v ] && echo "gcc version 99.1" && exit')
    assert built.scons("kernels").did == {"compiled": 3}


def test_a_debug_build_is_kept_apart(built):
    _, rewritten = rewritten_by(built, "kernels", "debug=1", "only=*faulty*")
    [library] = (built.folder / "build/cpu-debug/kernels").glob("*.so")
    assert library.name in rewritten
    assert str(built.folder / "kernels/common").encode() in library.read_bytes()
    assert built.scons("kernels").did == {}


def test_another_device_and_another_vendor_library(built):
    built.append("site_scons/site_init.py", "import numpy\nnumpy.__version__ += '.1'\n")
    assert built.scons("bench").did == {"finals": 2}
    built.environment["OMP_NUM_THREADS"] = "3"  # a cpu's thread count stands for its driver
    assert built.scons("bench").did == {"measured": 6, "finals": 2}


def test_the_reports_template(built):
    built.copy_gemmery()
    built.scons()
    built.edit("python/gemmery/report/templates/report.html.j2", "<h2>Winners", "<h2>The winners")
    run, rewritten = rewritten_by(built)
    assert (run.did, rewritten) == ({}, {"report.html"})


def test_measuring_again_reaches_every_sweep_that_shares_the_kernel(built):
    built.write_sweep(faulty(), name="t", problems="32x32x32")
    assert built.scons("bench", "sweep=t", "remeasure=1").did == {"measured": 1, "finals": 1}
    built.scons("bench")
    [again] = built.rows("t/results.csv")
    [shown] = (row for row in built.rows() if (row["kernel"], row["M"]) == (again["kernel"], "32"))
    assert shown["latency_ms"] == again["latency_ms"]


def test_a_second_checkout_compiles_nothing_and_measures_all(built, tmp_path):
    built.scons("kernels", f"cache={tmp_path}/shared $cache")
    second = Project(tmp_path / "second")
    second.write_sweep(CPU, faulty(), problems=PROBLEMS)
    run = second.scons("bench", f"cache={tmp_path}/shared $cache", "build=elsewhere")
    assert run.did == {"cached": 3, "measured": 6, "finals": 2}
    second.scons("kernels")
    assert [p.read_bytes() for p in second.libraries()] == [
        p.read_bytes() for p in built.libraries()
    ]


def test_a_dry_run_changes_nothing(built):
    built.edit("kernels/cpu/gemm.hpp", "1 << 18", "1 << 19")
    run, rewritten = rewritten_by(built, "-n")
    assert (run.stdout.count("compile build/cpu/kernels/"), rewritten) == (2, set())
    before = set(built.folder.iterdir())
    built.scons("-n", "build=fresh", "report", "package", "export")
    assert set(built.folder.iterdir()) == before


def test_cleaning_keeps_only_the_measurements(built):
    built.scons("-c")
    left = {path.name for path in (built.folder / "build").rglob("*") if path.is_file()}
    assert left - {".sconsign.dblite"} == {"journal.sqlite"}
    assert built.scons("bench").did == {"compiled": 3}


def test_a_clean_parallel_build_settles_at_once(project):
    project.write_sweep(CPU, faulty())
    assert project.scons("kernels", "-j16").did == {"compiled": 3}
    run, rewritten = rewritten_by(project, "kernels", "-j16")
    assert (run.did, rewritten) == ({}, set())
    first, *others = json.loads((project.folder / "build/compile_commands.json").read_text())
    assert len(others) == 2
    output_of(*first["arguments"], "-fsyntax-only", cwd=first["directory"])
