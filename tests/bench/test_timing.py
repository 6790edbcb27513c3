from dataclasses import replace
from itertools import pairwise

import pytest

from gemmery.authoring import GEMM, Tensor, declare_operation
from gemmery.bench.devices.cpu import CpuDevice, describe_cpu
from gemmery.bench.method import Inputs
from gemmery.bench.timer import Timed, interleave, summarise
from gemmery.bench.workload import Workload
from gemmery.contracts.method import METHODS

CACHE = 4 << 20


def workload_of(side, timing="behind"):
    device = CpuDevice(replace(describe_cpu(), cache_bytes=CACHE, peak_flops=1e12, peak_bytes=1e11))
    return Workload(
        device, GEMM, GEMM.signature.case("bf16", "rcr", side, side, side), Inputs(timing=timing)
    )


@pytest.mark.parametrize(("side", "flushes"), [(8, True), (256, False)])
def test_operands_rotate_through_the_cache_or_it_is_flushed(side, flushes):
    workload = workload_of(side)
    addresses = {view.address for views in workload.sets for view in views}
    assert workload.needs_flush == flushes
    assert flushes or len(addresses) * side * side * 2 >= 2 * CACHE


def test_candidates_take_turns_in_a_rotating_order():
    turns = []
    results = interleave(workload_of(8), [Timed(lambda index: sum(range(500)))] * 3, turns.append)
    assert turns[6:15] == [0, 1, 2, 1, 2, 0, 2, 0, 1]
    assert [result.samples for result in results] == [METHODS["cpu"].final_rounds] * 3


@pytest.mark.parametrize(("timing", "before"), [("behind", "small"), ("chained", "timed")])
def test_what_a_timed_launch_follows(timing, before):
    workload, launches = workload_of(8, timing), []
    workload.device.launch_small_kernel = lambda: launches.append("small")
    interleave(workload, [Timed(lambda index: launches.append("timed"))], rounds=2)
    assert {first for first, then in pairwise(launches) if then == "timed"} == {before}


def test_the_median_counts_and_a_rate_above_the_peak_is_an_error():
    workload = workload_of(256)
    assert summarise(workload, [0.001, 0.002, 0.9], None).latency_ms == 2
    assert (
        summarise(workload, [1e-5, 1e-5], None).detail
        == "3.355 TFLOP/s is above the device's peak of 1"
    )
    assert "TB/s is above" in summarise(workload_of(8), [2e-9, 2e-9], None).detail


@pytest.mark.parametrize(("bytes_moved", "status"), [(None, "ok"), (lambda: 1 << 22, "wrong")])
def test_a_kernel_need_not_read_all_of_its_inputs_unless_its_operation_says_so(bytes_moved, status):
    first_row = declare_operation(
        name="first_row",
        dtypes=["fp32"],
        sizes=["n"],
        tensors=[Tensor("table", ["n", "n"]), Tensor("row", ["n"], role="out")],
        reference=lambda table: table[0],
        bytes_moved=bytes_moved,
    )
    case = first_row.signature.case("fp32", "r", 1024)
    workload = Workload(workload_of(8).device, first_row, case, Inputs())
    assert summarise(workload, [1e-6, 1e-6], None).status == status
