"""Layers that share an input run in one call, and give what they would alone."""

import copy
import pickle
import threading

import pytest
import yaml

import gemmery
from gemmery.archs import ARCHS
from gemmery.calls.gemm_abi import absent, variant_arguments
from gemmery.errors import InputError
from gemmery.operations.gemm import GEMM
from gemmery.operations.ops import ops_in
from gemmery.runtime.abi import PlannedCall, View
from gemmery.sweep.documents import Entry
from gemmery.sweep.problems import read_problems
from support import ROOT
from tiny_configs import tiny_config

pytestmark = [pytest.mark.needs("torch"), pytest.mark.xdist_group("models")]


@pytest.fixture
def block(torch, library):
    """An accelerated block, a copy that is not, and an input."""
    from sharing_blocks import Shared

    torch.manual_seed(0)
    stock = Shared().bfloat16().eval()
    ours = copy.deepcopy(stock)
    gemmery.accelerate(ours, library, everywhere=True)
    return ours, stock, torch.randn(2, 4, 24).bfloat16()


def assert_same(found, expected):
    from blocks import assert_close

    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs)
        assert ours.stride() == theirs.stride()


def test_a_call_equals_its_linear_layers(torch, library):
    x = torch.randn(3, 2, 48).bfloat16()[..., ::2]
    weights = [torch.randn(n, 24).bfloat16() for n in (40, 7, 0)] + [
        torch.randn(24, 9).bfloat16().T
    ]
    biases = [torch.randn(40).bfloat16(), None, None, torch.randn(9).bfloat16()]
    for _ in range(2):
        found = library.projections(x, weights, biases)
        expected = [
            library.linear(x, w.contiguous(), b) for w, b in zip(weights, biases, strict=True)
        ]
        assert_same(found[:2] + found[3:], expected[:2] + expected[3:])
        assert found[2].shape == (3, 2, 0)
    for arguments, words in (
        ((weights[0],), "weights is a Tensor, not a list"),
        ((weights + weights,), "there are 8, and not 1 to 4"),
        ((weights, biases[:2]), "must be a list of 4"),
        ((weights, biases[::-1]), r"bias 0 is \(9,\)"),
        (([weights[0], weights[0][:, :8]],), r"weight 1 is \(40, 8\)"),
        (([weights[0], weights[0].half()],), "weight 1 is fp16"),
    ):
        with pytest.raises(gemmery.OperandError, match=words):
            library.projections(x, *arguments)


def test_the_c_call_refuses_members_that_clash(torch, library):
    def view(tensor):
        return View(tensor.data_ptr(), "bf16", tuple(tensor.shape), tensor.stride())

    def plan(*members):
        none = absent("bf16")
        operands = [v for x, y in members for v in (view(x), view(weight.T), none, none, view(y))]
        PlannedCall(library._release.binary, operands, variant_arguments(), operation="gemm_linear")

    x, other, weight, *outputs = torch.zeros(8, 24, 24).bfloat16()
    plan((x, outputs[0]), (x, outputs[1]))
    for members, words in (
        ([(x, outputs[0]), (other, outputs[1])], "the A of projection 1 is not the first's"),
        ([(x, outputs[0]), (x, outputs[0])], "overlaps an operand of another projection"),
        ([(x, each) for each in outputs], "there are 5, and the most is 4"),
    ):
        with pytest.raises(gemmery.GemmeryError, match=words):
            plan(*members)


def test_a_problems_parts_are_checked():
    values = {p.name: p.default for p in GEMM.variant_parameters({})} | {"layer": "linear"}
    signature = GEMM.variant(values, ARCHS["cpu"], ops_in((ROOT / "kernels",))).signature

    def case_of(text):
        [problem] = read_problems(Entry([text], "sizes"), ROOT, signature)
        return problem.case(signature, "bf16", "rcr")

    assert case_of("1x72x24:40+16+16:bias").sizes == "1x72x24:bias:40+16+16"
    assert "add up to 56, and N is 72" in signature.refusal(case_of("1x72x24:40+16"))
    for parts in ("72+0", "72+", "8+8+8+8+40", "36+36:36+36"):
        with pytest.raises(InputError, match="parts are 2 to 4 widths"):
            case_of(f"1x72x24:{parts}")


