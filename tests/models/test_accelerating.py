import copy
import gc
import io
import weakref

import pytest

import gemmery
from gemmery.pytorch.coverage import spans, winning_ranges

pytestmark = [pytest.mark.needs("torch"), pytest.mark.xdist_group("models")]
LINEAR, GATED = "gemm_linear", "gemm_gated"


@pytest.fixture(autouse=True)
def _without_gradients(torch):
    with torch.no_grad():
        yield


@pytest.fixture
def blocks(torch):
    import blocks

    return blocks


def test_a_tuned_count_speaks_for_its_neighbours():
    tuned = {1: 1.2, 4: None, 6: 1.0, 16: 0.9, 1000: 1.1}
    problem = {"N": 8, "K": 8, "dtype": "bf16", "layout": "rcr"}
    choices = [problem | {"M": m, "speedup": speedup} for m, speedup in tuned.items()]
    found = spans(choices, "gemm", "bf16", "rcr", (None, 8, 8))
    assert [span[:2] for span in found] == [(1, 2), (3, 4), (5, 9), (10, 32), (500, 2000)]
    assert winning_ranges(found) == ((1, 2), (5, 9), (500, 2000))


def test_the_release_runs_what_it_won_and_the_summary_says_so(blocks, library, launches):
    model = blocks.ready(blocks.mlp(blocks.nn.Tanh()).append(blocks.nn.Linear(24, 7)))
    original = copy.deepcopy(model)
    summary = gemmery.accelerate(model, library)
    for rows, count in ((3, 0), (4, 2), (16, 2), (17, 0), (64, 0)):
        launches.clear()
        blocks.assert_close(model(blocks.tokens(rows)), original(blocks.tokens(rows)))
        assert launches == [LINEAR] * count, rows
    assert (summary.accelerated, summary.left_to_pytorch) == (("0", "2"), ("3",))
    assert str(summary).splitlines()[:4] == [
        "The release runs 2 of 3 layers. M is the number of tokens.",
        "0: bf16 linear rcr Mx40x24:bias",
        "    The release runs M = 4 to 16.",
        "    PyTorch runs the rest: the release was slower at M = 64 (0.90x); "
        "or no M within a factor of 2 was tuned.",
    ]
    assert "PyTorch runs it: the release was not tuned on it." in str(summary)


def test_nothing_is_stored_twice_and_it_can_be_undone(blocks, library, launches):
    model, x = blocks.ready(blocks.Gated()), blocks.tokens(8)
    expected, state = model(x), {k: v.data_ptr() for k, v in model.state_dict().items()}
    attributes = [(type(module), set(vars(module))) for module in model.modules()]
    gemmery.accelerate(model, library)
    summary = gemmery.accelerate(model, library)
    assert {k: v.data_ptr() for k, v in model.state_dict().items()} == state
    model.b.weight.zero_()
    assert blocks.torch.equal(model(x), model.c.bias.expand(8, -1))
    assert launches == [GATED, LINEAR]
    summary.undo()
    assert [(type(module), set(vars(module))) for module in model.modules()] == attributes
    assert blocks.torch.equal(blocks.ready(model.float())(x), expected)
    assert len(launches) == 2


def test_a_summary_does_not_keep_the_model(blocks, library):
    model = blocks.ready(blocks.Gated())
    summary, weight = gemmery.accelerate(model, library), weakref.ref(model.a.weight)
    del model
    gc.collect()
    assert weight() is None
    summary.undo()


def cases(blocks):
    nn = blocks.nn
    return {
        "gated": (blocks.Gated(), [GATED, LINEAR]),
        "the up first": (blocks.UpFirst(), [GATED, LINEAR]),
        "merged": (blocks.Merged(), [GATED, LINEAR]),
        "merged with the up first": (blocks.MergedUpFirst(), [LINEAR] * 2),
        "gated with biases": (blocks.Gated(bias=True), [LINEAR] * 2),
        "scaled": (blocks.Scaled(), [LINEAR] * 2),
        "sums used twice": (blocks.Reused(), [LINEAR] * 2),
        "sums kept": (blocks.Keeping(), [LINEAR] * 2),
        "an optional argument": (blocks.Optional(), [LINEAR] * 2),
        "another activation in training": (blocks.OnlyInTraining(), [LINEAR] * 2),
        "a residual": (blocks.Skipping(act=nn.ReLU(inplace=True), drop=nn.Dropout()), [LINEAR] * 2),
        "a clamped activation": (blocks.mlp(nn.ReLU6()), [LINEAR] * 2),
        "a softmax": (blocks.mlp(nn.Softmax(-1)), [LINEAR] * 2),
    }


def test_blocks_give_what_they_gave(blocks, library, launches):
    x = 4 * blocks.tokens(3, 5)[:, 1:]
    for name, (block, operations) in cases(blocks).items():
        expected = blocks.ready(block)(x)
        summary = gemmery.accelerate(block, library, everywhere=True)
        launches.clear()
        blocks.assert_close(block(x), expected)
        assert launches == operations, name
        is_fused = name in (
            "gated",
            "the up first",
            "merged",
            "a residual",
            "gated with biases",
            "scaled",
        )
        assert any(":" in each.product.replace(":bias", "") for each in summary.layers) == is_fused
        assert "Proxy" not in repr(vars(block))


