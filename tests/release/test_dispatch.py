"""Each tuned problem gets its winner, and packaging names the real cause when it cannot."""

import json
import math

import pytest

from gemmery.authoring import GEMM
from gemmery.bench.verification.trials import Scope
from gemmery.calls.gemm_abi import ACTIVATIONS, absent, variant_arguments
from gemmery.release.checks import required_trials
from gemmery.release.selection import Table, Timing
from gemmery.results.files import RESULT_COLUMNS, to_csv
from gemmery.runtime.abi import Binary, PlannedCall, View
from support import Project, faulty
from variant_sweeps import CPU

BATCHES = ("1x32x32@192", "96x32x32@2", "96x32x32@3")
GROUPS = ("8x8x8+4x16x8", "9x24x8+4x16x8")  # their last groups and their first K are the same


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("dispatch"))
    spaces = CPU | {"micro_m": [1, 2]}
    project.write_sweep(spaces, variant={"batching": "batched"}, problems=",".join(BATCHES))
    project.write_sweep(
        spaces, name="t", variant={"batching": "grouped"}, problems=",".join(GROUPS)
    )
    project.scons("sweep=s,t", "bench")
    project.lose_device()
    project.measured = project.rows("s+t/results.csv")
    return project


def package(project, change, succeeds=True):
    rows = [row | change(row) for row in project.measured]
    project.path("s+t/results.csv").write_text(to_csv(RESULT_COLUMNS, rows))
    return project.scons("sweep=s,t", "package", succeeds=succeeds)


def dense(*shape, by_columns=False):
    *stack, rows, columns = shape
    strides = (*[rows * columns] * len(stack), *((1, rows) if by_columns else (columns, 1)))
    dense.address += 1 << 30
    return View(dense.address, "bf16", shape, strides)


dense.address = 0


def test_problems_that_share_their_flattened_sizes_each_get_their_winner(swept):
    winners = dict(zip((*BATCHES, *GROUPS), "12112", strict=True))

    def rigged(row):
        milliseconds = 1 if f"_{winners[row['sizes']]}x2_" in row["kernel"] else 2
        return {"latency_ms": milliseconds, "final_ms": milliseconds}

    package(swept, rigged)
    manifest = json.loads(swept.path("s+t/release/manifest.json").read_text())
    binary = Binary(str(swept.path("s+t/release") / manifest["library"]))
    for sizes, winner in winners.items():
        shapes, _, batch = sizes.partition("@")
        stack, views = [int(batch)] if batch else [], []
        for m, n, k in (map(int, shape.split("x")) for shape in shapes.split("+")):
            views += dense(*stack, m, k), dense(*stack, k, n, by_columns=True), dense(*stack, m, n)
        call = PlannedCall(binary, views, operation="gemm_batched" if batch else "gemm_grouped")
        assert f"_{winner}x2_" in call.choice.kernel, sizes


def test_problems_that_differ_only_in_their_activation_each_get_their_winner(project):
    winners = {"8x32x32": "1", "8x32x32:gelu": "2", "8x32x32:relu": "1"}
    spaces = CPU | {"micro_m": [1, 2]}
    project.write_sweep(spaces, variant={"layer": "linear"}, problems=",".join(winners))
    project.scons("bench")
    project.lose_device()
    rows = project.rows("s/results.csv")
    for row in rows:
        row["latency_ms"] = row["final_ms"] = 2 - (f"_{winners[row['sizes']]}x2_" in row["kernel"])
    project.path("s/results.csv").write_text(to_csv(RESULT_COLUMNS, rows))
    project.scons("package")
    [library] = project.path("s/release/lib").glob("*.so")
    for sizes, winner in winners.items():
        views = [dense(8, 32), dense(32, 32, by_columns=True), *[absent("bf16")] * 2, dense(8, 32)]
        settings = variant_arguments(activation=ACTIVATIONS.index(sizes[8:] or "none"))
        call = PlannedCall(Binary(str(library)), views, settings, operation="gemm_linear")
        assert f"_{winner}x2_" in call.choice.kernel, sizes


def test_a_cost_of_zero_is_named(swept):
    run = package(swept, lambda row: {"cost": 0}, succeeds=False)
    assert "sets plan.cost to 0 on 1x32x32@192; dispatch needs a finite cost above 0" in run.stderr


def test_when_the_only_kernel_crashes_that_is_the_cause(project):
    project.write_sweep(faulty("crashes"))
    run = project.scons("package", succeeds=False)
    assert "faulty_crashes_1 is out.\ncrashed: killed by SIGSEGV" in run.stderr


def test_a_kernel_that_ships_is_also_tried_on_the_problems_that_reach_furthest():
    shapes = (8, 8, 8), (16, 16, 16), (4096, 8, 8), (8, 512, 512)
    small, middle, tall, wide = (GEMM.signature.case("bf16", "rcr", *shape) for shape in shapes)
    first, second, fast, slow = ("first", ""), ("second", ""), Timing(1, 1, 1), Timing(2, 2, 1)
    timings = {case: {first: fast, second: slow} for case in (middle, tall, wide)}
    timings[small] = {first: slow, second: fast}
    required = required_trials(Table(GEMM, "bf16", "rcr", [first, second], timings))
    both = [first, second]
    by_case = {small: [second], middle: [first], tall: both, wide: both}
    assert required == {Scope("bf16", "rcr"): both} | {
        scope: candidates for case, candidates in by_case.items() for scope in Scope.all_of(case)
    }


def test_a_shortlisted_candidate_that_was_not_close_gets_the_others_correction():
    case = GEMM.signature.case("bf16", "rcr", 8, 8, 8)
    best, close, far, untimed, plain, _ = candidates = [(name, "") for name in "abcdef"]
    timings = {best: Timing(4, 4, 4), close: Timing(4, 4, 1), far: Timing(9, 9, 1)}
    timings[plain] = Timing(9, 9, 3)
    shortlisted = frozenset((best, close, far, untimed))
    table = Table(GEMM, "bf16", "rcr", candidates, {case: timings}, shortlisted=shortlisted)
    *known, unknown = table.log_ratios(case)
    assert [math.exp(each) for each in known] == pytest.approx([1, 4, 2, 2, 3])
    assert unknown is None
