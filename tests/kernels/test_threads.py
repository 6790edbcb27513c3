"""The cpu families when OpenMP's number of threads changes."""

import ctypes

import numpy as np
import pytest

import gemmery
from gemmery.runtime import numpy_arrays
from layer_sweeps import normal
from support import Project

THREADS = (1, 2, 7, 3, 12, 1)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("threads"))
    attention = {"head_dim": 64, "causal": True, "cache": "none"}
    project.write_sweep({"family": "cpu"})
    project.write_sweep(
        {"family": "cpu_attention"}, name="a", variant=attention, layout="r", problems={}
    )
    project.write_sweep({"family": "cpu_quantized"}, name="q", variant={"weights": "int8"})
    project.scons("sweep=s,a,q", "kernels")
    return project


@pytest.fixture(params=["gemm", "packed", "decode", "prefill"])
def call(request, built):
    """A function of one array, and such an array."""
    if request.param in ("decode", "prefill"):
        library = gemmery.load(*built.libraries("attention*"))
        queries = {"decode": 2, "prefill": 301}[request.param]
        return lambda x: library.attention(x[:, :queries], x, x, True, return_lse=True)[1], (
            1,
            4200,
            1,
            64,
        )
    if request.param == "gemm":
        library = gemmery.load(*built.libraries("gemm_*_cpu_[0-9]*"))
        return lambda x: library.gemm(x, x.T), (300, 600)
    library = gemmery.load(*built.libraries("*int8*"))
    return lambda x: library.linear(x, library.pack_weight(x, "int8")), (300, 256)


@pytest.fixture
def set_threads(built):
    openmp = ctypes.CDLL(str(built.libraries()[0]))
    before = openmp.omp_get_max_threads()
    yield openmp.omp_set_num_threads
    openmp.omp_set_num_threads(before)


@pytest.mark.parametrize("planned_for", [1, 7])
def test_one_plan_gives_the_same_bits_on_any_threads(call, set_threads, monkeypatch, planned_for):
    """As in C, the workspace is the one that the plan asked for."""
    function, shape = call
    x, results, costs = normal(shape, 0), set(), set()

    def launch(plan):
        set_threads(threads)
        plan.call.plan()
        costs.add(plan.call.cost)
        set_threads(planned_for)
        plan.call.plan()
        set_threads(threads)
        workspace = np.zeros(plan.call.workspace_bytes + (1 << 20), np.uint8)
        plan.call.launch(0, workspace.ctypes.data)
        assert not workspace[plan.call.workspace_bytes :].any()

    monkeypatch.setattr(numpy_arrays, "launch", launch)
    for threads in THREADS:  # noqa: B007 (`launch` reads it)
        results.add(function(x).tobytes())
    assert len(results) == 1
    assert len(costs) == 1  # So a release chooses the same kernel.


def test_a_repeated_call_gets_a_workspace_for_pytorchs_threads(torch, call, monkeypatch):
    from gemmery.runtime.abi import PlannedCall

    function, shape = call
    x, before = torch.randn(shape).bfloat16(), torch.get_num_threads()
    sizes, launch = [], PlannedCall.launch
    monkeypatch.setattr(
        PlannedCall, "launch", lambda c, *rest: (sizes.append(c.workspace_bytes), launch(c, *rest))
    )
    try:
        results = [(torch.set_num_threads(threads), function(x))[1] for threads in (1, 4, 1)]
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(each, results[0]) for each in results)
    assert sizes[1] > sizes[0] == sizes[2]
