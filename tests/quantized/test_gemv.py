"""The kernel for a few tokens, in every format."""

import numpy as np
import pytest

import gemmery
from checkpoint_layouts import gptq, random_layer
from layer_sweeps import normal, wide
from support import Project

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gemv")]


def test_every_format_passes_every_trial(tmp_path):
    """K gives some warps more records than others, and the last record is not whole."""
    only = "only=*bf16_gemv_8x16_s1_w16,*int4_g32*gemv*,*nvfp4*fp16_gemv_16x16_s2_w8"
    assert Project(tmp_path, "sm_90a").selftest("quantized", only, "problems=5x200x4480")


def test_a_release_leaves_more_tokens_to_another_kernel(tmp_path):
    project = Project(tmp_path, "sm_90a")
    only = "only=*int4_g32_linear_bf16_gemv_16x16_s2_w8,*int4_g32_linear_bf16_hopper_16x128*"
    project.scons("sweep=quantized", only, "problems=1x2048x2048", "package", "-j8")
    release = gemmery.load(project.path("quantized/release"))
    [gemv] = [name for name in release.kernels if "gemv" in name]
    *parts, weight = random_layer(72, 1056, 32)
    packed = release.pack_weight(gptq(*parts), "gptq")
    for m in (1, 2, 9, 16, 17):
        x = normal((m, 1056), m)
        expected = wide(x) @ weight.T
        found = release.linear(x, packed, kernel=gemv if m <= 16 else None)
        assert np.abs(wide(found) - expected).max() < 2**-6 * np.abs(expected).max()
    with pytest.raises(gemmery.UnsupportedError, match="at most 16, and there are 17"):
        release.linear(x, packed, kernel=gemv)
