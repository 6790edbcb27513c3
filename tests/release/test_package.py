import csv
import json
import os
import shutil
import sys
import tarfile

import numpy as np
import pytest

import gemmery
from gemmery.errors import BuildError
from gemmery.results.files import BEST_COLUMNS, RESULT_COLUMNS, read_rows, to_csv
from support import ROOT, faulty, integers, output_of, product


def manifest_of(project, sweep="s"):
    return json.loads(project.path(f"{sweep}/release/manifest.json").read_text())


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_tuned_shapes_get_their_winners(cpu_release):
    library, best = gemmery.load(cpu_release.path("s+t/release")), cpu_release.rows("s+t/best.csv")
    for row in best:
        a, b = (integers((int(row[r]), int(row[c])), row["dtype"]) for r, c in ("MK", "KN"))
        b = np.asfortranarray(b) if row["layout"] == "rcr" else b
        assert library.select(a, b).kernel == row["kernel"]
    manifest = manifest_of(cpu_release, "s+t")
    assert manifest["linked_library_checked"] is True
    assert manifest["isa"] != "native"
    assert {choice["kernel"] for choice in manifest["choices"]} == {row["kernel"] for row in best}


def test_winners_and_ties_ship_and_other_shapes_get_what_did_best_nearby(project):
    project.write_sweep(faulty(copy=[1, 2, 3, 4]), problems="1x64x64,200x64x64")
    project.scons("bench")
    rows = project.rows()
    for row, made_up in zip(rows, (1, 5, 1.02, 1.005, 50, 10, 20, 60), strict=True):
        row["latency_ms"] = row["final_ms"] = made_up
    project.path("s/results.csv").write_text(to_csv(RESULT_COLUMNS, rows))
    project.lose_device()
    project.scons("package")
    library, w = gemmery.load(project.path("s/release")), integers((70, 60))
    assert [name[-1] for name in library.kernels] == ["1", "2", "4"]
    assert [library.select(integers((m, 60)), w.T).kernel[-1] for m in (3, 150, 900)] == [
        "1",
        "2",
        "2",
    ]
    for kernel in library.kernels:
        assert np.array_equal(library.gemm(w, w.T, kernel=kernel), product(w, w.T))


def test_made_again_it_has_the_same_bytes(cpu_release):
    before = contents(cpu_release.path("s+t/dist"))
    assert {str(name)[:9] for name in before} == {"demo-1.2-", "demo-1.2+"}
    assert "Packaging" not in cpu_release.scons("sweep=s,t", "package").stderr
    shutil.rmtree(cpu_release.path("s+t/dist"))
    cpu_release.scons("sweep=s,t", "package")
    assert contents(cpu_release.path("s+t/dist")) == before


