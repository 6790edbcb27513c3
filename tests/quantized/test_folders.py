"""A checkpoint's folder, as the quantisers leave it, is read whole or refused."""

import copy
import json
import pickle

import pytest

import gemmery
from checkpoint_layouts import awq, gptq, random_layer
from tiny_configs import tiny_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.needs("torch", "transformers"),
    pytest.mark.xdist_group("quantized"),
]


@pytest.fixture
def quantized(torch, tmp_path):
    """Writes a config. Gives a dense model, and the tensors of a checkpoint that equals it."""
    from transformers import AutoModelForCausalLM

    def make(kind, write, also=(), settings=None, **changes):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(tiny_config(kind, 64, 128, **changes))
        config = copy.deepcopy(model.config)
        if write in (gptq, awq):
            stated = {"quant_method": write.__name__, "bits": 4, "group_size": 32}
            config.quantization_config = stated | (settings or {})
        config.save_pretrained(tmp_path)
        tensors = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        for seed, (owner, layer) in enumerate(model.named_modules()):
            if isinstance(layer, torch.nn.Linear) and ("layers" in owner or owner in also):
                *parts, weight = random_layer(*tensors.pop(f"{owner}.weight").shape, 32, seed)
                layer.weight = torch.nn.Parameter(torch.from_numpy(weight).float())
                for name, array in write(*parts).items():
                    tensors[f"{owner}.{name}"] = torch.from_numpy(array.copy())
        return model.eval(), tensors

    return make


@pytest.fixture
def save(tmp_path):
    from safetensors.torch import save_file

    return lambda tensors, name="model": save_file(tensors, tmp_path / f"{name}.safetensors")


@pytest.fixture
def assert_loads_as(torch, library, tmp_path):
    def check(dense):
        model, ids = gemmery.load_checkpoint(tmp_path), torch.arange(1, 9)[None]
        gemmery.accelerate(model, library)
        with torch.no_grad():
            found, expected = model(ids).logits.float(), dense(ids).logits
        assert (found - expected).norm() < 0.03 * expected.norm()

    return check


def test_awq_divides_a_gelu_by_scales(torch, quantized, save, assert_loads_as):
    dense, tensors = quantized("gpt_neox", awq)
    scales = tensors["gpt_neox.layers.0.mlp.act.scales"] = torch.linspace(0.2, 3, 128)
    dense.gpt_neox.layers[0].mlp.dense_4h_to_h.weight.data /= scales
    save({key.replace("lm_head", "embed_out"): tensor for key, tensor in tensors.items()})
    assert_loads_as(dense)


def test_a_quantised_output_layer_is_not_tied(quantized, save, assert_loads_as):
    dense, tensors = quantized("llama", gptq, also=["lm_head"], tie_word_embeddings=True)
    save(tensors)
    assert_loads_as(dense)


def test_the_quantisers_own_config_file_is_read(quantized, save, assert_loads_as, tmp_path):
    dense, tensors = quantized("llama", lambda *parts: gptq(*parts, v2=True))
    save(tensors, "gptq_model-4bit-32g")
    settings = {"bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"}
    with pytest.raises(gemmery.OperandError, match="do not say whether they are gptq or gptq_v2"):
        assert_loads_as(dense)
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    assert_loads_as(dense)
    quantized("llama", gptq)
    with pytest.raises(gemmery.LoadError, match="disagree on whether the format is gptq_v2"):
        assert_loads_as(dense)


