"""`linear` and `gated_linear` on the cpu, against NumPy in fp64 and against PyTorch's layers."""

import itertools
import json

import numpy as np
import pytest

import gemmery
from gemmery.calls.kernels import find_kernels
from gemmery.pytorch.coverage import spans
from gemmery.runtime.dtypes import numpy_type
from layer_sweeps import (
    ACTIVATIONS,
    GATED,
    LINEAR,
    assert_rounded_once,
    make_up_results,
    normal,
    wide,
)
from support import Project, integers

SMALL = {"family": "cpu", "block_m": 48, "block_n": 96, "block_k": 64}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("layers"))
    project.write_sweep(SMALL, variant=[LINEAR, GATED])
    project.write_sweep(SMALL, name="t", variant=LINEAR, layout="crr", dtype="fp16")
    project.scons("sweep=s,t", "kernels")
    return project


@pytest.fixture
def linear(built):
    return gemmery.load(*built.libraries("*rcr*48x96x64_6x2_linear")).linear


@pytest.fixture
def gated(built):
    return gemmery.load(*built.libraries("*_gated")).gated_linear


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_fusion_is_rounded_once(linear, activation):
    x, weight = normal((2, 37, 203), 1), normal((131, 203), 2, scale=0.15)
    for bias, residual in itertools.product(
        (None, normal(131, 3)), (None, normal((2, 37, 131), 4))
    ):
        sums = wide(x) @ wide(weight).T + wide(bias)
        expected = ACTIVATIONS[activation](sums) + wide(residual)
        assert_rounded_once(linear(x, weight, bias, activation, residual), expected)


def test_the_two_gelus_differ_where_they_should(linear):
    x, one = np.array([[-3.0]], numpy_type("bf16")), np.ones((1, 1), numpy_type("bf16"))
    found = {name: float(linear(x, one, None, name)[0, 0]) for name in ("gelu", "gelu_new")}
    assert found == pytest.approx({"gelu": -0.0040497, "gelu_new": -0.0036374}, rel=2**-8)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_weights_may_be_apart_merged_or_interleaved(gated, activation):
    x, merged = normal((3, 19, 203), 1), normal((2 * 77, 203), 2, scale=0.15)
    gate, up = merged[:77], merged[77:]
    y = gated(x, gate.copy(), up.copy(), activation)
    expected = ACTIVATIONS[activation](wide(x) @ wide(gate).T) * (wide(x) @ wide(up).T)
    assert_rounded_once(y, expected)
    interleaved = np.stack([gate, up], axis=1).reshape(merged.shape)
    for weights in (
        (gate, up),
        (merged, None),
        (np.asfortranarray(merged), None),
        (interleaved[0::2], interleaved[1::2]),
    ):
        assert np.array_equal(gated(x, *weights, activation), y)


def test_the_residual_may_be_the_output(linear):
    x, weight, stream = integers((70, 40)), integers((100, 40), seed=1), integers((70, 100), seed=2)
    expected = wide(x) @ wide(weight).T + wide(stream)
    assert linear(x, weight, residual=stream, out=stream) is stream
    assert np.array_equal(wide(stream), expected)


def test_numpy_arrays_may_run_backwards(linear):
    x, weight, bias = (
        integers((9, 40))[::-1],
        integers((12, 40), seed=1)[:, ::-1],
        integers(12)[::-1],
    )
    assert np.array_equal(wide(linear(x, weight, bias)), wide(x) @ wide(weight).T + wide(bias))


def layer_arguments(torch, dtype):
    """By name: x, the weight and the bias."""
    generator = torch.Generator().manual_seed(0)

    def new(*shape):
        return torch.randint(-2, 3, shape, generator=generator).to(dtype)

    x, weight, bias = new(4, 6, 24), new(10, 24), new(10)
    return {
        "dense": (x, weight, bias),
        "one vector": (x[0, 0], weight, bias),
        "five dimensions": (new(2, 1, 3, 2, 24), weight, bias),
        "the first token": (x[:, 0], weight, bias),
        "all but the last token": (x[:, :-1], weight, bias),
        "swapped heads": (x.transpose(0, 1), weight, bias),
        "every other feature": (new(5, 48)[:, ::2], new(10, 48)[:, 1::2], new(20)[::2]),
        "odd offsets": (new(5, 31)[1:, 3:27], new(13, 29)[3:, 1:25], new(13)[3:]),
        "transposed": (new(24, 5).T, new(24, 10).T, bias),
        "expanded": (new(24).expand(5, 24), new(24).expand(10, 24), new(1).expand(10)),
        "overlapping windows": (new(40).unfold(0, 24, 4), weight, None),
        "a scalar bias": (x[0], weight, new()),
        "a bias of one": (x[0], weight, new(1)),
        "a bias of one row": (x[0], weight, new(1, 10)),
        "a bias for each row": (x[0], weight, new(6, 1)),
        "a bias for each token": (x, weight, new(6, 10)),
        "a vector of weights": (x, weight[0], None),
        "a vector of weights and a bias": (x[0, 0], weight[0], new()),
        "no rows": (x[:0], weight, bias),
        "no outputs": (x, weight[:0], bias[:0]),
        "no features": (x[..., :0], weight[:, :0], bias),
    }


