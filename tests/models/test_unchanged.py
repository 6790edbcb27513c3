"""`accelerate` and `record` never change what a model computes."""

import copy
import pickle
import pickletools
import re

import pytest

import gemmery
from tiny_configs import tiny_config

pytestmark = [pytest.mark.needs("torch"), pytest.mark.xdist_group("models")]


@pytest.fixture
def blocks(torch):
    import blocks

    with torch.no_grad():
        yield blocks


@pytest.fixture
def lookalikes(blocks):
    import lookalikes

    return lookalikes


def is_fused(summary):
    return any(":" in each.product.replace(":bias", "") for each in summary.layers)


def test_a_forward_keeps_all_its_effects(torch, blocks, lookalikes, library, monkeypatch):
    for name, make in lookalikes.BLOCKS.items():
        model, original = blocks.ready(make()), blocks.ready(make())
        state = torch.get_rng_state()
        gemmery.accelerate(model, library, everywhere=True)
        assert torch.equal(state, torch.get_rng_state()), name
        for is_enabled in (True, False):
            monkeypatch.setattr(lookalikes, "ENABLED", is_enabled)
            for each in (model, original):
                each.train(not is_enabled).enabled = is_enabled
            lookalikes.assert_same_effects(model, original, name)
        monkeypatch.undo()


def test_a_recording_runs_a_forward_only_when_the_program_does(blocks, lookalikes, tmp_path):
    block = blocks.ready(lookalikes.Counting())
    with gemmery.record(tmp_path / "model.yaml"):
        block(blocks.tokens(8))
    assert block.calls == 1


def test_a_handler_still_catches(torch, lookalikes, library):
    model, _, _ = lookalikes.pair_of(lookalikes.Catching, library)
    assert model(x := torch.ones(3, 5)) is x


@pytest.mark.parametrize("is_later", [True, False])
def test_a_change_takes_effect(lookalikes, library, monkeypatch, is_later):
    for name, (make, change) in lookalikes.CHANGES.items():
        model, original, summary = lookalikes.pair_of(make, library)
        assert is_fused(summary), name
        lookalikes.assert_same_effects(model, original, name)
        before = lookalikes.effects_of(original, True)
        if not is_later:
            summary.undo()
        change(model, monkeypatch)
        if not name.startswith("a patched"):  # Such a change reaches every model.
            change(original, monkeypatch)
        if not is_later:
            gemmery.accelerate(model, library, everywhere=True)
        lookalikes.assert_same_effects(model, original, name)
        assert repr(lookalikes.effects_of(original, True)) != repr(before), (
            f"{name} changes nothing"
        )
        monkeypatch.undo()


def test_the_form_of_an_activation_may_change(blocks, lookalikes, library):
    model, _, _ = lookalikes.pair_of(lookalikes.Plain, library)
    model.act.approximate = "neither"
    with pytest.raises(RuntimeError, match="approximate"):
        model(blocks.tokens(8))


def test_a_forward_needs_no_source(torch, blocks, lookalikes, library, launches):
    scope = {"F": torch.nn.functional}
    exec("def forward(self, x): return self.c(F.silu(self.a(x)) * self.b(x))", scope)
    model, original, _ = lookalikes.pair_of(type("Made", (blocks.Block,), scope), library)
    blocks.assert_close(model(blocks.tokens(8)), original(blocks.tokens(8)))
    assert launches == ["gemm_gated", "gemm_linear"]


@pytest.mark.parametrize("is_frozen", [True, False])
def test_what_no_gradient_reads_may_be_overwritten(torch, blocks, lookalikes, library, is_frozen):
    class Adding(blocks.Block):
        def forward(self, x, residual):
            return self.c(x) + residual

    gradients = []
    for model in lookalikes.pair_of(Adding, library)[:2]:
        with torch.enable_grad():
            leaf = blocks.tokens(8).requires_grad_()
            model.requires_grad_(not is_frozen)
            stream = leaf.clone()
            hidden = model.a(stream if is_frozen else leaf)
            stream += model(hidden, stream)
            gradients += torch.autograd.grad(stream.sum(), leaf)
    blocks.assert_close(*gradients)


def test_a_sum_keeps_its_layout(torch, blocks, lookalikes, library):
    children = {"act": torch.nn.GELU(), "drop": torch.nn.Dropout()}
    model, original, _ = lookalikes.pair_of(lambda: blocks.Skipping(**children), library)
    x = blocks.tokens(8).T.contiguous().T
    assert model(x).stride() == original(x).stride() == x.stride()


def test_a_programs_own_modes_see_pytorchs_operators(torch, blocks, lookalikes, library):
    from torch.overrides import TorchFunctionMode
    from torch.utils._python_dispatch import TorchDispatchMode

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), named=None):
            result = function(*arguments, **(named or {}))
            return -result if function is torch.nn.functional.linear else result

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            result = function(*arguments, **(named or {}))
            return -result if function is torch.ops.aten.mm.default else result

    model, original, _ = lookalikes.pair_of(blocks.Gated, library)
    model(x := blocks.tokens(8))
    for mode in (Functions, Operators):
        with mode():
            assert torch.equal(model(x), original(x))


