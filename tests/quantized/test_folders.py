"""A checkpoint's folder, as the quantisers leave it, is read whole or refused."""

import json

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

    def make(kind, write, also=(), **changes):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(tiny_config(kind, 64, 128, **changes))
        model.config.save_pretrained(tmp_path)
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
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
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
    for name in ("self_attn.k_scale", "self_attn.rotary_emb.inv_freq"):
        tensors[f"model.layers.0.{name}"] = torch.ones(1)
    save(tensors)
    assert_loads_as(dense)
    save(tensors | {"model.norm.bias": torch.ones(64)})
    with pytest.raises(gemmery.LoadError, match=r"model.norm.bias has no place in a LlamaRMSNorm"):
        gemmery.load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("name", "words"),
    [("W_q", "o_proj holds W_q, which are not"), ("weight", r"weight is \(2048, 1\), and the")],
)
def test_other_quantisers_layers_are_refused(torch, quantized, save, tmp_path, name, words):
    tensors = {key: x for key, x in quantized("llama", gptq)[1].items() if "o_proj" not in key}
    save(tensors | {f"model.layers.0.self_attn.o_proj.{name}": torch.ones(2048, 1).byte()})
    with pytest.raises(gemmery.LoadError, match=words):
        gemmery.load_checkpoint(tmp_path)


def test_experts_are_refused_by_name(torch, quantized, save, tmp_path):
    _, tensors = quantized("mixtral", gptq)
    tensors = {key: tensor for key, tensor in tensors.items() if "experts" not in key}
    save(tensors | {"model.layers.0.block_sparse_moe.experts.0.w1.qweight": torch.ones(8, 128)})
    with pytest.raises(gemmery.LoadError, match="quantises a mixture of experts"):
        gemmery.load_checkpoint(tmp_path)