@pytest.mark.needs("torch")
@pytest.mark.parametrize(("layout", "dtype"), [("rcr", "bfloat16"), ("crr", "float16")])
def test_linear_takes_what_pytorch_takes_whichever_layout_it_was_built_for(built, layout, dtype):
    import torch

    library = gemmery.load(*built.libraries(f"*{layout}*48x96x64_6x2_linear"))
    for name, arguments in layer_arguments(torch, getattr(torch, dtype)).items():
        expected = torch.nn.functional.linear(*arguments)
        for _ in range(2):  # The second call finds its plan.
            assert torch.equal(library.linear(*arguments), expected), name
    x, weight, bias = layer_arguments(torch, getattr(torch, dtype))["dense"]
    for residual in (x[..., :10], x[0, :, :10], x[:, :1, 4:14], x[..., :20:2], bias, bias[0]):
        expected = torch.nn.functional.linear(x, weight, bias).relu() + residual
        assert torch.equal(library.linear(x, weight, bias, "relu", residual), expected)


def test_plain_kernels_serve_a_layer_with_nothing_fused(cpu_release):
    library = gemmery.load(cpu_release.path("s+t/release"))
    x, weight = integers((4, 6, 24))[:, 1:], integers((10, 24), seed=1)
    assert np.array_equal(wide(library.linear(x, weight)), wide(x) @ wide(weight).T)
    with pytest.raises(gemmery.UnsupportedError, match=r"no linear layer for bf16.*layer: linear"):
        library.linear(x, weight, integers(10))
    with pytest.raises(gemmery.UnsupportedError, match="no gated layer for bf16"):
        library.gated_linear(x, weight, weight)


def test_a_release_knows_its_layouts_and_its_speed_ups(cpu_release):
    library = gemmery.load(cpu_release.path("s+t/release"))
    assert {each.layout for each in find_kernels(library._release.binary, "gemm", "fp16")} == {
        "rrr"
    }
    assert not find_kernels(library._release.binary, "gemm_layer", "bf16")
    [best] = (row for row in cpu_release.rows("s+t/best.csv") if row["sizes"] == "1x512x512")
    problem = library._release.choices, "gemm", "bf16", "rcr", (None, 512, 512)
    assert spans(*problem) == [(1, 2, 1, pytest.approx(float(best["speedup"]), abs=1e-3))]
    assert spans(*problem, ("bias",)) == []


X, W = integers((5, 24)), integers((10, 24))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, W.T), r"x is \(5, 24\) and weight is \(24, 10\)"),
        ((X, integers((10, 24), "fp16")), "x is bf16, and weight is fp16"),
        ((X, W, integers(9)), r"bias is \(9,\), which does not broadcast"),
        ((X, W, integers(10, "fp32")), "bias is fp32, and the result bf16"),
        ((X, W, integers((5, 10)), "relu"), "a bias must be one row"),
        ((X, W, None, "tanh"), "'tanh' is not None or one of relu, silu, gelu, gelu_tanh"),
        ((X, W, None, ["gelu"]), "activation: "),
        ((X, W, None, None, integers((2, 5, 10))), r"residual is \(2, 5, 10\)"),
        ((X, W.tolist()), "type: weight is a builtins.list"),
    ],
)
def test_a_bad_call_of_linear_names_its_cause(linear, arguments, message):
    with pytest.raises(gemmery.OperandError, match=message):
        linear(*arguments)


def test_other_bad_calls_name_their_cause(linear, gated):
    with pytest.raises(gemmery.OperandError, match="two halves, and this has 9 rows"):
        gated(X, W[:9])
    with pytest.raises(gemmery.OperandError, match="up_weight has 9 rows, and the gate 10"):
        gated(X, W, W[:9])
    with pytest.raises(gemmery.OperandError, match="overlap"):
        linear(X, W, out=X[:, :10])
    with pytest.raises(gemmery.UnsupportedError, match=r"no linear layer takes scales of \[\(5,\)"):
        linear(X, W, scale_x=np.ones(5, np.float32))
    with pytest.raises(gemmery.UnsupportedError, match="no linear layer for fp32"):
        linear(X.astype(np.float32), W.astype(np.float32))


@pytest.mark.slow
def test_a_batch_invariant_release_gives_a_row_the_same_bits_at_every_m(built):
    """The times are made up, so that M = 16 and M = 4096 are won by kernels that sum otherwise."""
    spaces = SMALL, SMALL | {"micro_m": 1}, SMALL | {"block_k": 32}
    built.write_sweep(*spaces, name="rows", variant=LINEAR)
    built.scons("sweep=rows", "kernels")
    times = {"48x96x64_1x2": (1, 9), "48x96x64_6x2": (3, 2), "48x96x32_6x2": (4, 1)}
    libraries = {built.libraries(f"*rcr*{name}_linear")[0]: its for name, its in times.items()}
    make_up_results(built.path("rows/results.csv"), libraries)
    x, weight, bias = normal((4096, 64), 1), normal((64, 64), 2), normal(64, 3)
    # Two large terms cancel, so that the order of the sum shows in 16 bits.
    x[:, 0], x[:, -1], weight[:, 0], weight[:, -1] = 512, -512, 512, 512

    built.lose_device()

    def package(*variables):
        built.scons("sweep=rows", "package", *variables)
        release = built.path("rows/release")
        manifest, library = (
            json.loads((release / "manifest.json").read_text()),
            gemmery.load(release),
        )
        whole = library.linear(x, weight, bias, "gelu")
        parts = (library.linear(x[:m], weight, bias, "gelu") for m in (1, 7, 16, 100, 1000))
        winners = [choice["kernel"].split("_", 4)[4] for choice in manifest["choices"]]
        is_invariant = all(np.array_equal(part, whole[: len(part)]) for part in parts)
        return manifest["batch_invariant"], is_invariant, winners

    assert package() == (False, False, ["48x96x64_1x2_linear", "48x96x32_6x2_linear"])
    assert package("batch_invariant=1") == (
        True, True, ["48x96x64_1x2_linear", "48x96x64_6x2_linear"]
    )  # fmt: skip
