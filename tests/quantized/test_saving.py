"""A model with packed layers is saved, loaded, read and offloaded as a dense one is."""

import copy
import io
import pickle
import pickletools

import pytest

import gemmery
from tiny_configs import tiny_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.needs("torch", "transformers"),
    pytest.mark.xdist_group("quantized"),
]


@pytest.fixture
def make(torch):
    from transformers import AutoModelForCausalLM

    def model(kind="llama", **changes):
        torch.manual_seed(0)
        config = tiny_config(kind, 64, 128, **changes)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    return model


@pytest.fixture
def logits(torch):
    return torch.no_grad()(lambda model: model(torch.arange(1, 9)[None]).logits)


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        ("llama", "fp8"),
        ("gpt2", "int4_g32"),
        ("qwen2", "nvfp4"),
        ("mixtral", "int8"),
        ("mamba", "int8"),
    ],
)
def test_a_round_trip(torch, library, make, logits, tmp_path, kind, format):
    from transformers import AutoModelForCausalLM

    model = make(kind, tie_word_embeddings=True)
    summary = gemmery.accelerate(model, library, quantize=format)
    expected = logits(model)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    for load in (gemmery.load_checkpoint, AutoModelForCausalLM.from_pretrained):
        loaded = load(tmp_path)
        with pytest.raises(gemmery.LoadError, match="runs only after"):
            logits(loaded)
        gemmery.accelerate(loaded, library)
        loaded.save_pretrained(tmp_path, max_shard_size="20KB")
        assert torch.equal(logits(loaded), expected)
    summary.undo()
    model.save_pretrained(tmp_path / "dense")
    dense = AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    assert torch.equal(logits(dense), logits(model))


def test_transformers_alone_refuses_a_packed_folder(library, make, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM
    from transformers.quantizers import auto

    gemmery.accelerate((model := make()).model.layers[0].mlp, library, quantize="int8")
    copy.deepcopy(model).save_pretrained(tmp_path)
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "gemmery", raising=False)
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_folder_that_does_not_name_its_formats(torch, library, make, logits, tmp_path):
    from safetensors.torch import save_file

    def saved(format):
        gemmery.accelerate(model := make(), library, quantize=format)
        model.config.save_pretrained(tmp_path)
        save_file(model.state_dict(), tmp_path / "model.safetensors")
        return logits(model)

    expected = saved("mxfp4")
    gemmery.accelerate(loaded := gemmery.load_checkpoint(tmp_path), library)
    assert torch.equal(logits(loaded), expected)
    saved("int8")  # fp8 has the same size.
    with pytest.raises(gemmery.LoadError, match="weight is missing, which names the format"):
        gemmery.load_checkpoint(tmp_path)


def test_an_earlier_models_file_is_not_taken_for_the_shards(library, make, tmp_path):
    (model := make()).save_pretrained(tmp_path)
    gemmery.accelerate(model, library, quantize="int8")
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    with pytest.raises(gemmery.LoadError, match=r"model.safetensors has no packed_weight"):
        gemmery.load_checkpoint(tmp_path)


def test_the_dense_origin_is_not_replaced(library, make, tmp_path):
    from transformers import AutoModelForCausalLM

    make().save_pretrained(tmp_path / "dense")
    (tmp_path / "link").symlink_to("dense")
    files = {file: file.read_bytes() for file in (tmp_path / "dense").iterdir()}
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    gemmery.accelerate(model, library, quantize="int8")
    with pytest.raises(gemmery.OperandError, match="that this model came from"):
        model.save_pretrained(save_directory=tmp_path / "link")
    assert files == {file: file.read_bytes() for file in (tmp_path / "dense").iterdir()}


def test_layers_in_fp32_stay_and_are_saved_so(torch, library, tmp_path):
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=64, d_model=128, d_kv=64, d_ff=128, num_layers=1, num_heads=2)
    T5ForConditionalGeneration(config).save_pretrained(tmp_path / "dense")
    model = T5ForConditionalGeneration.from_pretrained(tmp_path / "dense", dtype=torch.float16)
    summary = gemmery.accelerate(model, library, quantize="int4_g128")
    assert "not rounded since it is float32" in str(summary)
    model.save_pretrained(tmp_path / "packed")
    gemmery.accelerate(loaded := gemmery.load_checkpoint(tmp_path / "packed"), library)
    block, ids = loaded.encoder.block[0].layer[1].DenseReluDense, torch.arange(1, 9)[None]
    assert (block.wi.weight.dtype, block.wo.weight.dtype) == (torch.float16, torch.float32)
    assert torch.equal(*(each(ids, decoder_input_ids=ids).logits for each in (model, loaded)))
    with pytest.warns(UserWarning, match="no layer is rounded"):
        gemmery.accelerate(torch.nn.Linear(64, 64), library, quantize="int8")


