"""Each variant of each family: its kernel's own checks, and its Python call against NumPy."""

import math

import numpy as np
import pytest

import gemmery
from gemmery.calls.gemm_abi import variant_arguments
from gemmery.runtime.abi import Binary, PlannedCall, View
from gemmery.runtime.dtypes import numpy_type
from support import Project, integers
from variant_sweeps import VARIANTS, write_variant_sweeps

# The AMD source runs on the model. Code for sm_89 runs on a Hopper, and has fp8.
TARGETS = {"cpu": "cpu", "gfx942": "tile", "sm_89": "tile", "sm_90a": "hopper"}


class Built:
    def __init__(self, project, family):
        self.project, self.family = project, family
        self.sweeps = write_variant_sweeps(project, family)
        project.scons(f"sweep={self.sweeps}", "kernels")

    def has(self, name):
        return f"v_{name}" in self.sweeps.split(",")

    def load(self, suffix):
        found = self.project.libraries(f"*_{suffix}")
        [path] = (
            path
            for path in found
            if ("multid" in path.name) <= ("multi" in suffix)
            and ("preshuffle_" in path.name) <= ("preshuffle" in suffix)
        )
        return gemmery.load(path)

    def fp8(self, shape, dtype, seed=0):
        return integers(shape, dtype + "fnuz" * (self.project.arch == "gfx942"), seed)


def on(*archs):
    marks = {
        "gfx942": [pytest.mark.exhaustive],
        "sm_89": [pytest.mark.gpu],
        "sm_90a": [pytest.mark.gpu],
    }
    params = [pytest.param(a, marks=[pytest.mark.xdist_group(a), *marks.get(a, ())]) for a in archs]
    return pytest.mark.parametrize("arch", params)


@pytest.fixture(scope="module")
def builds():
    return {}


@pytest.fixture
def built(arch, builds, request, tmp_path_factory):
    if arch not in builds:
        project = Project(tmp_path_factory.mktemp(arch), arch)
        if arch == "gfx942":
            project.use_rocm(request.getfixturevalue("modelled_rocm"))
        builds[arch] = Built(project, TARGETS[arch])
    return builds[arch]


def wide(x):
    return x.astype(np.float64)


def columns(x):
    return np.ascontiguousarray(x.swapaxes(-1, -2)).swapaxes(-1, -2)


def assert_rounded(found, expected):
    assert found.shape == expected.shape
    assert np.array_equal(found, expected.astype(found.dtype))


EVERY, GPUS, TILES = on(*TARGETS), on("gfx942", "sm_89", "sm_90a"), on("gfx942", "sm_89")


@EVERY
def test_every_variant_passes_the_selftest(built):
    expected = sum(
        s["family"] == built.family for _, _, _, *spaces in VARIANTS.values() for s in spaces
    )
    assert len(built.project.selftest(built.sweeps)) == expected


@EVERY
def test_fused(built):
    library = built.load("multid_AddMultiply_d2")
    a, b = integers((2, 35, 72)), columns(integers((72, 232), seed=1))
    d0, row = integers((2, 35, 232), seed=2), integers(232, seed=3)
    expected = (0.5 * wide(a) @ wide(b) + d0) * wide(row)
    assert_rounded(library.fused_gemm(a, b, d0, row, alpha=0.5), expected)
    old = wide(d0)
    library.fused_gemm(a, b, d0, row, op="AddMultiply", alpha=0.5, beta=2, out=d0)
    assert_rounded(d0, expected + 2 * old)


@EVERY
def test_bias_and_gelu_to_fp32(built):
    a, b, bias = (integers(s, "fp16", i) for i, s in enumerate(((9, 8), (8, 24), 24)))
    found = built.load("multid_BiasGelu_d1_to_fp32").fused_gemm(a, b, bias.astype(np.float32) / 3)
    x = wide(a) @ wide(b) + wide(bias) / 3
    assert found.dtype == np.float32
    assert np.allclose(found, x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2, 1e-6, 2e-6)


@EVERY
def test_gelu_holds_over_the_whole_range(built):
    far = np.geomspace(12, 1e38, 63)
    x = np.float32([*np.linspace(-12, 12, 4096), *far, *-far, np.inf, np.nan])
    zeros = np.zeros((1, 8), np.float16), np.zeros((8, len(x)), np.float16)
    [found] = built.load("multid_BiasGelu_d1_to_fp32").fused_gemm(*zeros, x)
    phi = np.vectorize(math.erfc)(-wide(x[:-2]) / math.sqrt(2)) / 2
    assert np.abs(wide(found[:-2]) / x[:-2] - phi).max() < 3e-7
    assert np.array_equal(found[-2:], x[-2:], equal_nan=True)


