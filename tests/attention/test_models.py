"""Accelerated Hugging Face models against fp32, with padding, caches and torch.compile."""

import copy
import inspect

import pytest
import yaml

import gemmery
from tiny_configs import tiny_config

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.needs("torch", "transformers"),
    pytest.mark.xdist_group("attention"),
]

on_the_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)

LAYERS, PROMPT, NEW = 2, 11, 4
MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": 6},
    "phi3": {"sliding_window": 6},
    "gemma2": MIXED | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "gemma3_text": MIXED | {"query_pre_attn_scalar": 64},
    "gpt_oss": MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2},
}


@pytest.fixture
def models(torch, device, device_release):
    """Makes an accelerated model, its fp32 original with eager attention, and the summary."""
    import transformers

    def make(kind):
        torch.manual_seed(0)
        torch.compiler.reset()
        settings = (
            {"head_dim": 32, "eos_token_id": None} | DECODERS[kind] if kind in DECODERS else {}
        )
        config = tiny_config(
            kind, 128, 64, num_hidden_layers=LAYERS, num_attention_heads=4, initializer_range=0.08,
            **settings,
        )  # fmt: skip
        maker = transformers.AutoModelForCausalLM if kind in DECODERS else transformers.AutoModel
        model = maker.from_config(config).bfloat16().eval().to(device)
        for name, parameter in model.named_parameters():
            if name.endswith("sinks"):
                parameter.data.normal_(1, 1)
        exact = copy.deepcopy(model).float()
        exact.set_attn_implementation("eager")
        summary = gemmery.accelerate(model, gemmery.load(device_release), everywhere=True)
        return model, exact, summary

    with torch.no_grad():
        yield make


def batch(torch, device, side="left"):
    ids = torch.randint(1, 64, (3, PROMPT), device=device)
    mask = (torch.arange(PROMPT) >= torch.tensor([[0], [3], [9]])).long().to(device)
    return ids, mask if side == "left" else mask.flip(1)


def assert_close(found, expected):
    """Each token is held to the bound, since a mask's fault may touch only a few."""
    errors = (found.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < 0.04


def compiled(torch, function, device, **settings):
    backend = "inductor" if device == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend, **settings)