def test_hooks_and_adapters_added_later_are_called(blocks, library, launches):
    model, x, seen = blocks.ready(blocks.Gated()), blocks.tokens(8), []
    gemmery.accelerate(model, library, everywhere=True)
    expected = model(x=x)
    with model.a.register_forward_hook(lambda module, inputs, y: seen.append(y.shape)):
        assert blocks.torch.equal(model(x), expected)
    assert seen == [(8, 40)]
    model.b = blocks.nn.Sequential(model.b, blocks.nn.Hardtanh(0, 1e-30))
    blocks.assert_close(model(x), model.c.bias.expand(8, -1))
    assert GATED not in launches


def test_dropout_before_a_residual_still_drops(blocks, library):
    model = blocks.ready(blocks.Skipping(act=blocks.nn.GELU(), drop=blocks.nn.Dropout(1.0)))
    gemmery.accelerate(model, library, everywhere=True)
    x = blocks.tokens(8)
    assert not blocks.torch.equal(model(x), x)
    assert blocks.torch.equal(model.train()(x), x)


def test_layers_of_other_kinds_are_named_and_left(blocks, library, launches):
    nn = blocks.nn

    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(24, 24))
    model = blocks.ready(
        nn.Sequential(Doubling(24, 24), normed, nn.Linear(24, 24)), blocks.torch.half
    )
    summary = gemmery.accelerate(model, library, everywhere=True)
    model(blocks.tokens(8).half())
    assert not launches
    assert [layer.reason for layer in summary.layers] == [
        "it has a forward of its own",
        "its weight is not a plain parameter",
        "the release has no such kernel",
    ]
    [layer] = gemmery.accelerate(nn.Linear(4, 4, device="meta"), library).layers
    assert layer.reason == "it is on meta, and the release is for cpu"


def test_mistakes(blocks, library):
    model = blocks.ready(blocks.mlp())
    with pytest.raises(gemmery.OperandError, match=r"pass what gemmery\.load returns"):
        gemmery.accelerate(model, "release")
    with pytest.raises(gemmery.OperandError, match="the model is a dict"):
        gemmery.accelerate(dict(model.state_dict()), library)
    gemmery.accelerate(model, library, everywhere=True)
    for x in (blocks.tokens(8)[:, 1:], blocks.tokens(8).float()):
        with pytest.raises(RuntimeError, match=r"cannot be multiplied|dtype"):
            model(x)
    assert model(blocks.tokens(0)).shape == (0, 24)


def test_copies_stay_accelerated_and_have_their_own_weights(torch, blocks, library, launches):
    model, x, file = blocks.ready(blocks.Gated()), blocks.tokens(8), io.BytesIO()
    gemmery.accelerate(model, library)
    expected = model(x)
    torch.save(model, file)
    twins = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model.a.weight.zero_()
    for twin in twins:
        assert torch.equal(twin(x), expected)
    assert launches == [GATED, LINEAR] * 3


def test_a_training_step_under_autocast(torch, blocks, library, launches):
    model, x = blocks.ready(blocks.mlp(), torch.float32), blocks.tokens(2, 4, dtype=torch.float32)
    original, gradients = copy.deepcopy(model), []
    assert "under autocast alone" in str(gemmery.accelerate(model, library))
    assert torch.equal(model(x), original(x))
    for each in (model, original):
        with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16):
            loss = each(x.requires_grad_()).float().square().sum()
        gradients.append(torch.autograd.grad(loss, [x, *each.parameters()]))
    for found, expected in zip(*gradients, strict=True):
        blocks.assert_close(found, expected)
        assert found.stride() == expected.stride()
    assert launches == [LINEAR, LINEAR, "gemm", "gemm"]


def test_pytorch_keeps_a_small_call_that_needs_a_gradient(
    torch, blocks, library, launches, monkeypatch
):
    from gemmery.models.linears import LEAST_TRAINED_FLOPS

    monkeypatch.setitem(LEAST_TRAINED_FLOPS, "cpu", 2 * 8 * 40 * 24)
    model = blocks.ready(blocks.mlp(blocks.nn.Tanh())).train()
    assert "GFLOP that need a gradient" in str(gemmery.accelerate(model, library))
    for rows, tracked, count in ((7, True, 0), (8, True, 2), (7, False, 2)):
        launches.clear()
        with torch.set_grad_enabled(tracked):
            model(blocks.tokens(rows))
        assert launches == [LINEAR] * count