@pytest.mark.needs("cmake", "pkg-config")
def test_c_users_build_against_the_archive(cpu_release, tmp_path):
    with tarfile.open(*cpu_release.path("s+t/dist").glob("*.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    root, out = tmp_path / "demo-1.2", tmp_path / "out"
    output_of(
        "cmake",
        "-S",
        ROOT / "examples/c",
        "-B",
        out,
        "-DRELEASE=demo",
        f"-DCMAKE_PREFIX_PATH={root}",
    )
    output_of("cmake", "--build", out)
    assert "gave 2 20 2 47" in output_of(out / "multiply")

    environment = os.environ | {
        "PKG_CONFIG_PATH": f"{root}/lib/pkgconfig",
        "LD_LIBRARY_PATH": f"{root}/lib",
    }
    flags = output_of("pkg-config", "--cflags", "--libs", "demo", env=environment).split()
    output_of(
        "gcc",
        "-std=c99",
        "-Wall",
        "-Werror",
        ROOT / "examples/c/multiply.c",
        *flags,
        "-o",
        out / "again",
    )
    assert "gave 2 20 2 47" in output_of(out / "again", env=environment)


def test_the_wheel_needs_no_gemmery(cpu_release, tmp_path):
    [wheel] = cpu_release.path("s+t/dist").glob("*.whl")
    output_of(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--target",
        tmp_path,
        wheel,
    )
    program = (
        "import sys; sys.modules['gemmery'] = None; import demo, numpy;"
        "x = numpy.ones((2, 3), 'float16'); print(demo.gemm(x, x.T.copy()).sum(), demo.__version__)"
    )
    assert output_of(sys.executable, "-c", program, cwd=tmp_path) == "12.0 1.2\n"


@pytest.mark.exhaustive
def test_what_failed_or_varies_is_not_shipped(project):
    project.write_sweep(
        faulty("slow", noisy=[False, True]),
        faulty("wrong_when_m_is_33"),
        name="t",
        problems="33x8x8",
    )
    project.scons("sweep=t", "bench", "only=*wrong*", succeeds=False)
    spaces = faulty("none", "crashes", "wrong_when_m_is_33", noisy=True), faulty()
    project.write_sweep(*spaces)
    run = project.scons("package", succeeds=False)
    assert (
        "barred: gemm_bf16_rcr_faulty_wrong_when_m_is_33_1 was wrong on bf16 rcr 33x8x8"
        in run.stdout
    )
    assert project.rows("s/best.csv")[0]["options"] == "noisy=1"
    manifest = manifest_of(project)
    assert list(manifest["kernels"]) == ["gemm_bf16_rcr_faulty_none_1"]
    assert [timing["options"] for timing in manifest["choices"][0]["measurements"]] == [""]
    project.scons("package", "atomics=1", "only=*none*")
    assert manifest_of(project)["choices"][0]["options"] == "noisy=1"


@pytest.mark.slow
def test_a_failed_check_leaves_the_last_release_whole(project):
    project.write_sweep(faulty())
    project.scons("package")
    before = [contents(project.path(f"s/{part}")) for part in ("release", "dist")]
    project.write_sweep(faulty("wrong_when_linked"))
    assert "failed its check" in project.scons("package", succeeds=False).stderr
    assert [contents(project.path(f"s/{part}")) for part in ("release", "dist")] == before

    run = project.scons("bench", succeeds=False)
    assert run.did == {"failed": 1}
    assert project.rows()[0]["detail"].startswith("in a release, gemm_bf16_rcr_faulty_wrong_when")


@pytest.mark.slow
def test_without_the_device_a_release_needs_the_stored_verdicts(project):
    project.write_sweep(faulty())
    project.environment["TRUE_VERDICTS"] = "1"
    project.scons("package")
    checked = manifest_of(project)
    project.lose_device()
    project.scons("package")
    assert manifest_of(project) == checked | {"linked_library_checked": False}

    project.path("journal.sqlite").unlink()
    assert "has no verdict for it" in project.scons("package", succeeds=False).stderr


def test_without_the_device_stale_kernels_are_left_out(project):
    project.write_sweep({"family": "cpu"}, faulty())
    project.scons("bench")
    project.lose_device()
    project.edit("kernels/cpu/gemm.hpp", "1 << 18", "1 << 19")
    assert "1 kernels have changed since they were measured" in project.scons("package").stderr
    assert list(manifest_of(project)["kernels"]) == ["gemm_bf16_rcr_faulty_none_1"]
    assert manifest_of(project)["linked_library_checked"] is False
    assert "nothing to package" in project.scons("package", "only=*_cpu_*", succeeds=False).stderr


def test_results_of_format_1_open_whole():
    for name, columns in (("results.csv", RESULT_COLUMNS), ("best.csv", BEST_COLUMNS)):
        path = ROOT / "tests/release/format_1" / name
        stored = csv.DictReader(path.read_text().splitlines())
        for read, row in zip(read_rows(path, columns), stored, strict=True):
            assert read.items() >= row.items()
            assert (read["operation"], read["sizes"]) == ("gemm", "{M}x{N}x{K}".format(**row))


def test_newer_or_cut_results_are_refused(tmp_path):
    text = (ROOT / "tests/release/format_1/results.csv").read_text()
    for damaged, words in (
        (text.replace(",1\n", ",2\n"), "upgrade Gemmery"),
        (text[:-40], "not a whole row"),
    ):
        (tmp_path / "results.csv").write_text(damaged)
        with pytest.raises(BuildError, match=words):
            read_rows(tmp_path / "results.csv", RESULT_COLUMNS)
