"""`scons compare`. The earlier times are edited by factors far beyond any noise."""

import pytest

from gemmery.results.files import RESULT_COLUMNS, to_csv
from support import Project, faulty


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("compare"))
    project.write_sweep(faulty(), problems="32x32x32,16x32x32,8x32x32")
    return project


def test_a_missing_or_bad_file_is_reported_before_any_work(project):
    (project.folder / "bad.csv").write_text("M,N,K\n1,1,1\n")
    for argument, cause in (
        ("against=", "`compare` needs earlier results"),
        ("against=gone.csv", "against=gone.csv: No such file"),
        ("against=bad.csv", "against=bad.csv: it is not a results.csv"),
    ):
        run = project.scons("compare", "build=fresh", argument, succeeds=False)
        [message] = run.output.splitlines()
        assert cause in message
    assert not list(project.folder.glob("fresh/*/kernels/*"))


@pytest.mark.slow
def test_compare_from_the_command_line(project):
    project.scons("bench")
    results, markdown, report = (
        project.path(f"s/{name}") for name in ("results.csv", "compare.md", "report.html")
    )

    def scaled(factor):
        times = ("latency_ms", "final_ms")
        rows = [r | {t: float(r[t]) * factor for t in times} for r in project.rows()]
        return to_csv(RESULT_COLUMNS, rows).encode()

    old = project.folder / "old $1.csv"
    old.write_bytes(scaled(1e-6))
    run = project.scons("compare", "against=old $1.csv", succeeds=False)
    assert run.did == {}
    assert "there is a regression against old $1.csv" in run.stderr
    for text in (run.stdout, markdown.read_text(), report.read_text()):
        assert "Kernels: 1 slower." in text
    written = report.stat().st_mtime_ns
    project.scons("compare", "against=old $1.csv", succeeds=False)
    assert report.stat().st_mtime_ns == written

    project.scons("compare", "against=old $1.csv", "threshold=1000000000")
    assert "No regression" in markdown.read_text()

    # The very file that the run rewrites: its old content is what counts, and is kept.
    results.write_bytes(earlier := scaled(1e-6))
    run = project.scons("compare", "against=build/cpu/s/results.csv", succeeds=False)
    assert "Kernels: 1 slower." in run.stdout
    assert results.read_bytes() != earlier
    assert [copy.read_bytes() for copy in results.parent.glob("results-*.csv")] == [earlier]


def test_each_timing_keeps_its_own_measurements_and_a_mix_is_named(project):
    def measured(*variables):
        project.scons("bench", *variables)
        return project.rows()

    behind, chained = measured(), measured("timing=chained")
    assert [{row["timing"] for row in rows} for rows in (behind, chained)] == [
        {"behind"},
        {"chained"},
    ]
    assert [row["latency_ms"] for row in behind] != [row["latency_ms"] for row in chained]
    released = [column for column in RESULT_COLUMNS if column != "timing"]
    (project.folder / "released.csv").write_text(to_csv(released, chained))
    variables = "compare", "against=released.csv", "threshold=1000000000"
    assert "timing" not in project.scons(*variables, "timing=chained").stdout
    said = project.scons(*variables).stdout
    assert "the timing differs. It was chained, and is now behind." in said
    assert "measure with timing=chained" in said
    assert project.rows() == behind