def test_only_the_models_own_files_are_read(quantized, save, assert_loads_as, tmp_path):
    dense, tensors = quantized("llama", gptq)
    save(tensors, "model-1")
    save({"model.norm.weight": -tensors["model.norm.weight"]}, "other")
    with pytest.raises(gemmery.LoadError, match=r"model.norm.weight is in .* and in another file"):
        gemmery.load_checkpoint(tmp_path)
    index = {"weight_map": dict.fromkeys(tensors, "model-1.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_loads_as(dense)
    (tmp_path / "model-1.safetensors").write_bytes(b"cut short")
    with pytest.raises(gemmery.LoadError, match=r"cannot read .*model-1"):
        gemmery.load_checkpoint(tmp_path)


@pytest.mark.parametrize("text", ['{"weight_map": {"a', "[]"])
@pytest.mark.parametrize("name", ["config", "quantize_config", "model.safetensors.index"])
def test_a_damaged_file_is_named(quantized, save, tmp_path, name, text):
    save(quantized("llama", gptq)[1], "model-1")
    (tmp_path / f"{name}.json").write_text(text)
    with pytest.raises(gemmery.LoadError, match=f"/{name}.json"):
        gemmery.load_checkpoint(tmp_path)


def test_an_unused_tensor_is_refused_if_it_matters(
    torch, quantized, save, assert_loads_as, tmp_path
):
    dense, tensors = quantized("llama", gptq)
    for name in ("k_scale", "k_proj.k_scale", "v_proj.v_scale", "rotary_emb.inv_freq"):
        tensors[f"model.layers.0.self_attn.{name}"] = torch.ones(1)
    tensors["model.layers.0.mlp.up_proj.bias"] = torch.zeros(128)
    tensors["vision_tower.proj.weight"] = torch.ones(1)
    save(tensors)
    assert_loads_as(dense)
    for name in ("mlp.up_proj.bias", "mlp.up_proj.input_rotation", "mlp.up_proj.turn.weight"):
        save(tensors | {f"model.layers.0.{name}": torch.ones(128)})
        with pytest.raises(gemmery.GemmeryError, match=name.rpartition("proj.")[2]):
            assert_loads_as(dense)
    save(tensors | {"model.norm.bias": torch.ones(64)})
    with pytest.raises(gemmery.LoadError, match=r"model.norm.bias has no place in a LlamaRMSNorm"):
        gemmery.load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("method", "scale", "idle"),
    [("modelopt", "weight_scale", "k_scale"), ("fp8", "weight_scale_inv", "activation_scale")],
)
def test_fp8_with_one_scale(torch, quantized, save, assert_loads_as, method, scale, idle):
    dense, tensors = quantized("llama", gptq, settings={"quant_method": method, "bits": None})
    tensors = {key: tensor for key, tensor in tensors.items() if "_proj" not in key}
    for name, layer in dense.named_modules():
        if name.endswith("_proj"):
            codes = tensors[f"{name}.weight"] = (layer.weight * 256).to(torch.float8_e4m3fn)
            tensors |= {f"{name}.{scale}": torch.tensor(1 / 256), f"{name}.{idle}": torch.ones(1)}
            layer.weight.data = codes.float() / 256
    save(tensors)
    assert_loads_as(dense)
    save({key: tensor for key, tensor in tensors.items() if f"o_proj.{scale}" not in key})
    with pytest.raises(gemmery.LoadError, match=r"o_proj.weight_scale is missing"):
        assert_loads_as(dense)


def test_each_missing_tensor_is_named(quantized, save, assert_loads_as):
    dense, tensors = quantized("qwen2", gptq, settings={"desc_act": True})
    layer = [key for key in tensors if "v_proj" in key]
    for missing in (*layer, "model.norm.weight", "lm_head.weight"):
        save({key: tensor for key, tensor in tensors.items() if key != missing})
        with pytest.raises(gemmery.GemmeryError, match=missing.rpartition("proj.")[2]):
            assert_loads_as(dense)


def test_a_layer_of_another_size_is_named(torch, quantized, save, assert_loads_as):
    dense, tensors = quantized("llama", gptq)
    for name, array in gptq(*random_layer(64, 64, 32)[:3]).items():
        tensors[f"model.layers.0.mlp.up_proj.{name}"] = torch.from_numpy(array.copy())
    save(tensors)
    with pytest.raises(gemmery.OperandError, match=r"qweight holds .*\(128, 64\).*up_proj"):
        assert_loads_as(dense)


def test_a_stored_head_is_kept_though_the_config_ties_it(torch, quantized, save, assert_loads_as):
    dense, tensors = quantized("llama", gptq, tie_word_embeddings=True)
    save({key: tensor for key, tensor in tensors.items() if key != "lm_head.weight"})
    assert_loads_as(dense)
    dense.lm_head.weight = torch.nn.Parameter(torch.randn(64, 64))
    save(tensors | {"lm_head.weight": dense.lm_head.weight.data})
    assert_loads_as(dense)


def test_names_without_the_base_models_prefix(quantized, save, assert_loads_as):
    dense, tensors = quantized("llama", gptq)
    save({key.removeprefix("model."): tensor for key, tensor in tensors.items()})
    assert_loads_as(dense)


def test_the_format_is_known_through_any_part(torch, library, quantized, save, tmp_path):
    v2 = {"checkpoint_format": "gptq_v2", "quant_method": "gptq", "bits": 4}
    dense, tensors = quantized("llama", lambda *parts: gptq(*parts, v2=True))
    (tmp_path / "quantize_config.json").write_text(json.dumps(v2))
    save(tensors)
    ids = torch.arange(1, 9)[None]
    for part in (torch.nn.Sequential, lambda model: model.model.layers):
        gemmery.accelerate(part(model := gemmery.load_checkpoint(tmp_path)), library)
        expected = dense(ids).logits
        assert (model(ids).logits - expected).norm() < 0.03 * expected.norm()


def test_other_calls_of_from_pretrained_are_as_they_were(quantized, save, tmp_path):
    from transformers.quantizers import auto

    save(quantized("llama", gptq)[1])
    model = gemmery.load_checkpoint(tmp_path)
    assert model.config.quantization_config["quant_method"] == "gptq"
    for method, quantizer in auto.AUTO_QUANTIZER_MAPPING.items():
        assert quantizer.__module__.startswith("gemmery") == (method == "gemmery")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method: it is bitsandbytes"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "its format is sparse-24-bitmask"),
    ],
)
def test_a_config_that_is_not_understood(quantized, save, tmp_path, settings, words):
    save(quantized("llama", gptq, settings=settings)[1])
    with pytest.raises(gemmery.UnsupportedError, match=words):
        gemmery.load_checkpoint(tmp_path)


