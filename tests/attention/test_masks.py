"""`lib.attention` with masks on the cpu, against a dense mask, and problems that state them."""

import numpy as np
import pytest

import gemmery
from gemmery.errors import InputError
from gemmery.operations.attention import ATTENTION
from gemmery.sweep.documents import Entry
from gemmery.sweep.problems import read_problems
from layer_sweeps import normal, wide
from support import Project

MOST = 2**31 - 1


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A library for each cache, all of whose heads are up to 96 wide."""
    project = Project(tmp_path_factory.mktemp("masks"))
    variant = {"head_dim": 96, "cache": ["none", "contiguous", "paged"]}
    space = {"family": "cpu_attention", "block_q": 16}
    project.write_sweep(space, variant=variant, layout="r", problems={})
    project.scons("kernels")
    names = {"none": "h96_bf16", "contiguous": "cached", "paged": "paged"}
    return {cache: gemmery.load(*project.libraries(f"*_{x}_*")) for cache, x in names.items()}


def integers(*values):
    return np.array(values, np.int32)


def dense(q, k, v, first_stands_at, window_size, softcap, sinks):
    """One sequence's output and log-sum-exp."""
    k, v = (np.repeat(wide(x), q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", wide(q), k) * q.shape[2] ** -0.5
    ahead = np.arange(len(k)) - np.arange(len(q))[:, None] - first_stands_at
    left, right = (MOST if side < 0 else side for side in window_size)
    weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores)
    weights *= (-left <= ahead) & (ahead <= right)
    total = weights.sum(axis=-1) + np.exp(wide(sinks))[:, None]
    return np.einsum("hqk,khd->qhd", weights / total[..., None], v), np.log(total)


def check(out, lse, expected):
    np.testing.assert_allclose(wide(out), expected[0], rtol=2**-8, atol=2**-8)
    np.testing.assert_allclose(lse, expected[1], rtol=2**-18, atol=2**-13)


def settings_of(random):
    window = tuple(int(random.choice([-1, 0, 5, 70])) for _ in range(2))
    return {"window_size": window, "softcap": random.choice([0, 1.5]), "sinks": normal((4,), 9)}


@pytest.mark.parametrize("seed", range(6))
def test_packed_sequences(built, seed):
    random = np.random.default_rng(seed)
    cu_q, cu_k = (integers(0, *np.cumsum(random.choice([0, 1, 9, 130], 5))) for _ in range(2))
    head_dim, settings = 8 * random.integers(1, 13), settings_of(random)
    q = normal((cu_q[-1] + 3, 4, head_dim), 0)
    k, v = (normal((cu_k[-1], 2, head_dim), i) for i in (1, 2))
    out, lse = built["none"].attention(
        q, k, v, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, return_lse=True,
        options=f"splits={1 + seed % 2}", **settings,
    )  # fmt: skip
    for i in range(5):
        rows, keys = slice(*cu_q[i : i + 2]), slice(*cu_k[i : i + 2])
        expected = dense(q[rows], k[keys], v[keys], len(k[keys]) - len(q[rows]), **settings)
        check(out[rows], lse[:, rows], expected)
    assert not out[cu_q[-1] :].any()


@pytest.mark.parametrize("seed", range(8))
def test_padding_on_either_side(built, seed):
    random = np.random.default_rng(seed)
    starts, lengths = np.sort(random.choice([0, 1, 17, 64, 159, 160], (2, 4)), 0).astype(np.int32)
    head_dim, settings = 8 * random.integers(1, 13), settings_of(random)
    q = normal((4, random.choice([1, 40]), 4, head_dim), 0)
    k, v = (normal((4, 160, 1, head_dim), i) for i in (1, 2))
    named, places = {"starts": starts, "lengths": lengths}, lengths - q.shape[1]
    if seed & 1:
        places = named["q_offsets"] = integers(*random.integers(-5, 160, 4))
    expected = [
        dense(q[i], k[i, a:b], v[i, a:b], places[i] - a, **settings)
        for i, (a, b) in enumerate(zip(starts, lengths, strict=True))
    ]
    is_padding = (np.arange(160) < starts[:, None]) | (np.arange(160) >= lengths[:, None])
    k[is_padding] = v[is_padding] = np.nan
    if seed & 2:
        k, v = (x.reshape(40, 16, 1, head_dim)[::-1].copy() for x in (k, v))
        named["page_table"] = 39 - np.arange(40, dtype=np.int32).reshape(4, 10)
    library = built["paged" if seed & 2 else "contiguous"]
    found = library.attention(q, k, v, return_lse=True, **named, **settings)
    for each in zip(*found, expected, strict=True):
        check(*each)


X, SOUND = normal((1, 6, 2, 8), 0), integers(0, 2, 6)


@pytest.mark.parametrize(
    ("named", "words"),
    [
        ({"starts": integers(-1)}, r"starts\[0\] is -1"),
        ({"starts": integers(4), "lengths": integers(3)}, "from 0 to its length, 3"),
        ({"starts": integers(0, 0)}, "axis 0 of starts has the extent 2"),
        ({"q_offsets": integers(-MOST)}, r"q_offsets\[0\] is"),
        ({"cu_seqlens_q": integers(0, 7, 6), "cu_seqlens_k": SOUND}, "cu_seqlens_q: entries 0 and"),
        ({"cu_seqlens_q": integers(1, 2, 6), "cu_seqlens_k": SOUND}, "must rise from 0"),
        ({"cu_seqlens_q": SOUND, "cu_seqlens_k": integers(0, 4, 3)}, "cu_seqlens_k: entries 1 and"),
        ({"cu_seqlens_q": SOUND, "cu_seqlens_k": integers(0, 4, MOST)}, "at most the 6 tokens"),
        ({"cu_seqlens_q": SOUND, "cu_seqlens_k": integers(0, 6)}, "axis 0 of cu_seqlens_k"),
        ({"cu_seqlens_q": SOUND.astype(np.int64), "cu_seqlens_k": SOUND}, "int64"),
        ({"cu_seqlens_q": integers(), "cu_seqlens_k": integers()}, "two or more"),
        ({"cu_seqlens_q": SOUND}, r"rank: k has rank 3"),
        ({"cu_seqlens_q": SOUND, "cu_seqlens_k": SOUND, "starts": SOUND}, "take no starts"),
        ({"window_size": 5}, r"must be \(left, right\)"),
        ({"window_size": (-2, 0)}, "each -1 or more"),
        ({"softcap": -1.0}, "softcap: it is -1"),
        ({"softcap": float("nan")}, "softcap: it is nan"),
        ({"sinks": np.zeros(3)}, "axis 0 of sinks has the extent 3"),
        ({"sinks": [0, 0]}, "sinks"),
    ],
)
def test_bad_arguments_are_named(built, named, words):
    x = X[0] if "cu_seqlens_q" in named else X
    library = built["contiguous" if named.keys() & {"starts", "q_offsets"} else "none"]
    with pytest.raises(gemmery.GemmeryError, match=words):
        library.attention(x, x, x, **named)


@pytest.mark.exhaustive
@pytest.mark.needs("torch")
def test_a_compiled_call_follows_its_offsets(built, torch):
    def attend(x, offsets, sinks):
        named = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "sinks": sinks}
        return built["none"].attention(x, x, x, window_size=(3, 1), softcap=2.0, **named)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager", dynamic=True)
    for offsets in ([0, 4, 9], [0, 7, 7, 12], [0, 1, 5, 12]):
        x, sinks = torch.randn(offsets[-1], 2, 16).bfloat16(), torch.randn(2).bfloat16()
        arguments = x, torch.tensor(offsets, dtype=torch.int32), sinks
        assert torch.equal(compiled(*arguments), attend(*arguments))


