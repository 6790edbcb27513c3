"""The reference, the problem files, and the kernels on the host's models of GPUs."""

import numpy as np
import pytest

from gemmery.authoring import CONV
from gemmery.errors import InputError
from gemmery.operations.conv.reference import baseline, reference
from gemmery.sweep.documents import Entry
from gemmery.sweep.problems import read_problems
from support import ROOT

SMALL = "2x12x12x64x64x3x3x1x1x1x1"


def cases_in(problems):
    found = read_problems(Entry(problems, "test"), ROOT / "configs/problems", CONV.signature)
    return [each.case(CONV.signature, "bf16", "r") for each in found]


def test_the_reference_agrees_with_pytorch_on_every_edge_case(torch):
    random = np.random.default_rng(0)
    for case in CONV.checker.edge_cases("bf16", "r")[:-1]:
        arrays = [random.standard_normal(x.shape) for x in CONV.signature.operands(case)[:-1]]
        expected = baseline(**CONV.checker.arguments(case, [*map(torch.from_numpy, arrays)]))
        found = reference(**CONV.checker.arguments(case, arrays))
        np.testing.assert_allclose(found, expected.permute(0, 2, 3, 1), atol=1e-10)


def test_a_problem_reads_back_from_its_own_sizes():
    row = {"batch": "1", "height": "8", "width": "9", "in_channels": "4", "out_channels": "6"}
    row |= {"kernel": "3", "kernel_w": "1", "padding": "0", "groups": "2", "activation": "silu"}
    [case] = cases_in([row | {"residual": "yes"}])
    assert case.sizes == "1x8x9x4x6x3x1x1x1x0x0x1x1x2x0x0:silu:residual"
    assert cases_in(case.sizes) == [case]
    assert CONV.flops(case) == 2 * (6 * 9 * 6) * (3 * 2)
    assert len(cases_in("conv_peers.csv")) == 18


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": ""}, "kernel is missing"),
        ({"stride": "0"}, "0 is not allowed"),
        ({"padding": "-1"}, "-1 is not allowed"),
        ({"bias": "maybe"}, "must be true or false"),
        ({"activation": "tanh"}, "activation 'tanh'"),
    ],
)
def test_a_bad_problem_is_refused(change, message):
    row = dict.fromkeys(("batch", "height", "width", "in_channels", "out_channels", "kernel"), "3")
    with pytest.raises(InputError, match=message):
        cases_in([row | change])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("left + across.taps <= across.size", "left + across.taps <= across.size + 1"),
        ("y = down.start(row) + i * down.dilation", "y = down.start(row) + i"),
        ("a.images.data += index * conv.inputs", "a.images.data += index * (conv.inputs / 8 * 8)"),
        ("value += load_floats<Element>(conv.bias + channel, count)", "value += 1 / 64.f"),
    ],
)
def test_the_trials_catch_a_fault(project, right, wrong):
    project.edit("kernels/cpu_conv/windows.hpp", right, wrong)
    project.write_sweep({"family": "cpu_conv"}, layout="r", problems="1x4x4x8x8x1x1")
    run = project.gemmery("selftest", "sweep=s", "arch=cpu", succeeds=False)
    assert "FAILED" in run.stdout


@pytest.mark.exhaustive
def test_hoppers_kernels_on_its_model(project, modelled_cuda):
    project.use_modelled_hopper(modelled_cuda)
    wide = {"family": "hopper_conv", "tile_m": 128, "tile_n": 64, "cluster_m": 2}
    swapped = {"tile_m": 48, "swap": True, "consumers": 1, "cluster_m": 1, "cluster_n": 2}
    project.write_sweep(
        wide | {"split_k": [1, 3], "reduction": ["two_stage", "stream_k"]},
        wide | swapped | {"grouped": True},
        {"family": "hopper_narrow_conv", "rows": 7},
        layout="r",
        problems=SMALL,
    )
    assert len(project.selftest("s")) == 3


@pytest.mark.exhaustive
def test_the_portable_kernel_on_the_model_of_an_amd_gpu(project, modelled_rocm):
    project.arch = "gfx942"
    project.use_rocm(modelled_rocm)
    project.write_sweep({"family": "tile_conv", "tile_n": 64}, layout="r", problems=SMALL)
    assert len(project.selftest("s")) == 1