@pytest.mark.needs("transformers")
@pytest.mark.parametrize("dropped", [0, 0.5])
def test_small_blocks_train_with_pytorchs_own_bits(
    torch, blocks, library, launches, monkeypatch, dropped
):
    from transformers.pytorch_utils import Conv1D

    from gemmery.models.linears import LEAST_TRAINED_FLOPS

    monkeypatch.setitem(LEAST_TRAINED_FLOPS, "cpu", 1e9)
    nn, results = blocks.nn, []
    skipping = blocks.Skipping(act=nn.GELU(), drop=nn.Dropout(dropped))
    model = nn.Sequential(blocks.Gated(), skipping, nn.Sequential(Conv1D(40, 24), nn.GELU()))
    original = copy.deepcopy(blocks.ready(model).train())
    gemmery.accelerate(model, library)
    for each in (model, original):
        torch.manual_seed(0)
        with torch.enable_grad():
            y = each(blocks.tokens(8))
            results.append([y, *torch.autograd.grad(y.sum(), each[1].a.weight)])
    assert all(map(torch.equal, *results))
    assert not launches


def test_the_gradients_of_fused_calls(torch, blocks, library):
    from gemmery.pytorch.gradients import ACTIVATE

    block, linear = blocks.ready(blocks.Gated(bias=True)), blocks.F.linear
    x, residual = blocks.tokens(2, 4), block.b(blocks.tokens(4))
    w, bias, up = block.a.weight, block.a.bias, block.b.weight
    inputs = x.requires_grad_(), w, bias, up, residual.requires_grad_()
    for name, activate in ACTIVATE.items():
        with torch.enable_grad():
            gated = activate(linear(x, w)) * linear(x, up)
            pairs = (
                (library.linear(x, w, bias, name, residual), activate(block.a(x)) + residual),
                (library.gated_linear(x, w, up, name), gated),
                (library.gated_linear(x, torch.cat([w, up]), None, name), gated),
            )
        for pair in pairs:
            options = {"retain_graph": True, "materialize_grads": True}
            found, expected = (torch.autograd.grad(y, inputs, pair[1], **options) for y in pair)
            for each in zip(found, expected, strict=True):
                blocks.assert_close(*each)


def test_transforms_and_flop_counts_are_pytorchs(torch, blocks, library):
    from torch.utils.flop_counter import FlopCounterMode

    model, x, flops = blocks.ready(blocks.Gated()), blocks.tokens(8), []
    original = copy.deepcopy(model)
    gemmery.accelerate(model, library)
    assert torch.equal(torch.func.jacrev(model)(x), torch.func.jacrev(original)(x))
    for call in (lambda: library.gated_linear(x, model.a.weight, model.b.weight), lambda: model(x)):
        with FlopCounterMode(display=False) as counter:
            call()
        flops.append(counter.get_total_flops())
    assert flops == [2 * 2 * 8 * 24 * 40, 3 * 2 * 8 * 24 * 40]


def test_compiled_with_no_graph_break(torch, blocks, library, launches):
    skipping = blocks.Skipping(act=blocks.nn.GELU(), drop=blocks.nn.Dropout())
    model = blocks.ready(blocks.nn.Sequential(blocks.Gated(), skipping))
    original = copy.deepcopy(model)
    summary = gemmery.accelerate(model, library)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for rows, count in ((8, 3), (6, 3), (7, 3), (200, 0)):
        launches.clear()
        blocks.assert_close(compiled(blocks.tokens(rows)), original(blocks.tokens(rows)))
        assert len(launches) == count, rows
    summary.undo()
    assert torch.equal(compiled(blocks.tokens(8)), original(blocks.tokens(8)))


def test_a_compiler_is_left_the_residual_to_fuse(torch, blocks, library):
    model = blocks.ready(blocks.Skipping(act=blocks.nn.GELU(), drop=blocks.nn.Dropout()))
    gemmery.accelerate(model, library, everywhere=True)
    called = []

    def backend(module, inputs):
        called.extend(node.target.__name__ for node in module.graph.nodes if callable(node.target))
        return module

    x = blocks.tokens(8)
    blocks.assert_close(torch.compile(model, fullgraph=True, backend=backend)(x), model(x))
    assert called[-3:] == ["call.default", "getitem", "add"]


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_exported_for_any_number_of_rows(torch, blocks, library, launches, strict):
    model = blocks.ready(blocks.Gated())
    expected = model(blocks.tokens(5))
    gemmery.accelerate(model, library)
    shapes = ({0: torch.export.Dim("rows")},)
    exported = torch.export.export(model, (blocks.tokens(8),), dynamic_shapes=shapes, strict=strict)
    blocks.assert_close(exported.module()(blocks.tokens(5)), expected)
    assert launches == [GATED, LINEAR]


@pytest.mark.exhaustive
def test_inductor_trains(torch, blocks, library, launches):
    model, x = blocks.ready(blocks.mlp()), blocks.tokens(8).requires_grad_()
    original, gradients = copy.deepcopy(model), []
    gemmery.accelerate(model, library)
    for each in (torch.compile(model, fullgraph=True), original):
        with torch.enable_grad():
            gradients.append(torch.autograd.grad(each(x).square().sum(), [x, *each.parameters()]))
    for pair in zip(*gradients, strict=True):
        blocks.assert_close(*pair)
    assert sorted(launches) == ["gemm", "gemm", LINEAR, LINEAR]
