"""Kernels that give the right answer on a plain benchmark, and must still not pass."""

import re
import shlex
from dataclasses import replace

import pytest

from gemmery.authoring import GEMM
from trial_projects import EITHER_ARCH, first_failure, project_with, supervisor_for

TALL = GEMM.signature.case("bf16", "rcr", 1024, 96, 64)
FAULTED = r"SIGSEGV|ILLEGAL_ADDRESS|error 700"
# Each with the stage that must catch it, and words of the cause.
ANYWHERE = {
    "keeps_b_by_address": ("screen", "out of tolerance"),
    "skips_addresses_seen": ("screen", ": nan, not"),
    "skips_every_seventh": ("screen|edge", ": nan, not"),
    "skips_unless_poisoned": ("screen|edge", "while it was timed|changed in place"),
    "passes_through_fp16": ("screen|edge", "very large values in A|out of tolerance"),
    "flushes_small_inputs": ("edge", "very small values in A"),
    "flushes_tiny_results": ("edge", "near the least that the type holds in A"),
    "clamps": ("edge", "very large values in A"),
    "turns_nan_to_zero": ("edge", "inf in A.*: 0, not -?nan"),
    "reads_past_a": ("edge", f"end just before unmapped memory.*({FAULTED})"),
    "reads_before_b": ("edge", f"start just after unmapped memory.*({FAULTED})"),
    "ignores_beta": ("edge", "beta=1"),
    "takes_lda_for_ldb": ("edge", "leading dimensions padded"),
    "aligns_b": ("edge", "128x256x256"),
    "fills_the_gaps_of_c": ("edge", "it wrote around C"),
    "truncates_odd_columns": ("edge", "130x77x203"),
    "clamps_when_tall": ("tuned", "very large values in A"),
    "ignores_beta_when_tall": ("tuned", "1024x96x64 beta=1"),
    "ignores_alpha_when_tall": ("tuned", "1024x96x64 alpha=-0.5"),
    "ignores_ldc_when_tall": ("tuned", "leading dimensions padded"),
}
# These two read their operands on the host.
ON_THE_CPU = {
    "keeps_b_by_its_first_element": ("edge", "one element of B changed in place"),
    "remembers_results": ("timed", "times as long as on inputs that it has seen"),
}
ON_A_GPU = {
    "works_elsewhere": ("screen", "elements"),
    "uses_the_default_stream": ("screen", "elements"),
    "never_joins": ("screen", "elements|it left work on another stream"),
    "works_elsewhere_unless_captured": ("screen|edge", "elements|after its launch had ended"),
    "skips_when_captured": ("screen", "while it was timed"),
}


@pytest.fixture(scope="module", params=EITHER_ARCH)
def built(request, tmp_path_factory):
    project = project_with("subtle", tmp_path_factory.mktemp("subtle"), request.param)
    project.write_sweep({"family": "subtle"}, variant={"batching": ["none", "batched"]})
    project.scons("kernels")
    with supervisor_for(project) as project.supervisor:
        yield project


def failure_of(built, fault, operation=GEMM, case=TALL):
    [library] = built.libraries(operation.kernel_name("bf16", "rcr", "subtle_none"))
    return first_failure(built.supervisor, operation, case, library, fault)


def test_without_a_fault_it_passes(built):
    assert failure_of(built, "none") is None


@pytest.mark.parametrize("fault", [*ANYWHERE, *ON_THE_CPU, *ON_A_GPU])
def test_a_subtle_fault_is_caught(built, fault):
    expected = ANYWHERE | (ON_THE_CPU if built.arch == "cpu" else ON_A_GPU)
    if fault not in expected:
        pytest.skip(f"{built.arch} has no such fault")
    stage, result = failure_of(built, fault)
    assert stage in expected[fault][0].split("|"), result
    assert result.status == "wrong" or "another stream" in result.detail
    assert re.search(expected[fault][1], result.detail), result


def test_a_variant_gets_the_same_trials(built):
    batched, case = replace(GEMM, batching="batched"), replace(TALL, extents=(24, 16, 8), batch=2)
    assert failure_of(built, "none", batched, case) is None
    stage, result = failure_of(built, "ignores_beta", batched, case)
    assert (stage, result.status) == ("edge", "wrong")
    assert "128x256x256@3 beta=1" in result.detail


def test_a_thread_that_outlives_its_launch_is_caught(built):
    with supervisor_for(built) as supervisor:  # its own, since the thread may crash the worker
        [library] = built.libraries("*_subtle_none")
        _, result = first_failure(supervisor, GEMM, TALL, library, "works_elsewhere")
    assert result.status == "wrong"


@pytest.mark.slow
def test_the_winner_that_fails_a_trial_gives_way_and_its_row_shows_the_fault_again(built):
    faults = ["none", "ignores_beta_when_tall"]
    built.write_sweep({"family": "subtle", "built_in": faults}, name="t", problems="1024x16x16")
    run = built.scons("sweep=t", "bench", "only=*tall", succeeds=False)
    [row] = built.rows("t/results.csv")
    assert (run.did["failed"], row["status"], row["final_ms"]) == (1, "wrong", "")
    again = built.gemmery(*shlex.split(row["reproduce"])[1:], succeeds=False)
    assert row["detail"] in again.stdout

    built.scons("sweep=t", "bench", succeeds=False)
    assert built.rows("t/best.csv")[0]["kernel"].endswith("subtle_none")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("*a.x.at(", "*dense(a.x).at(", "leading dimensions padded"),
        ("at(i) - largest", "at(i)", "very large values in x"),
    ],
)
def test_wrong_softmaxes(built, old, new, words):
    name = f"rows{len(old)}"
    built.gemmery("new", name, "--like", "softmax")
    dense = (
        "template <class T> GEMMERY_DEVICE T dense(T x) { return x.stride[0] = x.extent[1], x; }"
    )
    built.edit(
        f"kernels/{name}/kernel.hpp", "using gemmery::Status;", f"using gemmery::Status;{dense}"
    )
    built.edit(f"kernels/{name}/kernel.hpp", old, new)
    built.scons(f"sweep={name}", "only=*w64", "problems=8x16", "bench", succeeds=False)
    [row] = built.rows(f"{name}/results.csv")
    assert row["status"] == "wrong"
    assert words in row["detail"]