def test_compiled_code_checks_alike_layers_runners_once(torch, blocks, library, launches):
    def accelerated(everywhere):
        layers = (blocks.Gated(act=blocks.nn.SiLU()) for _ in range(3))
        model = blocks.ready(blocks.nn.Sequential(*layers))
        gemmery.accelerate(model, library, everywhere=everywhere)
        return model

    def backend(graph, inputs):
        sources.append(
            [each.name for each in torch._guards.TracingContext.get().guards_context.dynamo_guards]
        )
        return graph

    torch.compiler.reset()
    sources, x, first = [], blocks.tokens(64), accelerated(True)
    compiled = torch.compile(lambda model: model(x), fullgraph=True, backend=backend)
    with torch.no_grad():
        for model in (first, copy.deepcopy(first), accelerated(True)):
            launches.clear()
            blocks.assert_close(compiled(model), blocks.nn.Sequential.forward(model, x))
            assert len(launches) == 2 * 3 * 2
        [names] = sources
        assert any("_gemmery_key" in name for name in names)
        assert not [name for name in names if re.search(r"^L\[.*\._gemmery\b", name)]
        launches.clear()
        compiled(accelerated(False))  # The release lost at this size.
        assert (len(sources), launches) == (2, [])


def test_compiled_code_notices_changes(torch, blocks, lookalikes, library, launches, monkeypatch):
    torch.compiler.reset()
    model, original, _ = lookalikes.pair_of(lookalikes.GatedByAttribute, library)
    compiled, x = torch.compile(model, fullgraph=True, backend="eager"), blocks.tokens(8)
    for function in (torch.nn.functional.silu, torch.tanh):
        model.function = original.function = function
        blocks.assert_close(compiled(x), original(x))
    assert launches == ["gemm_gated", *["gemm_linear"] * 4]


def test_a_saved_model_holds_stable_names_and_reads_its_forward_again(
    lookalikes, library, monkeypatch
):
    model, original, _ = lookalikes.pair_of(lookalikes.Plain, library)
    saved = pickle.dumps(model, protocol=2)
    names = {name for code, name, _ in pickletools.genops(saved) if code.name == "GLOBAL"}
    assert {name for name in names if "gemmery" in name} == {
        "gemmery.pickles blank",
        "gemmery.pickles blank_module",
        "gemmery.pickles library_from",
    }
    monkeypatch.setattr(lookalikes.Plain, "forward", lookalikes.ByGlobal.forward)
    lookalikes.assert_same_effects(pickle.loads(saved), original)


def test_copies_of_every_kind_use_their_own_layers(torch, blocks, lookalikes, library):
    model, original, _ = lookalikes.pair_of(lookalikes.Plain, library)
    vars(model.a)["owner"] = model
    twin = copy.deepcopy(model.a).owner  # The block is filled in before its layer is.
    blocks.assert_close(twin(blocks.tokens(8)), original(blocks.tokens(8)))
    torch.nn.utils.parametrizations.weight_norm((normed := copy.deepcopy(model)).c)
    blocks.assert_close(copy.deepcopy(normed)(blocks.tokens(8)), original(blocks.tokens(8)))
    replica = model._replicate_for_data_parallel()
    replica.c = copy.deepcopy(model.c)
    replica.c.weight.neg_(), original.c.weight.neg_()
    blocks.assert_close(replica(blocks.tokens(8)), original(blocks.tokens(8)))


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantisation_afterwards(torch, blocks, lookalikes, library):
    pair = [each.float() for each in lookalikes.pair_of(lookalikes.Plain, library)[:2]]
    model, original = (torch.ao.quantization.quantize_dynamic(x, {torch.nn.Linear}) for x in pair)
    assert type(model.a) is type(original.a) is not torch.nn.Linear
    assert torch.equal(model(x := blocks.tokens(8).float()), original(x))


@pytest.mark.filterwarnings("ignore")
def test_torchscript_before_and_afterwards(torch, blocks, lookalikes, library):
    model, original, _ = lookalikes.pair_of(blocks.Gated, library)
    with pytest.raises(gemmery.UnsupportedError, match=r"torch\.jit\.script"):
        torch.jit.script(model)
    outer = torch.nn.Sequential(torch.jit.script(original), model)
    gemmery.accelerate(outer, library, everywhere=True)
    assert torch.equal(outer[0](x := blocks.tokens(8)), original(x))


@pytest.mark.needs("accelerate")
def test_offloading_afterwards_and_then_undo(torch, blocks, lookalikes, library, launches):
    import accelerate

    model, original, summary = lookalikes.pair_of(blocks.Gated, library)
    accelerate.cpu_offload(model, "cpu")
    blocks.assert_close(model(x := blocks.tokens(8)), original(x))
    summary.undo()
    assert torch.equal(model(x), original(x))
    assert launches == ["gemm_linear"] * 3


def llama(torch):
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = tiny_config("llama", 32, 48, initializer_range=0.1)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@pytest.mark.needs("transformers", "accelerate")
@pytest.mark.parametrize("offloaded", ["model", "lm_head"])
def test_a_device_map_that_offloads(torch, blocks, library, launches, tmp_path, offloaded):
    original, ids = llama(torch), torch.arange(1, 9)[None]
    original.save_pretrained(tmp_path / "saved")
    places = {"model": "cpu", "lm_head": "cpu"} | {offloaded: "disk"}
    model = type(original).from_pretrained(
        tmp_path / "saved", device_map=places, offload_folder=tmp_path / "offloaded"
    )
    expected = model(ids).logits
    summary = gemmery.accelerate(model, library, everywhere=True)
    blocks.assert_close(model(ids).logits, expected)
    assert "offloads it" in str(summary)
    assert bool(launches) == bool(summary.accelerated)
    summary.undo()
    assert torch.equal(model(ids).logits, expected)


@pytest.mark.needs("transformers", "peft")
def test_lora_afterwards(torch, blocks, library):
    import peft

    results = []
    for is_accelerated in (True, False):
        model, ids = llama(torch), torch.arange(1, 9)[None]
        if is_accelerated:
            gemmery.accelerate(model, library, everywhere=True)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
        with torch.no_grad():
            results.append([model(ids).logits, model.merge_and_unload()(ids).logits])
    for pair in zip(*results, strict=True):
        blocks.assert_close(*pair)
