"""The Hopper kernel's schedules and masks, on random calls whose offsets only the device reads."""

from types import SimpleNamespace

import numpy as np
import pytest

import gemmery
from gemmery.runtime import numpy_arrays
from gemmery.toolchains.trailer import read_intact
from layer_sweeps import normal, wide
from support import Project

MOST = 2**31 - 1
ONE = {"family": "hopper_attention", "tile_q": 64, "tile_k": 64, "stages": 3}
TWO = {"family": "hopper_attention", "tile_q": 128, "ping_pong": True}
# The head size, the cache and the space of each kernel. The model runs only the first two.
KERNELS = [
    (64, "paged", TWO | {"tile_k": 32}),
    (128, "contiguous", ONE),
    (64, "none", TWO | {"tile_q": 192, "stages": 3}),
    (96, "none", TWO | {"tile_k": 160}),
    (128, "paged", TWO),
    (192, "contiguous", TWO | {"tile_k": 96, "overlap": False}),
    (256, "none", TWO | {"tile_k": 80}),
]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("model", marks=pytest.mark.slow),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ],
)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(target, request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp(target), "sm_90a")
    chosen = KERNELS if target == "gpu" else KERNELS[:2]
    if target == "model":
        project.use_modelled_hopper(request.getfixturevalue("modelled_cuda"))
    spaces = [s | {"restrictions": [f"head_dim == {h}", f"cache == {c}"]} for h, c, s in chosen]
    variants = [{"head_dim": head_dim, "cache": cache} for head_dim, cache, _ in chosen]
    project.write_sweep(*spaces, variant=variants, layout="r", problems={})
    project.scons("kernels", "-j8")
    suffixes = {"none": "", "contiguous": "_cached", "paged": "_paged"}
    return [
        (gemmery.load(*project.libraries(f"*_h{head_dim}{suffixes[cache]}_bf16*")), head_dim, cache)
        for head_dim, cache, _ in chosen
    ]


@pytest.fixture
def attend(target, monkeypatch):
    """Gives the output and the log-sum-exp, with a row for each token.

    A GPU replays a graph that was captured while every offset was zero.
    """

    def launch_in_place(plan):
        workspace = np.full(plan.call.workspace_bytes, 0xFF, np.uint8)
        plan.call.launch(0, workspace.ctypes.data)

    def on_model(library, arrays, settings):
        monkeypatch.setattr(numpy_arrays, "launch", launch_in_place)
        return map(wide, library.attention(**arrays, **settings, return_lse=True))

    def on_gpu(library, arrays, settings):
        torch = pytest.importorskip("torch")
        given = {
            name: torch.tensor(x) if x.itemsize == 4 else torch.tensor(wide(x)).bfloat16()
            for name, x in arrays.items()
        }
        tensors = {name: torch.zeros_like(x).cuda() for name, x in given.items()}
        library.attention(**tensors, **settings, return_lse=True)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = library.attention(**tensors, **settings, return_lse=True)
        graph.replay()
        for name, values in given.items():
            tensors[name].copy_(values)
        graph.replay()
        return (each.double().cpu().numpy() for each in results)

    def by_token(*arguments):
        out, lse = (on_gpu if target == "gpu" else on_model)(*arguments)
        return out.reshape(-1, *out.shape[-2:]), lse.swapaxes(-1, -2).reshape(-1, out.shape[-2])

    return by_token


