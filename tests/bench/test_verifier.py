import pytest

from support import Project, faulty

CAUSES = {
    "drops_a_step": "differ in the exact check",
    "writes_half": "128 of 256 elements",
    "writes_past_end": "past the end of C",
    "writes_before_start": "before the start of C",
    "writes_input": "wrote to its inputs",
    "overruns_workspace": "past the end of its workspace",
    "trusts_workspace": "256 of 256 elements",
    "adds_to_output": "256 of 256 elements",
    "truncates": "elements",
    "sums_in_bf16": "elements",
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("sm_90a", marks=pytest.mark.gpu)])
def swept(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("verifier"), request.param)
    faults = ("none", "wrong_when_m_is_33", "declines", *CAUSES)
    project.write_sweep(faulty(*faults), problems="16x16x4096,16x16x65536,33x8x64")
    project.run = project.scons("bench", succeeds=False)
    return project


def rows_of(project, fault):
    return [row for row in project.rows() if row["kernel"].endswith(f"faulty_{fault}_1")]


def test_a_right_kernel_passes_among_wrong_ones(swept):
    rows = rows_of(swept, "none")
    assert [(row["status"], row["verified"]) for row in rows] == [("ok", "True")] * 3
    assert all(0 < float(row["max_rel"]) < 2**-8 for row in rows)
    assert rows[0]["non_zero"] == "256"


@pytest.mark.parametrize("fault", CAUSES)
def test_a_fault_is_caught_also_at_a_very_deep_k(swept, fault):
    for row in rows_of(swept, fault)[:2]:
        assert (row["status"], row["verified"], row["latency_ms"]) == ("wrong", "False", "")
        assert CAUSES[fault] in row["detail"]


def test_a_kernel_that_is_wrong_anywhere_wins_nothing(swept):
    rows = rows_of(swept, "wrong_when_m_is_33")
    assert [row["status"] for row in rows] == ["ok", "ok", "wrong"]
    assert {(row["final_ms"], row["barred"]) for row in rows} == {("", "wrong on bf16 rcr 33x8x64")}


def test_declining_is_no_failure(swept):
    declined = rows_of(swept, "declines")[2]
    assert (declined["status"], declined["detail"]) == ("unsupported", "even_m: M is odd")
    assert swept.run.did["failed"] == len(CAUSES) + 1


def test_one_crash_and_one_hang_among_five(swept):
    swept.write_sweep(faulty("crashes", "hangs"), faulty(copy=[1, 2, 3]), name="five")
    for _ in range(2):  # the second run tries only those two again
        run = swept.scons("sweep=five", "timeout=2", succeeds=False)
        rows = swept.rows("five/results.csv")
        assert [row["status"] for row in rows] == ["crashed", "timeout", "ok", "ok", "ok"]
        assert rows[0]["detail"] in ("killed by SIGSEGV", "cuda: CUDA_ERROR_ILLEGAL_ADDRESS")
        assert rows[1]["detail"] == "no result within 2 s"
        assert rows[0]["detail"] in swept.path("five/report.html").read_text()
    assert run.did == {"measured": 2, "failed": 2}


@pytest.mark.parametrize("init", ["integers", "identity"])
def test_other_inputs(swept, init):
    swept.scons(
        "bench",
        "only=*none*,*drops*",
        f"init={init}",
        "seed=7",
        "problems=24x8x40",
        "build=other",
        succeeds=False,
    )
    results = (swept.folder / "other" / swept.arch / "s/results.csv").read_text()
    assert results.count(",0,True,ok,") == 1
    assert results.count(",False,wrong,") == 1


def test_a_problem_too_large_for_the_device_is_declined_by_name(swept):
    swept.write_sweep(faulty(), name="huge", problems="2000000x2000000x8,8x8x8")
    run = swept.scons("sweep=huge", "bench")
    huge, small = swept.rows("huge/results.csv")
    assert (huge["status"], small["status"]) == ("unsupported", "ok")
    assert "No kernel ran bf16 rcr 2000000x2000000x8: memory: it needs" in run.stdout
