"""The cpu's layers, with 16-bit and with packed weights, through every trial."""

import pytest

from layer_sweeps import GATED, LINEAR

PACKED = {"family": "cpu_quantized", "block_m": 10, "block_k": 256}
OTHER_FORMATS = ["int4_g128", "int4_g64", "int8", "fp8", "fp8_g128", "fp8_g32", "mxfp4"]


@pytest.mark.slow
def test_linear_and_gated_layers(project):
    project.write_sweep({"family": "cpu"}, variant=[LINEAR, GATED], problems="8x40x24")
    assert len(project.selftest("s")) == 2


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param({"weights": "nvfp4"}, marks=pytest.mark.slow),
        pytest.param({"weights": "int4_g32", "layer": "gated"}, marks=pytest.mark.slow),
        *(pytest.param({"weights": each}, marks=pytest.mark.exhaustive) for each in OTHER_FORMATS),
    ],
    ids=str,
)
def test_packed_weights(project, variant):
    project.write_sweep(PACKED, variant=variant, problems="3x64x128")
    assert len(project.selftest("s")) == 1