@TILES
def test_multi_abd(built):
    as_ = [columns(integers((67, 41), "fp16", seed)) for seed in (0, 1)]
    bs = [integers((41, 72), "fp16", seed) for seed in (2, 3)]
    d = integers((67, 72), "fp16", 4)
    found = built.load("multiabd_*").fused_gemm(as_, bs, d, op_scale=0.5)
    assert_rounded(found, 0.5 * (wide(as_[0]) + as_[1]) @ (wide(bs[0]) * bs[1]) + d)


@EVERY
def test_batched_with_a_shared_matrix_and_an_empty_batch(built):
    library = built.load("batched")
    a, b = columns(integers((3, 70, 41))), columns(integers((3, 41, 24), seed=1))
    for right in (b, b[0], np.broadcast_to(b[1], b.shape)):
        assert_rounded(library.batched_gemm(a, right), wide(a) @ wide(right))
    out = np.ones((70, 3, 24), a.dtype).swapaxes(0, 1)
    assert_rounded(library.batched_gemm(a, b, out, beta=2), wide(a) @ wide(b) + 2)
    assert library.batched_gemm(a[:0], b[:0]).shape == (0, 70, 24)
    with pytest.raises(gemmery.OperandError, match=r"shape: . holds"):
        library.batched_gemm(a, b[:2])
    with pytest.raises(gemmery.OperandError, match="overlap each other"):
        library.batched_gemm(a, b, np.lib.stride_tricks.as_strided(out, strides=(0, 48, 2)))


def by_groups(a, b, ends):
    return np.vstack(
        [wide(rows) @ wide(each) for rows, each in zip(np.split(a, ends), b, strict=False)]
    )


@EVERY
def test_packed_groups_leave_the_rows_past_their_ends(built):
    library = built.load("grouped")
    a, b = integers((200, 40)), columns(integers((40, 40, 24), seed=1))
    ends = np.sort(np.random.default_rng(0).choice([0, 3, 3, 150, 190], 40)).astype(np.int32)
    out = library.grouped_gemm(a, b, ends, out=np.full((200, 24), 7, a.dtype))
    assert_rounded(out[:190], by_groups(a, b, ends))
    assert (out[190:] == 7).all()
    del out  # so that the next output is likely to get this memory
    assert not library.grouped_gemm(a, b, ends)[190:].any()


@EVERY
def test_listed_groups_of_their_own_sizes(built):
    shapes = [(i * 37 % 150, 8 + i % 5 * 40, 8 + i % 3 * 64) for i in range(25)]
    as_ = [integers((m, k), seed=m) for m, _, k in shapes]
    bs = [columns(integers((k, n), seed=n)) for _, n, k in shapes]
    for a, b, out in zip(as_, bs, built.load("grouped").grouped_gemm(as_, bs), strict=True):
        assert_rounded(out, wide(a) @ wide(b))


@TILES
def test_preshuffled_weights(built):
    library = built.load("preshuffle")
    a, b = integers((19, 80), "fp16"), integers((80, 96), "fp16", 1)
    shuffled = library.preshuffle(b)
    as_composable_kernel = b.T.reshape(3, 32, 5, 2, 8).transpose(0, 2, 3, 1, 4)
    assert np.array_equal(shuffled.array.T.ravel(), as_composable_kernel.ravel())
    assert_rounded(library.gemm(a, shuffled), wide(a) @ wide(b))
    with pytest.raises(gemmery.OperandError, match="multiple of 16 and N one of 32"):
        library.preshuffle(b[:, :40])

    library, ends = built.load("preshuffle_grouped"), np.array([5, 5, 19], np.int32)
    a, b = integers((19, 64)), integers((3, 64, 48), seed=1)
    assert_rounded(library.grouped_gemm(a, library.preshuffle(b), ends), by_groups(a, b, ends))


@GPUS
def test_fp8_scales(built):
    def scales(*shape):
        return np.random.default_rng(sum(shape)).choice([0.5, 1, 2], shape).astype(np.float32)

    def spread(blocks, down, across):
        return blocks.repeat(down, 0).repeat(across, 1)

    a, b = built.fp8((70, 272), "e4m3"), columns(built.fp8((272, 136), "e4m3", 1))
    half = np.array(0.5, np.float32)
    found = built.load("scales_tensor_to_bf16").scaled_gemm(a, b, half, half.reshape(1))
    assert found.dtype == numpy_type("bf16")
    assert_rounded(found, wide(a) @ wide(b) / 4)

    rows, across = scales(70), scales(1, 136)
    found = built.load("scales_rowcol_to_fp32").scaled_gemm(a, b, rows, across)
    assert_rounded(found, wide(a) @ wide(b) * rows[:, None] * across)
    with pytest.raises(gemmery.OperandError, match="overlaps the scales"):
        built.load("scales_rowcol_to_fp32").scaled_gemm(a, b, rows, found[:1], out=found)

    of_a, of_b, library = columns(scales(70, 3)), scales(3, 2), built.load("scales_block")
    expected = (wide(a) * spread(of_a, 1, 128)[:, :272]) @ (
        wide(b) * spread(of_b, 128, 128)[:272, :136]
    )
    assert_rounded(library.scaled_gemm(a, b, of_a, of_b), expected)
    with pytest.raises(gemmery.UnsupportedError, match=r"scales of \[\(70,\).*gemm_scales_block"):
        library.scaled_gemm(a, b, rows, across)