def one_sequence(q, k, v, window_size, softcap, sinks):
    k, v = (np.repeat(wide(x), q.shape[1] // k.shape[1], axis=1).swapaxes(0, 1) for x in (k, v))
    scores = wide(q).swapaxes(0, 1) @ k.swapaxes(1, 2) * q.shape[2] ** -0.5
    ahead = np.arange(k.shape[1]) - np.arange(len(q))[:, None] - (k.shape[1] - len(q))
    left, right = (MOST if side < 0 else side for side in window_size)
    weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores)
    weights *= (-left <= ahead) & (ahead <= right)
    total = weights.sum(axis=-1) + np.exp(sinks[:, None])
    with np.errstate(divide="ignore"):
        return (weights @ v / np.maximum(total, 1e-300)[..., None]).swapaxes(0, 1), np.log(total).T


def random_call(seed, bucket, cache, longest, batch=None):
    """Packed queries with rows to spare, and keys among NaN. Some sequences are empty."""
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    batch = batch or pick(1, 3, 6, 35)
    longest //= 1 + batch // 10
    heads, kv_heads = pick((1, 1), (4, 2), (3, 1), (4, 4))
    head_dim = pick(bucket, bucket - 8, bucket - 24)
    queries = random.integers(0, pick(2, longest), batch, endpoint=True)
    keys = random.integers(0, longest, batch) * (random.random(batch) > 0.1)
    cu_q, cu_k = (np.cumsum([0, *each], dtype=np.int32) for each in (queries, keys))
    # Large queries make the softmax move its reference.
    q = normal((cu_q[-1] + pick(1, 5), heads, head_dim), seed)
    q = (wide(q) * pick(1, 4)).astype(q.dtype)
    k, v = (normal((cu_k[-1], kv_heads, head_dim), seed + i) for i in (1, 2))
    window = pick(-1, -1, 0, longest // 5), pick(-1, 0, 0, 9)
    settings = {"window_size": window, "softcap": pick(0, 0, 5)}
    sinks = pick(np.full(heads, -np.inf), 3 * random.standard_normal(heads)).astype(np.float32)
    parts = zip(np.split(q, cu_q[1:]), *(np.split(x, cu_k[1:]) for x in (k, v)), strict=True)
    expected = zip(*(one_sequence(*part, **settings, sinks=sinks) for part in parts), strict=True)

    arrays = {"q": q, "cu_seqlens_q": cu_q} | ({"sinks": sinks} if sinks[0] > -np.inf else {})
    if cache == "none":
        k, v = (np.concatenate([x, np.full((3, *x.shape[1:]), np.nan, x.dtype)]) for x in (k, v))
        arrays |= {"k": k, "v": v, "cu_seqlens_k": cu_k}
    else:
        page_size = pick(8, 16, 48) if cache == "paged" else None
        arrays |= in_a_cache(random, k, v, keys, page_size)
    settings["options"] = pick(None, None, "splits=1", "splits=3")
    return SimpleNamespace(arrays=arrays, settings=settings, expected=map(np.concatenate, expected))


def in_a_cache(random, k, v, keys, page_size):
    starts = random.integers(0, 40, len(keys))
    places = np.arange((keys.max() + 40) // 48 * 48 + 48)
    is_key = (starts[:, None] <= places) & (places < (starts + keys)[:, None])
    arrays = {"starts": starts.astype(np.int32), "lengths": (starts + keys).astype(np.int32)}
    for name, packed in (("k", k), ("v", v)):
        arrays[name] = np.full((*is_key.shape, *k.shape[1:]), np.nan, k.dtype)
        arrays[name][is_key] = packed
    if page_size:
        order = random.permutation(is_key.size // page_size)
        arrays |= {name: arrays[name].reshape(-1, page_size, *k.shape[1:])[order] for name in "kv"}
        is_used = is_key.reshape(len(keys), -1, page_size).any(axis=-1)
        table = np.where(is_used, np.argsort(order).reshape(is_used.shape), -1)
        arrays["page_table"] = table.astype(np.int32)
    return arrays


def test_random_calls(target, kernels, attend):
    for number, (library, *variant) in enumerate(kernels):
        for seed in range(16 * number, 16 * number + 16):
            call = random_call(seed, *variant, longest=600 if target == "gpu" else 100)
            (out, lse), (right, right_lse) = (
                attend(library, call.arrays, call.settings),
                call.expected,
            )
            where = f"{variant}, seed {seed}"
            np.testing.assert_allclose(out, right, 2**-8, 3 * 2**-8, err_msg=where)
            np.testing.assert_allclose(lse, right_lse, 2**-15, 2**-13, err_msg=where)
            assert not out[~right.any(axis=-1)].any(), where


@pytest.mark.parametrize("splits", ["auto", 2, 19])
@pytest.mark.parametrize("group", [1, 7, 16])
def test_decoding_combines_the_pieces_of_uneven_caches(kernels, attend, group, splits):
    keys = np.array([1300, 0, 65, 1, 700])
    q = normal((len(keys), 1, 2 * group, 128), 0)
    k, v = (normal((keys.sum(), 2, 128), seed) for seed in (1, 2))
    arrays = {"q": q} | in_a_cache(np.random.default_rng(0), k, v, keys, None)
    out, _ = attend(kernels[1][0], arrays, {"options": f"splits={splits}"})
    parts = zip(q, *(np.split(x, keys.cumsum()[:-1]) for x in (k, v)), strict=True)
    no_sinks = np.full(2 * group, -np.inf)
    right = np.concatenate([one_sequence(*part, (-1, -1), 0, no_sinks)[0] for part in parts])
    np.testing.assert_allclose(out, right, 2**-8, 2**-8)


@pytest.mark.parametrize(("index", "value"), [(0, 1), (1, -1), (34, MOST), (35, MOST)])
def test_a_bad_offset_of_the_queries_makes_every_row_nan(kernels, attend, index, value):
    for library, *variant in kernels:
        call = random_call(1, *variant, longest=20, batch=35)
        call.arrays["cu_seqlens_q"][index] = value
        assert all(np.isnan(each).all() for each in attend(library, call.arrays, call.settings))


@pytest.mark.parametrize("value", [-1, -MOST - 1, MOST])
def test_a_bad_first_key_makes_only_its_sequence_nan(kernels, attend, value):
    for library, bucket, cache in kernels:
        call = random_call(4, bucket, cache, longest=60, batch=3)
        call.arrays["cu_seqlens_k" if cache == "none" else "starts"][0] = value
        out, _ = attend(library, call.arrays, call.settings)
        end = call.arrays["cu_seqlens_q"][1]
        assert np.isnan(out[:end]).all()
        np.testing.assert_allclose(out[end:], next(call.expected)[end:], 2**-8, 3 * 2**-8)


@pytest.mark.slow
@pytest.mark.needs("nvcc")
def test_decoding_neither_spills_nor_is_serialised(tmp_path):
    project = Project(tmp_path, "sm_90a")
    only = "only=*h64_paged_bf16*_64x*,*h256_cached_bf16*_64x*"
    project.scons("sweep=attention", only, "kernels", "-j2")
    resources = [read_intact(path).resources for path in project.libraries()]
    assert [(each.spill_bytes, each.compiler_note) for each in resources] == [(0, None)] * 2
