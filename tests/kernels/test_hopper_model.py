"""The Hopper kernels' own source, on the host model of TMA, barriers and wgmma in hopper_model/."""

import re

import pytest

LOADER = "kernels/hopper_quantized/mainloop.cuh"
MULTIPLIER = "kernels/common/nvidia/sm90_gemm/unpacking_multiplier.cuh"
SMALL = {"family": "hopper_quantized", "tile_m": 16, "stages": 2}
ATTENTION = """batch,heads,kv_heads,q_len,kv_len,head_dim,causal,cache
1,2,1,200,300,64,,none
1,2,1,200,300,128,,none
2,4,2,1,300,64,0,
2,4,2,1,300,128,0,
"""


@pytest.fixture
def modelled(project, modelled_cuda):
    project.use_modelled_hopper(modelled_cuda)
    return project


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["int4_g32", "fp8_g32"])
def test_packed_weights_with_every_reduction(modelled, weights):
    splits = {"split_k": 3, "reduction": ["two_stage", "stream_k", "cluster"]}
    modelled.write_sweep(SMALL | splits, problems="20x200x640", variant={"weights": weights})
    assert len(modelled.selftest("s")) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("sweep", "problems"),
    [
        ("selftest", "300x264x200"),
        ("bf16_rcr", "300x264x200"),
        ("linear", "40x200x640:bias:gelu:residual"),
        ("gated", "40x200x640"),
        ("quantized", "40x200x640"),
        ("attention", "attention.csv"),
    ],
)
def test_every_shipped_kernel(modelled, sweep, problems):
    (modelled.folder / "attention.csv").write_text(ATTENTION)
    assert modelled.selftest(sweep, "only=*hopper*", f"problems={problems}")


@pytest.mark.parametrize(
    ("right", "wrong", "symptom"),
    [
        pytest.param(
            "issue(accumulators, 0, step > 0);\n      if (step > 0) release_previous_stage();",
            "if (step > 0) release_previous_stage();\n      issue(accumulators, 0, step > 0);",
            "wrong on",
            marks=pytest.mark.slow,
            id="a stage is released early",
        ),
        pytest.param("wgmma_wait<1>", "wgmma_wait<2>", "wrong on", id="registers are reused early"),
        pytest.param(
            "ptx::barrier_wait(shared_.full(ring_.stage), ring_.phase);",
            "",
            "model: |wrong on",
            id="a load is not awaited",
        ),
        pytest.param("(full, bytes)", "(full, bytes + 16)", "deadlock", id="bytes are miscounted"),
    ],
)
@pytest.mark.exhaustive
def test_a_kernel_with_a_race_fails(modelled, right, wrong, symptom):
    modelled.edit(LOADER if "bytes" in right else MULTIPLIER, right, wrong)
    modelled.write_sweep(SMALL, problems="20x200x640")
    run = modelled.gemmery("selftest", "sweep=s", "arch=sm_90a", succeeds=False)
    assert re.search(f"FAILED .*({symptom})", run.stdout), run.output


@pytest.mark.exhaustive
def test_a_rehearsed_store_and_sums_sent_within_a_cluster(modelled):
    space = {"family": "hopper", "tile_m": 128, "tile_n": 128, "reduction": "cluster"}
    modelled.write_sweep(space | {"split_k": [1, 3, 7]}, problems="300x264x640")
    assert len(modelled.selftest("s")) == 1


@pytest.mark.exhaustive
def test_a_swapped_tile_whose_height_is_an_odd_multiple_of_8(modelled):
    space = {"family": "hopper", "swap": True, "tile_m": 104, "tile_n": 128, "cluster_m": 2}
    modelled.write_sweep(
        space | {"split_k": [1, 3], "reduction": "stream_k"}, problems="300x264x640"
    )
    assert len(modelled.selftest("s")) == 1