def test_a_packed_checkpoint_saves_beside_its_origin(torch, library, quantized, save, tmp_path):
    _, tensors = quantized("gpt_neox", awq)
    tensors["gpt_neox.layers.0.mlp.act.scales"] = torch.linspace(0.2, 3, 128)
    save(tensors)
    model, ids = gemmery.load_checkpoint(tmp_path), torch.arange(1, 9)[None]
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    parts = {"none": torch.nn.Module(), "some": model.gpt_neox.layers[0].mlp, "all": model}
    for name, part in parts.items():
        gemmery.accelerate(part, library)
        with pytest.raises(gemmery.OperandError, match="that this model came from"):
            model.save_pretrained(tmp_path)
        model.save_pretrained(tmp_path / name)
    assert files == {file: file.read_bytes() for file in files}
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, model(ids).logits)
    for name in parts:
        gemmery.accelerate(loaded := gemmery.load_checkpoint(tmp_path / name), library)
        assert torch.equal(loaded(ids).logits, model(ids).logits)


def test_lora_attaches_before_or_after_packing(torch, library, quantized, save, tmp_path):
    peft = pytest.importorskip("peft")
    dense, tensors = quantized("llama", gptq)
    save(tensors)
    ids = torch.arange(1, 9)[None]

    def adapted(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
        for name, parameter in model.named_parameters():
            if "lora" in name:
                parameter.data = torch.linspace(-0.2, 0.2, parameter.numel()).view_as(parameter)
        return model

    expected = adapted(dense)(ids).logits
    gemmery.accelerate(before := adapted(gemmery.load_checkpoint(tmp_path)), library)
    gemmery.accelerate(after := gemmery.load_checkpoint(tmp_path), library)
    gemmery.accelerate(in_fp32 := gemmery.load_checkpoint(tmp_path), library)
    for model in (before, adapted(after), adapted(peft.prepare_model_for_kbit_training(in_fp32))):
        found = model(ids).logits
        assert (found - expected).norm() < 0.03 * expected.norm()
        found.float().square().sum().backward()
        assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
        for is_safe in (False, True):
            with pytest.raises(gemmery.UnsupportedError, match="cannot be merged"):
                model.merge_and_unload(safe_merge=is_safe)
        assert torch.equal(model(ids).logits, found)
        assert not torch.equal(model.unload()(ids).logits, found)


@pytest.mark.parametrize(
    ("name", "words"),
    [("W_q", "o_proj holds W_q, which are not"), ("weight", r"weight is \(2048, 1\), and the")],
)
def test_other_quantisers_layers_are_refused(torch, quantized, save, tmp_path, name, words):
    tensors = {key: x for key, x in quantized("llama", gptq)[1].items() if "o_proj" not in key}
    save(tensors | {f"model.layers.0.self_attn.o_proj.{name}": torch.ones(2048, 1).byte()})
    with pytest.raises(gemmery.LoadError, match=words):
        gemmery.load_checkpoint(tmp_path)


def test_incomplete_experts_are_refused_by_name(torch, quantized, save, tmp_path):
    _, tensors = quantized("mixtral", gptq)
    tensors = {key: tensor for key, tensor in tensors.items() if "experts" not in key}
    save(tensors | {"model.layers.0.block_sparse_moe.experts.0.w1.qweight": torch.ones(8, 128)})
    with pytest.raises(gemmery.LoadError, match=r"0\.w3 is missing"):
        gemmery.load_checkpoint(tmp_path)