def test_a_packed_weight_reads_as_a_dense_one(torch, library):
    layer, x = torch.nn.Linear(128, 64, bias=False).bfloat16(), torch.randn(3, 128).bfloat16()
    dense = layer.weight.detach()
    gemmery.accelerate(layer, library, quantize="int8")
    weight = layer.weight
    assert (weight.dtype, weight.device, weight.shape) == (dense.dtype, dense.device, dense.shape)
    assert (weight - dense).norm() < 0.01 * dense.norm()
    assert torch.equal(library.linear(x, weight), layer(x))
    torch.testing.assert_close(x @ weight.T, layer(x), atol=0.02, rtol=0.02)
    for write in (weight.zero_, weight[0].zero_, lambda: torch.neg(dense, out=weight)):
        with pytest.raises(gemmery.UnsupportedError, match="read-only"):
            write()

    def call(x):
        return layer(x.to(layer.weight.dtype))

    assert torch.equal(
        torch.compile(call, fullgraph=True, backend="aot_eager")(x.float()), layer(x)
    )
    assert layer.half().weight.dtype == torch.float16


def test_a_state_dict_of_another_format_is_refused(torch, library):
    layers = {format: torch.nn.Linear(64, 64).bfloat16() for format in ("int8", "fp8")}
    for format, layer in layers.items():
        gemmery.accelerate(layer, library, quantize=format)
    torch.save(layers["int8"].state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()))
    with pytest.raises(gemmery.OperandError, match="is int8, and the layer is fp8"):
        layers["fp8"].load_state_dict(state)
    layers["int8"].load_state_dict(dict(state))


def test_a_pickle_holds_only_stable_names(torch, library):
    gemmery.accelerate(layer := torch.nn.Linear(64, 64).bfloat16(), library, quantize="int8")
    words = {argument for _, argument, _ in pickletools.genops(pickle.dumps(layer))}
    modules = {word for word in words if str(word).startswith("gemmery.")}
    assert modules <= {"gemmery.pickles"}


def test_offloading(torch, library, make, logits, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    from transformers import AutoModelForCausalLM

    (model := make("qwen2")).save_pretrained(tmp_path / "dense")
    places = dict.fromkeys(
        ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu"
    )
    offloaded = {
        "device_map": places | {"model.layers": "disk"},
        "offload_folder": tmp_path / "off",
    }
    dense = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", **offloaded)
    with pytest.raises(gemmery.UnsupportedError, match="offload: a layer whose tensors are"):
        gemmery.accelerate(dense, library, quantize="int8")
    assert torch.equal(logits(dense), before := logits(model))

    summary = gemmery.accelerate(model, library, quantize="int8")
    expected = logits(model)
    model.save_pretrained(tmp_path / "packed")
    gemmery.load_checkpoint(tmp_path / "packed")  # This registers the quantizer.
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "packed", **offloaded)
    gemmery.accelerate(loaded, library)
    assert torch.equal(logits(loaded), expected)
    accelerate.cpu_offload(model, "cpu")
    with pytest.raises(gemmery.UnsupportedError, match="cannot be undone"):
        summary.undo()
    with pytest.raises(gemmery.OperandError, match="is offloaded, so the model cannot be saved"):
        model.save_pretrained(tmp_path / "packed")
    assert torch.equal(logits(model), expected)
    accelerate.hooks.remove_hook_from_submodules(model)
    summary.undo()
    assert torch.equal(logits(model), before)


def test_a_device_maps_hook_outlives_packing(torch, library):
    hooks = pytest.importorskip("accelerate.hooks")

    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    layer, x = torch.nn.Linear(64, 64).bfloat16(), torch.randn(3, 64).bfloat16()
    expected = hooks.add_hook_to_module(layer, Doubling())(x)
    summary = gemmery.accelerate(layer, library, quantize="int8")
    assert "packed_weight" in layer.state_dict()
    assert (layer(x) - expected).norm() < 0.02 * expected.norm()
    summary.undo()
    assert torch.equal(layer(x), expected)
