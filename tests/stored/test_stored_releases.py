"""Releases and C programs of the released commits. Only the manual's names are used."""

import json

import ml_dtypes
import numpy as np
import pytest

import gemmery
from support import ROOT, integers, output_of, product


def assert_multiplies(library):
    """On a tuned problem, and on one that is far from every tuned one."""
    for m, n, k in ((33, 40, 24), (3, 5, 70_001)):
        x, w = integers((m, k)), integers((n, k), seed=1)
        assert np.array_equal(library.gemm(x, w.T), product(x, w.T))


def assert_near(found, expected):
    np.testing.assert_allclose(found.astype(np.float64), expected, rtol=2**-6, atol=2**-6)


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def c_program_prints(workspace, include, library):
    program, flags = workspace.folder / "multiply", (f"-I{include}", f"-Wl,-rpath,{library.parent}")
    output_of("gcc", *flags, workspace.folder / "multiply.c", library, "-o", program)
    return output_of(program).partition(" gave ")[2]


def test_a_release_runs_its_gemms(stored):
    library = gemmery.load(stored.folder / "release")
    manifest = json.loads((stored.folder / "release/manifest.json").read_text())
    assert sorted(library.kernels) == sorted(manifest["kernels"])
    assert_multiplies(library)

    x, w, bias = integers((3, 7, 16)), integers((3, 8, 16), seed=1), integers(8, seed=2)
    assert library.select(x[0], w[0].T).kernel in library.kernels
    y = np.ones((7, 8), x.dtype)
    library.gemm(x[0], w[0].T, out=y, alpha=2.0, beta=3.0)
    assert np.array_equal(y, 2 * product(x[0], w[0].T) + 3)
    assert np.array_equal(library.batched_gemm(x, w.mT), product(x, w.mT))
    grouped = library.grouped_gemm(x[0], w.mT, np.array([5, 5, 7], np.int32))
    assert np.array_equal(grouped[:5], product(x[0, :5], w[0].T))
    assert np.array_equal(grouped[5:], product(x[0, 5:], w[2].T))
    fused = library.fused_gemm(x[0], w[0].T, bias, op="BiasGelu")
    assert_near(fused, gelu(product(x[0], w[0].T).astype(float) + bias.astype(float)))
    a, b = integers((5, 9), "fp32"), integers((5, 9), "fp32", seed=1)
    assert np.array_equal(library.elementwise("add", a, b), a + b)


def test_a_release_runs_its_layers_and_attention(unpack):
    library = gemmery.load(unpack("28eeb96").folder / "release")
    x, gate, up = (integers((5, 128), seed=seed) for seed in range(3))
    gates, ups = (product(x, weight.T).astype(float) for weight in (gate, up))
    assert_near(library.linear(x, gate, activation="relu"), np.maximum(gates, 0))
    assert_near(library.gated_linear(x, gate, up), gates / (1 + np.exp(-gates)) * ups)
    assert_near(library.linear(x, library.pack_weight(gate, format="mxfp4")), gates)

    q, k, v = (integers((6, 64), seed=seed).astype(float) for seed in range(3))
    weights = np.tril(np.exp(q @ k.T / 8))
    heads = (each.astype(ml_dtypes.bfloat16).reshape(1, 6, 1, 64) for each in (q, k, v))
    found = library.attention(*heads, causal=True)
    assert_near(found.reshape(6, 64), weights / weights.sum(axis=1, keepdims=True) @ v)


def test_a_release_takes_the_sizes_and_numbers_that_it_always_took(unpack):
    library = gemmery.load(unpack("28eeb96").folder / "release")
    x, y = np.ones(3_000_001, np.float32), np.zeros(3_000_001, np.float32)
    library.run("axpy", y, x)
    assert (y == 3.5).all()
    library.run("axpy", y, x, a=-2.0, shift=12_345)
    assert (y == 12_346.5).all()


@pytest.mark.parametrize("header", ["stored", "today's"])
def test_a_c_program_calls_a_release(stored, header):
    release = stored.folder / "release"
    include = release / "include" if header == "stored" else ROOT / "kernels/common"
    assert c_program_prints(stored, include, release / "lib/libsamples.so") == "2 20 2 47\n"


def test_a_c_program_with_a_stored_header_calls_a_new_release(stored, cpu_release):
    library = cpu_release.path("s+t/release/lib/libdemo.so")
    assert c_program_prints(stored, stored.folder / "release/include", library) == "2 20 2 47\n"


def test_a_merged_release_loads_and_merges_again(unpack):
    stored = unpack("28eeb96")
    stored.gemmery("merge", "merged", "--output", "again")
    for folder in ("merged", "again/release"):
        library = gemmery.load(stored.folder / folder)
        assert_multiplies(library)
        assert_multiplies(library.parts["x86-64"])
        assert (stored.folder / folder / "x86-64-v3/lib/libplain.so").exists()
    part = stored.folder / "merged/x86-64"
    assert c_program_prints(stored, part / "include", part / "lib/libplain.so") == "2 20 2 47\n"


def test_releases_of_two_commits_merge(unpack):
    first, later = unpack("337f583"), unpack("28eeb96")
    parts = (first.folder / "build/cpu/plain/release", "merged/x86-64-v3")
    later.gemmery("merge", *parts, "--output", "both")
    assert_multiplies(gemmery.load(later.folder / "both/release").parts["x86-64"])