def check_generation(torch, model, exact, device, hidden=(), **settings):
    ids, mask = batch(torch, device)
    mask[0, list(hidden)] = 0
    made = model.generate(
        ids, attention_mask=mask, max_new_tokens=NEW, do_sample=False, output_logits=True,
        return_dict_in_generate=True, **settings,
    )  # fmt: skip
    mask = torch.nn.functional.pad(mask, (0, NEW - 1), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = exact(made.sequences[:, :-1], mask, positions).logits[:, -NEW:]
    assert_close(torch.stack(made.logits, dim=1), expected)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", DECODERS)
def test_a_left_padded_batch_generates(torch, models, device, launches, kind, cache):
    model, exact, summary = models(kind)
    check_generation(torch, model, exact, device, cache_implementation=cache, disable_compile=True)
    assert len(launches) == LAYERS * NEW
    assert not summary.declined


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", DECODERS)
@on_the_cpu
def test_a_compiled_model_generates(torch, models, device, launches, kind, cache):
    model, exact, _ = models(kind)
    model.forward = compiled(torch, model.forward, device)
    check_generation(torch, model, exact, device, cache_implementation=cache, disable_compile=True)
    assert len(launches) == LAYERS * NEW


@pytest.fixture
def readings(monkeypatch):
    """The number of queries of each mask whose values are read."""
    from gemmery.models import masks

    seen, read = [], masks.read_mask
    monkeypatch.setattr(masks, "read_mask", lambda mask: seen.append(mask.shape[2]) or read(mask))
    return seen


def compiling_its_steps(backend="aot_eager"):
    from transformers import CompileConfig

    config = CompileConfig(True, backend=backend, mode=None)
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


@pytest.mark.parametrize("kind", [pytest.param("llama", marks=pytest.mark.slow), "gemma3_text"])
@on_the_cpu
def test_compiled_steps_read_no_mask(torch, models, device, launches, readings, kind):
    from torch._dynamo.backends.common import aot_autograd

    def counting(graph, _):
        searches.append(
            sum(node.target is torch.ops.aten.amin.default for node in graph.graph.nodes)
        )
        return graph

    searches, (model, exact, _) = [], models(kind)
    settings = compiling_its_steps(aot_autograd(fw_compiler=counting))
    with torch.inference_mode():
        check_generation(torch, model, exact, device, **settings)
    assert len(launches) == LAYERS * NEW
    assert set(readings) == {PROMPT}
    assert set(searches) == {1 if kind == "llama" else 2}  # one for each kind of mask


@on_the_cpu
def test_compiled_steps_notice_holes(torch, models, device, launches):
    model, exact, _ = models("llama")
    check_generation(torch, model, exact, device, hidden=range(2, 8), **compiling_its_steps())
    assert not launches


@pytest.mark.slow
@pytest.mark.parametrize("edit", ["none", "in place", "copy"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
@on_the_cpu
def test_steps_get_the_masks_that_transformers_makes(torch, models, device, kind, edit):
    """A subclass hides an old token from the third step on, as one that evicts keys would."""
    model, _, summary = models(kind)

    class Evicting(type(model)):
        def _update_model_kwargs_for_generation(self, *arguments, **named):
            updated = super()._update_model_kwargs_for_generation(*arguments, **named)
            if edit != "none" and (padding := updated["attention_mask"]).shape[1] == PROMPT + 3:
                updated["attention_mask"] = padding = padding.clone() if edit == "copy" else padding
                padding[1, -3] = 0
            return updated

    def masks_given():
        given.clear()
        with torch.inference_mode():
            model.generate(
                ids, attention_mask=mask, max_new_tokens=5, cache_implementation="static"
            )
        return [x for each in given for x in (each.values() if type(each) is dict else [each])]

    given, (ids, mask), model.__class__ = [], batch(torch, device), Evicting
    model.register_forward_pre_hook(
        lambda _, __, named: given.append(named["attention_mask"]), with_kwargs=True
    )
    ours = masks_given()
    summary.undo()
    for found, expected in zip(ours, masks_given(), strict=True):
        assert found.dtype == expected.dtype
        assert torch.equal(found, expected)
    told = [each._gemmery_bounds is True for each in ours if each.shape[2] == 1]
    assert told == [edit == "none" or 2 * step < len(told) for step in range(len(told))]


@pytest.mark.slow
@on_the_cpu
def test_an_unpadded_step_gets_the_mask_that_transformers_makes(torch, models, device):
    from transformers import StaticCache
    from transformers.masking_utils import create_masks_for_generate

    model, _, _ = models("llama")
    cache, keys = StaticCache(model.config, PROMPT + NEW), torch.zeros(3, 1, PROMPT, 32)
    cache.update(keys, keys, 0)
    names = inspect.signature(create_masks_for_generate).parameters  # Versions differ in these.
    named = dict(zip(names, (model.config, torch.empty(3, 1, 0), None, cache), strict=False))
    found = model.create_masks_for_generate(**named)
    assert found.sum() == 3 * (PROMPT + 1)
    assert found._gemmery_bounds is True
    assert found.is_contiguous()
    assert torch.equal(found, create_masks_for_generate(**named))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_generate_captures_its_own_graphs(torch, models, device, launches, readings):
    from transformers import CompileConfig

    model, exact, _ = models("llama")
    for _ in range(3):
        launches.clear()
        settings = {"cache_implementation": "static", "compile_config": CompileConfig(True)}
        check_generation(torch, model, exact, device, **settings)
        assert len(launches) >= LAYERS
    assert len(launches) < LAYERS * NEW  # The others were replayed.
    assert set(readings) == {PROMPT}


@pytest.mark.slow
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["bert", "mistral", "gpt_oss"])
def test_a_padded_batch(torch, models, device, launches, kind, side):
    model, exact, _ = models(kind)
    ids, mask = batch(torch, device, side)
    with torch.inference_mode():
        assert_close(model(ids, mask)[0][mask > 0], exact(ids, mask)[0][mask > 0])
    assert len(launches) == LAYERS


@pytest.mark.slow
def test_a_vision_transformer(torch, models, device, launches):
    model, exact, _ = models("vit")
    pixels = torch.randn(1, 3, 224, 224, device=device).bfloat16()
    assert_close(model(pixels)[0], exact(pixels.float())[0])
    assert launches == ["attention_h64"] * LAYERS


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        pytest.param("bert", "cpu", marks=pytest.mark.slow),
        pytest.param("bert", "cuda", marks=pytest.mark.gpu),
        ("gpt_oss", "cpu"),
    ],
    indirect=["device"],
)
def test_a_compiled_model_finds_holes_as_it_runs(torch, models, device, launches, kind):
    model, exact, _ = models(kind)
    forward, (ids, mask) = compiled(torch, model, device), batch(torch, device, "right")
    for has_holes in (False, True, False):
        launches.clear()
        mask[0, 2:8] = not has_holes
        assert_close(forward(ids, mask)[0][mask > 0], exact(ids, mask)[0][mask > 0])
        assert len(launches) == (0 if has_holes else LAYERS)