@on("cpu")
@pytest.mark.exhaustive
@pytest.mark.needs("torch")
def test_pytorch_compiles_the_variants_whole(built):
    import torch

    fused, batched, grouped = map(built.load, ("multid_AddMultiply_d2", "batched", "grouped"))

    def variants(x, w, ends):
        d, given = x[:, :8] * 1, torch.ones_like(x[:, :8])
        return (
            fused.fused_gemm(x, w[0].T, d, w[0, 0, :8], out_dtype=torch.bfloat16, alpha=0.5),
            batched.batched_gemm(x.T.contiguous().T, w.mT),
            grouped.grouped_gemm(x, w.mT, ends),
            *grouped.grouped_gemm([x, x], [w[0].T, w[1].T], out=[given, None]),
        )

    compiled = torch.compile(variants, fullgraph=True, backend="aot_eager")
    w, ends = torch.randint(-2, 3, (2, 8, 16)).bfloat16(), torch.tensor([3, 7], dtype=torch.int32)
    for m in (9, 20, 31):
        x = torch.randint(-2, 3, (m, 16)).bfloat16()
        found = compiled(x, w, ends)
        assert all(map(torch.equal, found, variants(x, w, ends)))
        assert torch.equal(found[1], x @ w.mT)
        assert not found[2][7:].any()
    with pytest.raises(gemmery.OperandError, match=r"call grouped_gemm under torch\.no_grad"):
        grouped.grouped_gemm(x.requires_grad_(), w.mT, ends)


@on("cpu")
def test_bad_calls_name_their_cause(built):
    a, b, d = integers((8, 8)), columns(integers((8, 8))), integers((8, 8))
    fused, grouped = built.load("multid_AddMultiply_d2"), built.load("grouped")
    ends = np.array([8], np.int32)
    for call, words in (
        (lambda: fused.gemm(a, b), "operation: this kernel is a gemm_multid"),
        (lambda: fused.fused_gemm(a, b, d), "none has .*d_tensors=1"),
        (lambda: fused.fused_gemm(a, b, d, d, op="Relu"), "op=Relu"),
        (lambda: fused.fused_gemm(a, b, d, d[:5]), "shape: D is 5x8"),
        (lambda: fused.fused_gemm(a, b, d, d.astype(np.float16)), "dtype: D is fp16"),
        (lambda: fused.fused_gemm(a, b, d[0], d, out=d), "overlaps D"),
        (lambda: fused.fused_gemm(a, b, d, d, beta=1), "no out was given"),
        (lambda: fused.fused_gemm(a, b, d, d, out=d, out_dtype="fp32"), "out is bf16, and out_d"),
        (lambda: fused.fused_gemm(a, b, d, d, op_scale="2"), "op_scale is a str"),
        (lambda: fused.elementwise("square", a, out=d, out_dtype="fp32"), "out is bf16, and out_d"),
        (lambda: fused.batched_gemm(a[None], b), "batching=batched"),
        (lambda: fused.preshuffle(b), "preshuffle: for bf16"),
        (lambda: fused.streamed_gemm(a, b, ends, ends), "on the device"),
        (lambda: grouped.grouped_gemm(a, b, ends), r"\(groups, K, N\)"),
        (lambda: grouped.grouped_gemm(a, b[None], ends.astype(np.float32)), "ends: "),
        (lambda: grouped.grouped_gemm([a, a], [b]), "lists of one length"),
        (lambda: grouped.grouped_gemm([a, a], [b, b], out=[d, None], beta=1), "no out was given"),
        (lambda: grouped.grouped_gemm(a, b[None], ends, ds=d), "not a list of the Ds"),
    ):
        with pytest.raises(gemmery.GemmeryError, match=words):
            call()


def test_signals_are_declined_by_a_kernel_that_does_not_stream(cpu_build):
    binary = Binary(str(*cpu_build.libraries("gemm_bf16_rrr_*")))
    views = [View(i << 20, "bf16", (8, 8), (8, 1)) for i in (1, 2, 3)]
    assert PlannedCall(binary, views, variant_arguments()).choice.kernel
    with pytest.raises(
        gemmery.UnsupportedError, match="streamed: signals need a persistent kernel"
    ):
        PlannedCall(binary, views, variant_arguments(chunk_signals=256, status=512))
