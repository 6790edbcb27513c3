"""Calls on packed weights, against weights that were dequantised elsewhere."""

import numpy as np
import pytest

import gemmery
from checkpoint_layouts import awq, gptq, random_layer, words
from gemmery.runtime.dtypes import numpy_type
from layer_sweeps import normal, wide
from support import Project

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("quantized")]


def unpacked(library, weight, dtype="bf16"):
    return library.linear(np.eye(weight.shape[1], dtype=numpy_type(dtype)), weight).T


@pytest.mark.parametrize("group", [32, 64, 128, 256, 768])
@pytest.mark.parametrize("write", [gptq, awq])
def test_every_weight_is_the_checkpoints(library, write, group):
    *parts, weight = random_layer(72, 768, group)
    packed = library.pack_weight(write(*parts), format=write.__name__, bits=4)
    for dtype in ("bf16", "fp16")[: 1 + (group >= 128)]:
        expected = weight.astype(np.float32).astype(numpy_type(dtype))
        assert np.array_equal(unpacked(library, packed, dtype), expected)


def test_gptq_with_eight_bits_by_channel(library):
    codes = np.random.default_rng(0).integers(256, size=(8, 36))
    tensors = {
        "qweight": words(codes, range(4), 8).T,
        "qzeros": words(np.full((1, 8), 127), range(4), 8),
        "scales": np.full((1, 8), 0.25, np.float16),
    }
    packed = library.pack_weight(tensors, "gptq", bits=8, group_size=-1, sym=True)
    assert np.array_equal(unpacked(library, packed), (codes - 128) / 4)


@pytest.mark.parametrize(
    ("format", "error"),
    [
        ("int4_g128", 0.11), ("int4_g32", 0.09), ("int8", 0.01), ("fp8", 0.03), ("mxfp4", 0.13),
        ("nvfp4", 0.1), ("fp8_g128", 0.03),
    ],
)  # fmt: skip
def test_rounding_has_its_usual_error(library, format, error):
    weight = wide(normal((70, 256), 0)) * np.logspace(-6, 3, 70)[:, None]
    weight[5] = 0
    found = wide(unpacked(library, library.pack_weight(weight, format)))
    assert not found[5].any()
    errors = np.delete(((found - weight) ** 2).sum(1), 5) / np.delete((weight**2).sum(1), 5)
    assert error / 2 < np.sqrt(errors.mean()) < error


def test_fusions_slices_and_merged_gates(library):
    *parts, weight = random_layer(128, 96, 32)
    merged = library.pack_weight(gptq(*parts), "gptq")
    halves = [library.pack_weight(gptq(*(p[i : i + 64] for p in parts)), "gptq") for i in (0, 64)]
    x, bias, residual = normal((2, 7, 192), 0)[..., ::2], normal((128,), 1), normal((2, 7, 128), 2)
    sums = wide(x) @ weight.T
    found = library.linear(x, merged, bias, "relu", residual)
    expected = np.maximum(sums + wide(bias), 0) + wide(residual)
    np.testing.assert_allclose(wide(found), expected, rtol=2**-8, atol=1e-5)
    assert np.array_equal(
        library.linear(x[0, 0], merged, bias, "relu", residual[0, 0]), found[0, 0]
    )
    gated = library.gated_linear(x, *halves)
    expected = sums[..., :64] / (1 + np.exp(-sums[..., :64])) * sums[..., 64:]
    np.testing.assert_allclose(wide(gated), expected, rtol=2**-8, atol=1e-5)
    assert np.array_equal(library.gated_linear(x, merged), gated)
    for call, message in (
        (lambda: library.linear(x[..., :64], merged), "x needs K = 96"),
        (lambda: library.linear(x.astype(np.float16), merged), "int4_g32 weights and fp16"),
        (lambda: library.linear(x.astype(np.float32), merged), "x is fp32, and a packed weight"),
        (lambda: library.gated_linear(x, halves[0]), "pack its halves apart"),
        (lambda: library.gated_linear(x, halves[0], merged), "up_weight: it must be packed as"),
        (lambda: library.linear(x, merged._replace(format="int4_g64")), "the packed weight is 2x"),
    ):
        with pytest.raises(gemmery.GemmeryError, match=message):
            call()


def test_another_arch_is_refused_by_name(tmp_path):
    run = Project(tmp_path, "gfx942").scons("sweep=quantized", "list", succeeds=False)
    assert "none is for arch=gfx942; they are for: sm_90a, cpu" in run.output


@pytest.mark.gpu
def test_every_trial_on_hopper(tmp_path):
    project = Project(tmp_path, "sm_90a")
    assert project.selftest("quantized", "only=*bf16*,*int4_g32*", "problems=40x200x640")