def test_one_launch_with_the_same_state(torch, library, launches, block):
    _, stock, x = block
    model = copy.deepcopy(stock)
    addresses = {name: each.data_ptr() for name, each in model.state_dict().items()}
    summary = gemmery.accelerate(model, library, everywhere=True)
    assert {name: each.data_ptr() for name, each in model.state_dict().items()} == addresses
    assert "Mx72x24:bias:40+16+16" in str(summary)
    with torch.inference_mode():
        for each in (model, model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            launches.clear()
            assert_same(each(x=x), stock(x))
            assert len(launches) == 1
        summary.undo()
        assert_same(model(x), stock(x))
    assert len(launches) == 1
    assert type(model) is type(stock)


def test_a_layer_alone_computes_its_own(torch, block):
    ours, stock, x = block
    with torch.inference_mode():
        ours.q(x)
        x *= 2
        assert_same([ours.k(x)], [stock.k(x)])


@pytest.mark.parametrize("change", ["weight", "bias", "hook", "pre_hook", "wrapper", "gradient"])
def test_a_later_change_is_seen(torch, block, change):
    ours, stock, x = block
    with torch.no_grad():
        ours(x)
    for model in (ours, stock):
        if change == "weight":
            model.k.weight = torch.nn.Parameter(model.q.weight[:16].detach().clone())
        elif change == "bias":
            model.v.bias, model.k.bias = model.k.bias, model.v.bias
        elif change == "hook":
            model.q.register_forward_hook(lambda _, given, y: (given[0].neg_(), y)[1])
        elif change == "pre_hook":
            model.v.register_forward_pre_hook(lambda v, _: (v.weight.data.neg_(), None)[1])
        elif change == "wrapper":
            model.k = torch.nn.Sequential(torch.nn.ReLU(), model.k)
    with torch.set_grad_enabled(change == "gradient"):
        found = ours(x.clone())
        assert_same(found, stock(x.clone()))
    assert {each.requires_grad for each in found} == {change == "gradient"}


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("Rebound", 2),
        ("Written", 2),
        ("Aliased", 2),
        ("Hidden", 3),
        ("Crossed", 2),
        ("Branched", 2),
    ],
)
def test_only_what_shares_an_input_is_joined(torch, library, launches, name, count):
    import sharing_blocks

    stock, x = getattr(sharing_blocks, name)().bfloat16().eval(), torch.randn(8, 24).bfloat16()
    ours = copy.deepcopy(stock)
    gemmery.accelerate(ours, library, everywhere=True)
    with torch.no_grad():
        assert_same(ours(x.clone()), stock(x.clone()))
    assert len(launches) == count


def test_a_thread_does_not_take_anothers_results(torch, block):
    ours, stock, x = block
    found = []

    def meanwhile(y):
        with torch.no_grad():
            found.append(ours.k(x))

    def in_a_thread(y):
        thread = threading.Thread(target=meanwhile, args=(y,))
        thread.start()
        thread.join()
        return y

    ours.norm.forward = in_a_thread
    with torch.no_grad():
        results = ours(x)
        assert_same([*results, *found], [*stock(x), stock.k(x)])
    assert found[0] is not results[1]


def test_a_recording_has_them_as_one_problem(torch, block, tmp_path):
    _, stock, x = block
    with gemmery.record(tmp_path / "s.yaml"), torch.no_grad():
        stock(x)
        stock(x.repeat(16, 1, 1))
    problems = yaml.safe_load((tmp_path / "s.yaml").read_text())["problems"]
    found = [(each["M"], each["N"], each.get("parts")) for each in problems]
    assert found == [(8, 72, "40+16+16"), (128, 40, None), (128, 16, None), (128, 16, None)]


def test_a_release_joins_them_only_where_that_was_tuned(torch, library, launches, block):
    _, stock, x = block
    gemmery.accelerate(stock, library)
    with torch.no_grad():
        stock(x)
        assert len(launches) == 1
        stock(x[0, :1])
        assert len(launches) == 1


@pytest.mark.slow
@pytest.mark.needs("transformers")
@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_they_stay_joined_when_compiled(torch, library, launches, kind):
    from transformers import AutoModel

    model = AutoModel.from_config(tiny_config(kind, 32, 48)).bfloat16().eval()
    ids = torch.randint(1, 64, (2, 5))
    torch.compiler.reset()
    with torch.no_grad():
        expected = model(ids, use_cache=False)[0]
        gemmery.accelerate(model, library, everywhere=True)
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert_same([compiled(ids, use_cache=False)[0]], [expected])
    assert len(launches) == 4


@pytest.mark.slow
def test_checkpointing_and_exporting(torch, block):
    from torch.utils.checkpoint import checkpoint

    ours, stock, x = block
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: checkpoint(ours, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    with torch.no_grad():
        assert_same(compiled(x), stock(x))
        for strict in (False, True):
            assert_same(torch.export.export(ours, (x,), strict=strict).module()(x), stock(x))
