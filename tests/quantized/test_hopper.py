"""The Hopper kernel's registers, its compiled code and its accesses."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

import gemmery
from gemmery import PackedWeight
from gemmery.operations.quantized.samples import Sample
from gemmery.quantization import weights
from gemmery.quantization.formats import FORMATS
from gemmery.runtime.dtypes import numpy_type
from gemmery.toolchains.trailer import read_intact
from layer_sweeps import normal
from sanitizing import assert_clean
from support import ROOT, Project, output_of

ONE_LANE_RELEASES = (
    "racecheck reports lanes 1 to 31 when TMA refills a stage, though __syncwarp orders their "
    "reads before lane 0 releases it"
)


def pack_weight(*arguments):
    return PackedWeight(*weights.pack_weight(*arguments))


def test_each_weight_reaches_its_place_in_the_registers(tmp_path):
    source, built = Path(__file__).with_name("fragments.cpp"), tmp_path / "fragments.so"
    output_of("g++", "-std=c++17", "-shared", "-fPIC", f"-I{ROOT}/kernels", source, "-o", built)
    for format in FORMATS:
        for dtype in ("bf16", "fp16"):
            sample, found = Sample(format, dtype, 64, 128, 0, False), np.empty((64, 128), "f4")
            packed = pack_weight(sample.tensors, "compressed-tensors", sample.config)
            assert packed.format == format
            getattr(ctypes.CDLL(built), format)(packed.array.ctypes, found.ctypes, dtype == "bf16")
            expected = sample.weights(slice(None))
            if format in ("int4_g64", "int4_g32"):  # With one group, the scale is in the factor.
                expected = (expected * 1024).astype(numpy_type(dtype)).astype(float) / 1024
            # An fp32 scale reaches its weight with twice the type's bits, and that is rounded.
            rounding = 2.0 ** (-8 if dtype == "bf16" else -11) * 1.01
            tolerance = rounding if FORMATS[format].scale == "fp32" else 2**-22
            np.testing.assert_allclose(found, expected, rtol=tolerance, err_msg=f"{format} {dtype}")


@pytest.mark.needs("nvcc")
@pytest.mark.parametrize(
    "only",
    [
        pytest.param(
            "*int4_g32_gated_bf16_hopper_128*,*nvfp4_linear_fp16_hopper_16*,*int8_linear_bf16*x256*,"
            "*nvfp4_gated_bf16_gemv_8x16_s1_w16",
            marks=pytest.mark.slow,
        ),
        pytest.param("*", marks=pytest.mark.exhaustive),
    ],
)
def test_no_kernel_spills_or_is_serialised(tmp_path, only):
    project = Project(tmp_path, "sm_90a")
    project.scons("sweep=quantized", f"only={only}", "kernels", "-j2")
    resources = {path.stem: read_intact(path).resources for path in project.libraries()}
    assert {(r.spill_bytes, r.compiler_note) for r in resources.values()} == {(0, None)}, resources


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("int4"), "sm_90a")
    project.scons("sweep=quantized", "only=*int4_g32*bf16*", "kernels", "-j16")
    return project


@pytest.mark.gpu
@pytest.mark.needs("compute-sanitizer")
@pytest.mark.parametrize(
    ("tool", "refills"),
    [
        *(("memcheck", False), ("memcheck", True), ("racecheck", False)),
        pytest.param("racecheck", True, marks=pytest.mark.xfail(reason=ONE_LANE_RELEASES)),
    ],
)
def test_sanitizer(built, tool, refills):
    """Only a ring of two stages is refilled at the program's depths."""
    paths = built.libraries("quantized_*")
    chosen = [path for path in paths if path.match("*_hopper_*_s2_*") == refills]
    assert_clean(tool, "quantized/partial_tiles.py", chosen)


@pytest.mark.gpu
def test_every_tile_gives_the_same_bits(built):
    """Batch invariance rests on this."""
    x, weight = normal((150, 4096), 0), pack_weight(normal((520, 4096), 1), "int4_g32", {})
    paths = built.libraries("*linear*hopper*")
    first, *others = (gemmery.load(path).linear(x, weight) for path in paths)
    assert {np.array_equal(first, other) for other in others} == {True}
