"""`lib.attention` against a reference of the test's own, on the cpu and on each Hopper pipeline."""

import numpy as np
import pytest

import gemmery
from layer_sweeps import normal, wide
from sanitizing import assert_clean
from support import Project

HOPPER = {"family": "hopper_attention"}
SPACES = {
    "cpu": [{"family": "cpu_attention", "block_q": 32}],
    "sm_90a": [
        HOPPER | {"tile_q": 128, "tile_k": 128, "ping_pong": True},
        HOPPER | {"tile_q": 64, "tile_k": 128, "stages": "auto"},
        HOPPER | {"tile_q": 128, "tile_k": 176, "ping_pong": True, "overlap": False},
    ],
}
VARIANTS = [
    {"head_dim": 64, "causal": False, "cache": "none"},
    {"head_dim": 128, "causal": True, "cache": "none"},
    {"head_dim": 128, "cache": "contiguous"},
    {"head_dim": 64, "cache": "paged"},
]


@pytest.fixture(scope="module", params=["cpu", pytest.param("sm_90a", marks=pytest.mark.gpu)])
def built(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("attention"), request.param)
    project.write_sweep(*SPACES[request.param], variant=VARIANTS, layout="r", problems={})
    project.scons("kernels", "-j16")
    return project


def libraries(built, name):
    found = [gemmery.load(path) for path in built.libraries(f"attention_{name}_bf16*")]
    assert len(found) == len(SPACES[built.arch])
    return found


def expected_of(q, k, v, causal=False, scale=None):
    """One sequence's output and log-sum-exp."""
    (q_len, heads, head_dim), kv_len = q.shape, len(k)
    k, v = (np.repeat(wide(x), heads // k.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", wide(q), k) * (scale or head_dim**-0.5)
    weights = np.exp(scores) * np.tri(q_len, kv_len, kv_len - q_len if causal else kv_len)
    total = weights.sum(axis=-1)
    out = np.einsum("hqk,khd->qhd", weights / np.maximum(total, 1e-300)[..., None], v)
    with np.errstate(divide="ignore"):
        return out, np.log(total)


def check(found, sequences, **settings):
    for out, lse, sequence in zip(*found, sequences, strict=True):
        expected_out, expected_lse = expected_of(*sequence, **settings)
        np.testing.assert_allclose(wide(out), expected_out, rtol=2**-8, atol=3 * 2**-8)
        np.testing.assert_allclose(lse, expected_lse, rtol=2**-18, atol=2**-13)


@pytest.mark.parametrize(("name", "head_dim"), [("h64", 64), ("h128_causal", 128)])
def test_slices_of_a_fused_projection(built, name, head_dim):
    fused, causal = normal((2, 385, 10, head_dim), 1), "causal" in name
    for library in libraries(built, name):
        for q_len, kv_len, options in (
            (385, 385, None), (1, 1, None), (129, 257, "splits=2"), (200, 65, None), (3, 0, None),
        ):  # fmt: skip
            q, k, v = fused[:, :q_len, :6], fused[:, :kv_len, 6:8], fused[:, :kv_len, 8:]
            found = library.attention(q, k, v, causal, 0.05, return_lse=True, options=options)
            check(found, zip(q, k, v, strict=True), causal=causal, scale=0.05)
            if causal and kv_len < q_len:
                assert not found[0][:, : q_len - kv_len].any()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("name", "head_dim"), [("h128_cached", 128), ("h64_paged", 64)])
def test_what_lies_past_a_length_has_no_effect(built, name, head_dim, causal):
    lengths = np.array([320, 129, 0, 1, 16], np.int32)
    q, k, v = (
        normal((5, *shape, head_dim), i) for i, shape in enumerate([(3, 8), *[(320, 2)] * 2])
    )
    sequences = [(q[i], k[i, :n].copy(), v[i, :n].copy()) for i, n in enumerate(lengths)]
    for i, n in enumerate(lengths):
        k[i, n:] = v[i, n:] = np.nan
    cache = {"lengths": lengths}
    if "paged" in name:
        order = np.random.default_rng(0).permutation(100)
        k, v = (x.reshape(100, 16, 2, head_dim)[order] for x in (k, v))
        cache["page_table"] = np.argsort(order).reshape(5, 20).astype(np.int32)
    for library in libraries(built, name):
        for options in (None, "splits=3"):
            found = library.attention(q, k, v, causal, return_lse=True, options=options, **cache)
            check(found, sequences, causal=causal)


X = normal((1, 4, 2, 64), 0)


@pytest.mark.parametrize(
    ("arguments", "named", "words"),
    [
        ([X[..., :36]] * 3, {}, "head_dim: it is 36"),
        ([X[0], X, X], {}, "rank: q has rank 3"),
        ([X, X, X[:, :3]], {}, "axis 1 of v has the extent 3"),
        ([X[:, :, :1], X, X], {}, "heads % kv_heads"),
        ([X, X, X], {"mask": X}, "mask: attention has only"),
        ([X, X, X], {"causal": X}, "mask: causal is"),
        ([X, X, X], {"causal": True}, "lacks the variant"),
        ([X, X, X], {"scale": -1.0}, "scale: it is -1"),
        ([X.astype(np.float16)] * 3, {}, "dtype: q is fp16"),
    ],
)
def test_refusals(built, arguments, named, words):
    with pytest.raises(gemmery.GemmeryError, match=words):
        libraries(built, "h64")[0].attention(*arguments, **named)


@pytest.mark.slow
def test_every_trial(built):
    assert len(built.selftest("s")) == len(VARIANTS) * len(SPACES[built.arch])


@pytest.mark.gpu
@pytest.mark.needs("compute-sanitizer")
@pytest.mark.parametrize("built", ["sm_90a"], indirect=True)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_sanitizer(built, tool):
    assert_clean(tool, "attention/ragged_lengths.py", built.libraries("attention_*"))
