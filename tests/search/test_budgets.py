"""`budget=` in real builds on the cpu."""

import json
import signal

import pytest

from support import faulty, finish

MILLIONS = faulty(copy={"min": 1, "max": 3_000_000}, noisy=[False, True])


def search_of(project):
    return json.loads(project.path("s/run.json").read_text())["search"]


def tried(project):
    return {row["kernel"] for row in project.rows()}


@pytest.mark.exhaustive
def test_a_search_of_millions_resumes_and_packages(project):
    project.write_sweep(MILLIONS, problems="32x32x32,16x48x32")
    assert "tried no kernel yet" in project.scons("budget=2", "kernels", succeeds=False).output
    run = project.scons("budget=2")
    assert (run.did["compiled"], run.did["finals"], "cached" in run.did) == (2, 2, False)
    first = tried(project)
    assert {path.stem for path in project.path("kernels").glob("*.hpp")} == first
    assert "best so far against the budget" in project.path("s/report.html").read_text()

    stamps = project.stamps()
    assert project.scons("budget=2").did == {}
    assert project.stamps() == stamps

    assert project.scons("budget=3", "package").did["compiled"] == 1
    assert first < tried(project)
    assert search_of(project)["rounds"][-1]["kernels"] == 3
    assert list(project.path("s/dist").glob("*.whl"))


@pytest.mark.slow
def test_ctrl_c_still_ends_in_winners_and_a_report(project):
    project.write_sweep(MILLIONS)
    process = project.start("budget=1h", "-j1")
    while not (line := process.stderr.readline()).startswith("Round 1"):
        assert line
    process.send_signal(signal.SIGINT)
    run = finish(process)
    assert run.status == 0, run.output
    assert project.rows("s/best.csv")[0]["kernel"] in tried(project)
    assert project.path("s/report.html").exists()


@pytest.mark.exhaustive
def test_a_time_is_spent_once_and_compares(project):
    project.write_sweep(MILLIONS)
    project.scons("budget=15s")
    first = tried(project)
    earlier = project.folder / "earlier.csv"
    earlier.write_bytes(project.path("s/results.csv").read_bytes())
    assert project.scons("budget=15s", f"against={earlier}", "compare").did == {}
    assert project.path("s/compare.md").exists()
    project.scons("budget=35s")
    assert first < tried(project)


@pytest.mark.exhaustive
def test_a_kernel_block_with_restrictions(project):
    (project.folder / "configs/add.c").write_text(
        "enum { plain, wide };\nvoid add(float* y, const float* x, int n) {\n"
        "  for (int i = 0; i < n; ++i) y[i] = x[i] + 1 + 0 * UNROLL * LANES * KIND;\n}\n"
    )
    (project.folder / "configs/add.py").write_text("def reference(x):\n    return x + 1\n")
    arguments = [{"name": "y", "role": "out", "shape": ["n"]}, {"name": "x", "shape": ["n"]}, "n"]
    sweep = {
        "kernel": {
            "source": "add.c",
            "entry": "add",
            "arguments": arguments,
            "reference": "add.py",
        },
        "parameters": {
            "UNROLL": {"min": 0, "max": 1000},
            "LANES": {"min": -5, "max": 1000},
            "KIND": ["plain", "wide"],
        },
        "restrictions": ["UNROLL % 8 == 0", "LANES < UNROLL"],
        "problems": "4096,1000",
    }
    (project.folder / "configs/s.yaml").write_text(json.dumps(sweep))
    assert project.scons("budget=9", "package").did["compiled"] == 9
    for row in project.rows():
        point = dict(pair.split("=") for pair in row["parameters"].split())
        assert int(point["UNROLL"]) % 8 == 0
        assert int(point["LANES"]) < int(point["UNROLL"])
    assert list(project.path("s/dist").glob("*.whl"))


@pytest.mark.exhaustive
def test_a_budget_too_small_for_every_dtype_says_which_has_no_winner(project):
    project.write_sweep(MILLIONS, dtype=["bf16", "fp16"])
    project.scons("budget=1", "-n")
    assert not project.path("s").exists()
    project.scons("budget=1")
    details = [row["detail"] for row in project.rows("s/best.csv")]
    assert (len(details), details.count("no kernel is selected for it")) == (2, 1)


@pytest.mark.exhaustive
def test_failures_are_reported_and_cost_one_of_the_budget(project):
    faults = ("none", "crashes", "does_not_compile", "writes_half", "declines")
    project.write_sweep(faulty(*faults), problems="31x32x32,17x48x32")
    assert project.scons("budget=50", succeeds=False).did["failed"] == 3
    assert len(tried(project)) == 5
    assert all("none" in row["kernel"] for row in project.rows("s/best.csv"))
    assert "Round" not in project.scons("budget=90", succeeds=False).output