@pytest.mark.slow
def test_other_masks_go_to_pytorch(torch, models, device, launches):
    from transformers.masking_utils import create_causal_mask

    model, exact, summary = models("llama")
    ids, holes = batch(torch, device)[0][:1], torch.arange(PROMPT, device=device)[None] % 3 != 1
    embeddings = model.model.embed_tokens(ids)
    edited = create_causal_mask(model.config, embeddings, None, None, allow_is_causal_skip=False)
    model(ids, edited)
    assert len(launches) == LAYERS
    edited[..., :5] = True
    for named, reason in (
        ({"attention_mask": holes}, "has holes"),
        ({"attention_mask": edited}, "a prefix"),
        ({"attention_mask": edited.clone()}, "not one that transformers made"),
        ({"position_ids": torch.arange(PROMPT, device=device)[None] % 4}, "packed positions"),
    ):
        launches.clear()
        summary.declined.clear()
        exact.set_attn_implementation("sdpa")
        found, expected = (each(ids, use_cache=False, **named).logits for each in (model, exact))
        assert_close(found, expected)
        assert not launches
        assert reason in str(summary).splitlines()[-1]


@on_the_cpu
def test_a_mask_that_compiled_code_edits_goes_to_pytorch(torch, models, device, launches):
    from transformers.masking_utils import create_causal_mask

    def forward(model, ids, prefix):
        embeddings = model.model.embed_tokens(ids)
        mask = create_causal_mask(model.config, embeddings, None, None, allow_is_causal_skip=False)
        if prefix:
            mask[..., :prefix] = True
        return model(ids, mask).logits

    model, exact, _ = models("llama")
    exact.set_attn_implementation("sdpa")
    ids = batch(torch, device)[0][:1]
    for prefix in (0, 5):
        found = torch.compile(forward, fullgraph=True, backend="eager")(model, ids, prefix)
        assert_close(found, forward(exact, ids, prefix))
        assert len(launches) == LAYERS


@pytest.mark.parametrize("kind", ["bert", "gemma2"])
@on_the_cpu
def test_dynamic_shapes_compile_once(torch, models, device, launches, kind):
    model, exact, _ = models(kind)
    forward, (ids, mask) = compiled(torch, model, device, dynamic=True), batch(torch, device)
    for tokens, stance in ((11, "default"), (10, "fail_on_recompile")):
        given = ids[:, -tokens:].clone(), mask[:, -tokens:].clone()
        with torch.compiler.set_stance(stance):
            found = forward(*given, use_cache=False)[0]
        assert_close(found[given[1] > 0], exact(*given)[0][given[1] > 0])
    assert len(launches) == 2 * LAYERS


@pytest.mark.slow
@on_the_cpu
def test_a_recording_has_attention(torch, models, device, tmp_path):
    model, _, summary = models("gemma2")
    summary.undo()
    ids, mask = batch(torch, device)
    for _ in range(2):  # The second recording replaces the first.
        with gemmery.record(tmp_path / "model.yaml"):
            model.generate(ids, attention_mask=mask, max_new_tokens=NEW, do_sample=False)
    [sweep] = yaml.safe_load((tmp_path / "model.yaml").read_text())["also"]
    assert sweep["variant"] == [{"head_dim": 64, "cache": "contiguous"}]
    keys = ("q_len", "kv_len", "window_left", "softcap", "count")
    assert [tuple(map(problem.get, keys)) for problem in sweep["problems"]] == [
        (11, 11, 5, 1, 1), (11, 11, None, 1, 1), (1, 8, None, 1, 3), (1, 16, None, 1, 3),
    ]  # fmt: skip
