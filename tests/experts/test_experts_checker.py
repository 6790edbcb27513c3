"""The verification of experts: its routes, its reading of packed weights, and faults it catches."""

import re

import numpy as np
import pytest

from gemmery.authoring import EXPERTS
from gemmery.operations.experts.inputs import routes
from gemmery.operations.quantized.samples import Sample
from gemmery.quantization.formats import FORMATS
from gemmery.quantization.packing import pack
from gemmery.quantization.unpacking import unpacked
from gemmery.quantization.weights import source_of

HOPPER = {"family": "hopper_experts", "tile_m": 32, "stages": 3}


@pytest.mark.parametrize("format", FORMATS)
def test_unpacking_gives_a_checkpoints_weights(format):
    sample = Sample(format, "bf16", 70, 256, 0, False)
    source = source_of(sample.tensors, "compressed-tensors", {})
    assert source.format == format
    found = unpacked(np, pack(source), format, 70, 256)
    np.testing.assert_allclose(found, sample.weights(slice(None)), rtol=1e-6)


def test_skew_favours_some_experts():
    even, skewed = (routes(np.random.default_rng(0), (4096, 4), 32, skew) for skew in (0, 100))
    assert all(len(set(row)) == 4 for row in skewed)
    assert np.bincount(even.ravel()).max() < 600
    assert np.bincount(skewed.ravel()).max() > 2000


def test_only_the_experts_in_use_count_as_bytes():
    operation = EXPERTS.variant({"weights": "dense", "transposed": False}, None, {})
    case = operation.signature.case("bf16", "r", 1, 2048, 768, 128, 8, 0)
    assert operation.bytes_moved(case) == 8 * 6 * 2048 * 768 + 4 * 2048


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("cpu_experts/experts.hpp", "; expert >= 0)", "; (expert = larger(expert, 0)) >= 0)"),
        ("common/experts.hpp", "ups[i] < -limit ? -limit : ups[i]", "ups[i]"),
        ("cpu_experts/experts.hpp", "call_.down_bias, expert,", "call_.down_bias, 0,"),
    ],
    ids=["no slot is skipped", "the up has no lower limit", "one expert's bias serves all"],
)
def test_a_wrong_kernel_fails(project, file, right, wrong):
    project.environment["OMP_NUM_THREADS"] = "1"
    project.edit(f"kernels/{file}", right, wrong)
    project.write_sweep({"family": "cpu_experts"}, layout="r", problems="3x64x64x4x2")
    run = project.gemmery("selftest", "sweep=s", "arch=cpu", succeeds=False)
    assert re.search("FAILED .*out of tolerance", run.stdout), run.output


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"transposed": True}, marks=pytest.mark.exhaustive),
        pytest.param({"weights": "mxfp4"}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_hopper_on_the_host_model(project, modelled_cuda, variant):
    project.use_modelled_hopper(modelled_cuda)
    project.environment["OMP_NUM_THREADS"] = "1"
    space = HOPPER | {"order": 2, "lag": 2}
    project.write_sweep(space, variant=variant, layout="r", problems="70x136x64x3x2")
    assert len(project.selftest("s")) == 1