def case_of(tmp_path, columns, cells):
    (tmp_path / "p.csv").write_text(
        f"batch,heads,kv_heads,q_len,kv_len,head_dim,{columns}\n4,2,1,8,8,80,{cells}\n"
    )
    [problem] = read_problems(Entry("p.csv", "s.yaml"), tmp_path, ATTENTION.signature)
    operation = ATTENTION.variant({"head_dim": 96, "causal": True, "cache": "none"}, None, {})
    return operation, problem.case(operation.signature, "bf16", "r")


def test_a_problem_counts_only_the_keys_that_are_seen(tmp_path):
    operation, case = case_of(tmp_path, "window_left,window_right,packed,uneven", "1,-1,1,yes")
    assert case.sizes == "4x2x1x8x8x80:left1:packed:uneven"
    assert operation.signature.operands(case)[0].shape == (1, 2 + 4 + 6 + 8, 2, 80)
    assert operation.flops(case) == 4 * 2 * 80 * (2 * 20 - 4)


@pytest.mark.parametrize(
    ("column", "cell"), [("window_left", "-2"), ("softcap", "nan"), ("packed", "2")]
)
def test_a_bad_feature_is_named(tmp_path, column, cell):
    with pytest.raises(InputError, match=column):
        case_of(tmp_path, column, cell)
