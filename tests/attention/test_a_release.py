"""A release of attention, called from C and PyTorch, and put into Hugging Face models."""

import copy
import json
import shutil
import sys

import pytest

import gemmery
from support import ROOT, output_of
from tiny_configs import tiny_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.needs("torch", "transformers"),
    pytest.mark.xdist_group("attention"),
]


@pytest.fixture
def library(release):
    return gemmery.load(release)


def tiny_model(torch, kind="llama", hidden=256):
    from transformers import AutoModel

    torch.manual_seed(0)
    config = tiny_config(
        kind, hidden, 48, num_hidden_layers=2, num_attention_heads=4, initializer_range=0.1
    )
    return AutoModel.from_config(config).bfloat16().eval(), torch.randint(1, 64, (2, 9))


def assert_close(found, expected):
    assert (found.float() - expected.float()).norm() < 0.03 * expected.float().norm()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "bert"])
def test_prefill_and_decode_give_what_they_gave(torch, device, device_release, launches, kind):
    model, ids = (each.to(device) for each in tiny_model(torch, kind))

    def states():
        first = model(ids[:, :8])
        cached = [] if kind == "bert" else [model(ids[:, 8:], past_key_values=first[1])[0]]
        return [first[0], *cached]

    with torch.no_grad():
        expected = states()
        summary = gemmery.accelerate(model, gemmery.load(device_release), everywhere=True)
        for found, theirs in zip(states(), expected, strict=True):
            assert_close(found, theirs)
        operations = ["h64"] if kind == "bert" else ["h64_causal", "h64_cached"]
        assert launches == [f"attention_{name}" for name in operations for _ in range(2)]
        assert len(summary.accelerated) == 2
        summary.undo()
        assert torch.equal(states()[0], expected[0])
    assert len(launches) == 2 * len(operations)


def test_gradients_and_other_models_are_left_to_pytorch(torch, library, launches):
    model, ids = tiny_model(torch)
    other = copy.deepcopy(model)
    gemmery.accelerate(model, library, everywhere=True)
    assert torch.equal(model(ids)[0], other(ids)[0])
    with torch.no_grad():
        other(ids)
    assert not launches


@pytest.mark.parametrize("is_registered", [True, False])
def test_a_programs_own_attention_is_kept(torch, library, launches, monkeypatch, is_registered):
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    model, ids = tiny_model(torch)
    functions, name = vars(torch.nn.functional), "scaled_dot_product_attention"
    if is_registered:
        functions, name = AttentionInterface._global_mapping, "sdpa"
    own, calls = sdpa_attention_forward if is_registered else functions[name], []
    monkeypatch.setitem(functions, name, lambda *x, **y: calls.append(x) or own(*x, **y))
    with torch.no_grad():
        expected = model(ids)[0]
        gemmery.accelerate(model, library, everywhere=True)
        assert torch.equal(model(ids)[0], expected)
    assert (len(calls), launches) == (4, [])


def test_a_module_of_unknown_heads_is_left_to_pytorch(torch, library, launches):
    model, ids = tiny_model(torch, "gpt2")
    for block in model.h:
        del block.attn.head_dim
    summary = gemmery.accelerate(model, library, everywhere=True)
    assert "it does not say how wide its heads are" in str(summary)
    for block in model.h:
        block.attn.head_dim = 64
    with torch.no_grad():
        model(ids)
    assert not launches


def with_slower_decoding(release, tmp_path, speedup):
    slower = shutil.copytree(release, tmp_path / "release")
    manifest = json.loads((slower / "manifest.json").read_text())
    for choice in manifest["choices"]:
        choice["speedup"] = speedup if "cached" in choice["operation"] else 2
    (slower / "manifest.json").write_text(json.dumps(manifest))
    return gemmery.load(slower)


def test_masked_decoding_beats_the_copies_that_transformers_makes_of_grouped_heads(
    torch, release, tmp_path, launches
):
    (model, ids), padding = tiny_model(torch), torch.tensor([[0] + [1] * 8, [1] * 9])
    printed = str(gemmery.accelerate(model, with_slower_decoding(release, tmp_path, 0.6)))
    assert "it decodes without a mask, and attention_h64_cached was slower (0.60x)" in printed
    for mask, expected in ((None, []), (padding, ["attention_h64_cached"] * 2)):
        with torch.no_grad():
            cache = model(ids[:, :8]).past_key_values
            launches.clear()
            model(ids[:, 8:], attention_mask=mask, past_key_values=cache)
        assert launches == expected


def test_the_summary_says_why_not(torch, release, tmp_path):
    library, (model, _) = with_slower_decoding(release, tmp_path, 0.4), tiny_model(torch)
    printed = str(gemmery.accelerate(model, library))
    assert "runs M = 2 and more" in printed
    assert "attention_h64_cached was slower (0.40x)" in printed
    model.set_attn_implementation("eager")
    assert "is eager, and not sdpa" in str(gemmery.accelerate(model, library))
    narrow, _ = tiny_model(torch, hidden=144)
    assert "heads are 36 wide" in str(gemmery.accelerate(narrow, library))


def test_a_saved_model_attends_in_a_new_process(torch, library, tmp_path):
    model, ids = tiny_model(torch)
    gemmery.accelerate(model, library, everywhere=True)
    with torch.no_grad():
        torch.save((model, ids, model(ids)[0]), tmp_path / "model.pt")
    program = (
        "import sys, torch; model, ids, y = torch.load(sys.argv[1], weights_only=False)\n"
        "with torch.no_grad(), torch.nn.attention.sdpa_kernel([]):\n"  # PyTorch's own would fail.
        "    print(torch.equal(model(ids)[0], y))"
    )
    printed = output_of(sys.executable, "-c", program, tmp_path / "model.pt", cwd=ROOT / "python")
    assert printed.strip() == "True"


def test_a_module_compiles_with_no_graph_break(torch, library, launches):
    model, _ = tiny_model(torch)
    gemmery.accelerate(model, library, everywhere=True)
    attention = model.layers[0].self_attn
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager", dynamic=True)
    for tokens in (5, 7, 1):
        x = torch.randn(2, tokens, 256).bfloat16()
        rotation = model.rotary_emb(x, torch.arange(tokens)[None])
        with torch.no_grad():
            assert torch.equal(compiled(x, rotation, None)[0], attention(x, rotation, None)[0])
    assert len(launches) == 6


def test_a_gradient_is_refused(torch, library):
    x = torch.ones(1, 4, 2, 64, dtype=torch.bfloat16, requires_grad=True)
    with pytest.raises(gemmery.OperandError, match=r"grad: .* call attention under torch.no_grad"):
        library.attention(x, x, x)


def test_the_c_example(device_release, tmp_path):
    [library], program = device_release.glob("lib/*.so"), tmp_path / "attend"
    source, runpath = ROOT / "examples/c/attend.c", f"-Wl,-rpath,{library.parent}"
    output_of("gcc", source, f"-I{device_release}/include", library, runpath, "-o", program)
    assert "0x3f80 and 0x4000" in output_of(program)
