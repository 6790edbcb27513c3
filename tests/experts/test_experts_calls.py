"""`lib.experts` against a reference of the test's own, on the cpu and on Hopper."""

from types import SimpleNamespace

import numpy as np
import pytest

import gemmery
from checkpoint_layouts import gptq, random_layer
from layer_sweeps import normal, wide
from support import Project

SPACES = {
    "cpu": {"family": "cpu_experts", "block_m": 24},
    "sm_90a": {"family": "hopper_experts", "tile_m": 48},
}
VARIANTS = {"dense": {}, "transposed": {"transposed": True}, "int4_g32": {"weights": "int4_g32"}}


@pytest.fixture(scope="module", params=["cpu", pytest.param("sm_90a", marks=pytest.mark.gpu)])
def built(request, tmp_path_factory):
    """Gives the experts of each variant, as a function of NumPy's arrays."""
    project = Project(tmp_path_factory.mktemp("experts"), request.param)
    project.write_sweep(
        SPACES[request.param], variant=[*VARIANTS.values()], layout="r", problems={}
    )
    project.scons("kernels", "-j3")
    patterns = ("experts_bf16*", "experts_transposed*", "experts_int4*")
    libraries = [gemmery.load(*project.libraries(pattern)) for pattern in patterns]
    functions = [each.experts if request.param == "cpu" else on_gpu(each) for each in libraries]
    named = dict(zip(VARIANTS, functions, strict=True))
    return SimpleNamespace(**named, library=libraries[0], arch=request.param)


def to_gpu(value):
    import torch

    if hasattr(value, "format") and hasattr(value, "array"):
        return value._replace(array=to_gpu(value.array))
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.name == "bfloat16":
        return to_gpu(value.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(value).cuda()


def on_gpu(library):
    def experts(*arguments, **named):
        named = {name: to_gpu(value) for name, value in named.items()}
        return library.experts(*map(to_gpu, arguments), **named).float().cpu().numpy()

    return experts


def layer(tokens=37, hidden=96, inner=64, experts=5, top_k=2):
    random = np.random.default_rng(tokens)
    return [
        normal((tokens, hidden), 0),
        normal((experts, 2 * inner, hidden), 1, hidden**-0.5),
        normal((experts, hidden, inner), 2, inner**-0.5),
        random.integers(experts, size=(tokens, top_k)),
        random.random((tokens, top_k), np.float32),
    ]


def swiglu(both):
    gate, up = np.split(both, 2)
    return gate / (1 + np.exp(-gate)) * up


def gpt_oss(both):
    gate, up = np.minimum(both[::2], 1), both[1::2].clip(-1, 1)
    return gate / (1 + np.exp(-1.702 * gate)) * (up + 1)


def check(found, x, gate_up, down, ids, weights, gate=swiglu, biases=None):
    x, gate_up, down, weights = map(wide, (x, gate_up, down, weights))
    first, second = map(wide, biases) if biases else np.zeros((2, len(down)))
    expected = np.zeros_like(x)
    for (token, choice), e in np.ndenumerate(ids):
        if e != -1:
            y = down[e] @ gate(gate_up[e] @ x[token] + first[e]) + second[e]
            expected[token] += weights[token, choice] * y
    # A token's roundings go by the size of its own outputs.
    typical = np.sqrt(np.square(expected).mean(axis=1, keepdims=True))
    assert (np.abs(wide(found) - expected) <= 2**-8 * (np.abs(expected) + 6 * typical)).all()


@pytest.mark.parametrize("tokens", [1, 37, 200])
def test_it_is_the_weighted_sum_of_each_tokens_experts(built, tokens):
    arguments = layer(tokens)
    found = built.dense(*arguments)
    check(found, *arguments)
    assert found.tobytes() == built.dense(*arguments).tobytes()


def test_gpt_oss(built):
    x, gate_up, down, *route = layer()
    biases = normal((5, 128), 3), normal((5, 96), 4)
    stored = [np.ascontiguousarray(each.mT) for each in (gate_up, down)]
    found = built.transposed(
        x, *(each.mT for each in stored), *route, gate_up_bias=biases[0], down_bias=biases[1],
        interleaved=True, alpha=1.702, limit=1, up_offset=1,
    )  # fmt: skip
    check(found, x, gate_up, down, *route, gpt_oss, biases)


def exact_layer(shape, seed):
    """An int4 layer whose scales are powers of two, so that bf16 holds its weights exactly."""
    codes, zeros, scales, _ = random_layer(*shape, 32, seed)
    scales = np.exp2(np.rint(np.log2(scales)))
    return codes, zeros, scales, (codes - zeros.repeat(32, 1)) * wide(scales).repeat(32, 1)


def test_packed_experts_from_a_checkpoint_and_by_rounding(built):
    x, gate_up, down, *route = layer()
    shapes = (gate_up.shape[1:], down.shape[1:])
    stacks = [[exact_layer(shape, seed) for seed in range(5)] for shape in shapes]
    packed = [
        built.library.pack_weight([gptq(*each[:3]) for each in stack], "gptq", bits=4)
        for stack in stacks
    ]
    values = [np.stack([each[3] for each in stack]) for stack in stacks]
    check(built.int4_g32(x, *packed, *route), x, *values, *route)
    rounded = [built.library.pack_weight(each, "int4_g32") for each in (gate_up, down)]
    dense = wide(built.dense(x, gate_up, down, *route))
    error = np.linalg.norm(wide(built.int4_g32(x, *rounded, *route)) - dense)
    assert 0 < error < 0.2 * np.linalg.norm(dense)


def test_narrow_routes_batches_and_strides(built):
    x, gate_up, down, ids, weights = layer(36, top_k=4)
    ids, weights = ids.astype(np.int32)[:, ::2], weights.astype(x.dtype)[:, :2]
    found = built.dense(x.reshape(4, 9, -1), gate_up, down, ids, weights)
    assert found.shape == (4, 9, 96)
    check(found.reshape(36, -1), x, gate_up, down, ids, weights)
    assert built.dense(x[:0], gate_up, down, ids[:0], weights[:0]).shape == (0, 96)


def test_an_id_of_minus_one_skips_its_slot(built):
    arguments = _, _, _, ids, weights = layer()
    ids[::2, 0] = ids[3] = -1
    weights[ids == -1] = np.nan
    check(built.dense(*arguments), *arguments)


@pytest.mark.parametrize("bad", [5, -2, 2**32])
def test_another_id_out_of_range_gives_an_error_or_nan(built, bad):
    arguments = layer()
    arguments[3][7, 1] = bad
    if built.arch == "cpu":
        with pytest.raises(gemmery.OperandError, match=rf"ids\[7, 1\] is {bad}"):
            built.dense(*arguments)
    else:
        is_nan = np.isnan(built.dense(*arguments))
        assert is_nan[7].all()
        assert is_nan.sum() == 96


@pytest.mark.parametrize(
    ("position", "change", "named", "words"),
    [
        (1, lambda w: w[:, 1:], {}, r"must be \(tokens, H\)"),
        (2, lambda w: w.astype(np.float16), {}, "down is fp16"),
        (3, lambda ids: ids[1:], {}, r"ids is \(36, 2\)"),
        (3, lambda ids: ids.astype(np.int16), {}, "must be int64 or int32"),
        (4, lambda weights: weights[:, :1], {}, "axis 1 of weights"),
        (0, lambda x: x.astype(np.float16), {}, "x is fp16"),
        (0, np.copy, {"activation": "tanh"}, "activation"),
        (0, np.copy, {"limit": 0}, "limit"),
        (0, np.copy, {"alpha": float("nan")}, "alpha"),
        (0, np.copy, {"down_bias": normal((5, 95), 0)}, "axis 1 of down_bias"),
    ],
)
def test_a_mistake_is_named(built, position, change, named, words):
    arguments = layer()
    arguments[position] = change(arguments[position])
    with pytest.raises(gemmery.GemmeryError, match=words):
        built.dense(*arguments, **named)


def test_a_graph_follows_the_routes(built, torch):
    if built.arch == "cpu":
        pytest.skip("the cpu has no graphs")
    arguments = layer(1100)
    tensors = [to_gpu(each) for each in arguments]
    built.library.experts(*tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = built.library.experts(*tensors)
    for ids in (arguments[3] // 2, arguments[3] * 0 + 4, arguments[3] - 1):
        tensors[3].copy_(to_gpu(ids))
        graph.replay()
        check(out.float().cpu().numpy(), *arguments[:3], ids, arguments[4])
