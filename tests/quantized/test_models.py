"""Tensors that the real compressed-tensors library packed, and models that hold such tensors."""

import copy
import io

import pytest

import gemmery
from checkpoint_layouts import awq, gptq, random_layer
from tiny_configs import tiny_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.needs("torch", "transformers", "compressed_tensors"),
    pytest.mark.xdist_group("quantized"),
]


def calibrate(torch, model, weights):
    """Gives the model's layers the library's scales, and returns it dequantised to fp32."""
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    dense = copy.deepcopy(model).float()
    scheme = q.QuantizationScheme(targets=["Linear"], weights=weights)
    config = q.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    q.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            weight, overall = layer.weight.detach(), None
            if hasattr(layer, "weight_global_scale"):
                overall = layer.weight_global_scale.data = generate_gparam(
                    weight.min(), weight.max()
                )
            groups = weight.reshape(*layer.weight_scale.view(len(layer.weight_scale), -1).shape, -1)
            scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), weights, overall)
            layer.weight_scale.data = scale.to(weight.dtype).view_as(layer.weight_scale)
            layer.weight_zero_point.data = zero.view_as(layer.weight_zero_point)
            scale, zero = layer.weight_scale, layer.weight_zero_point
            codes = q.quantize(weight, scale, zero, weights, global_scale=overall).float()
            exact = q.dequantize(codes, scale.float(), zero, weights, global_scale=overall)
            dense.get_submodule(name).weight.data = exact.detach()
    return dense


def compress(model):
    from compressed_tensors import ModelCompressor

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def weights_of(preset, **changes):
    from compressed_tensors.quantization import preset_name_to_scheme

    weights = preset_name_to_scheme(preset, ["Linear"]).weights
    return type(weights)(**weights.model_dump() | changes)


def tiny_model(torch, kind="llama"):
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(kind, 128, 256))
    return model.bfloat16().eval(), torch.randint(1, 64, (2, 5))


def assert_close(found, expected, share=0.02):
    assert (found.float() - expected.float()).norm() < share * expected.float().norm()


@pytest.mark.parametrize(
    ("preset", "changes", "format"),
    [
        ("W4A16", {}, "int4_g128"),
        ("W4A16_ASYM", {"group_size": 32}, "int4_g32"),
        ("W4A16_ASYM", {"group_size": None, "strategy": "channel"}, "int4_g128"),
        ("W8A16", {"group_size": None, "strategy": "channel"}, "int8"),
        ("FP8_DYNAMIC", {}, "fp8"),
        ("MXFP4A16", {}, "mxfp4"),
        ("NVFP4A16", {}, "nvfp4"),
    ],
)
def test_what_the_library_packed(torch, library, preset, changes, format):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 76)).bfloat16()
    weights = weights_of(preset, **changes)
    dense, identity = calibrate(torch, model, weights), torch.eye(256).bfloat16()
    config = compress(model).quantization_config.model_dump()
    packed = library.pack_weight(model[0].state_dict(), **config)
    assert packed.format == format
    found = library.linear(identity, packed).T.float()
    torch.testing.assert_close(found, dense[0].weight, rtol=2**-8, atol=0)
    gemmery.accelerate(model, library)
    assert_close(model(identity), dense(identity.float()))


def test_from_a_pretrained_models_folder_to_text(torch, library, launches, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    source = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    for owner, layer in list(source.named_modules()):
        if type(layer).__name__ == "Conv1D":  # The library packs only nn.Linear.
            linear = torch.nn.Linear(*layer.weight.shape)
            linear.weight.data, linear.bias = layer.weight.data.T.contiguous(), layer.bias
            source.set_submodule(owner, linear)
    dense = calibrate(torch, source, weights_of("W4A16_ASYM", group_size=32))
    compressor = compress(source)
    source.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    model = gemmery.load_checkpoint(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(name)
    text = (
        "Europe has many old cities. Rome is the capital of Italy, and Madrid that of Spain. "
        "Berlin lies on the Spree, and Vienna on the Danube. The capital of France is"
    )
    inputs = tokenizer(text, return_tensors="pt")
    with pytest.raises(gemmery.LoadError, match="runs only after"):
        model(**inputs)
    summary = gemmery.accelerate(model, library)
    assert summary.left_to_pytorch == ("lm_head",)
    with torch.no_grad():
        ours, truth = model(**inputs).logits, dense(**inputs).logits
        for parameter in dense.parameters():
            parameter.data = parameter.bfloat16()
        theirs = dense(**inputs).logits
    assert launches == ["quantized_int4_g32_linear"] * 4 * 6
    # Any bf16 model drifts, and by very different amounts from one token to the next. So the
    # measure is PyTorch's own drift at the median token, and the weights are compared exactly.
    drifts = [(logits - truth).norm(dim=-1).median() for logits in (ours, theirs)]
    assert drifts[0] < 1.5 * drifts[1]
    for owner, layer in model.named_modules():
        if hasattr(layer, "packed_weight"):
            weight = library.linear(torch.eye(layer.in_features).bfloat16(), layer.weight).T
            assert torch.equal(weight, dense.get_submodule(owner).weight), owner
    generated = model.generate(**inputs, max_new_tokens=4)[0]
    assert tokenizer.decode(generated).startswith(text + " ")
    assert truth[0, -1].argmax() in ours[0, -1].topk(2).indices
    assert generated[-4] == ours[0, -1].argmax()


def test_a_model_that_transformers_loaded(torch, library, launches, tmp_path):
    from transformers import AutoModelForCausalLM

    source, ids = tiny_model(torch)
    dense = calibrate(torch, source, weights_of("W4A16"))
    compressor = compress(source)
    source.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    summary = gemmery.accelerate(model, library)
    assert_close(found := model(ids).logits, dense(ids).logits)
    assert launches == ["quantized_int4_g128_linear"] * 7
    model.save_pretrained(tmp_path / "packed")
    gemmery.accelerate(loaded := gemmery.load_checkpoint(tmp_path / "packed"), library)
    assert torch.equal(loaded(ids).logits, found)
    summary.undo()
    assert_close(model(ids).logits, dense(ids).logits)


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("W4A16", {}),
        ("W4A16_ASYM", {"group_size": 32}),
        ("W8A16", {"group_size": None, "strategy": "channel"}),
        ("FP8_DYNAMIC", {}),
        ("MXFP4A16", {}),
        ("NVFP4A16", {}),
    ],
)
def test_a_checkpoint_that_is_not_compressed(torch, library, tmp_path, preset, changes):
    source, _ = tiny_model(torch)
    weights = weights_of(preset, **changes)
    dense = calibrate(torch, source, weights)
    group = {"targets": ["Linear"], "weights": weights.model_dump(mode="json")}
    source.config.quantization_config = {
        "quant_method": "compressed-tensors", "format": "dense", "quantization_status": "frozen",
        "config_groups": {"all": group}, "ignore": ["lm_head"],
        "sparsity_config": {"format": "dense"},
    }  # fmt: skip
    source.save_pretrained(tmp_path)
    gemmery.accelerate(model := gemmery.load_checkpoint(tmp_path), library)
    for name, layer in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(layer, torch.nn.Linear):
            expected = dense.get_submodule(name).weight
            torch.testing.assert_close(layer.weight.float(), expected, rtol=2**-8, atol=0)


def test_a_cast_before_packing_keeps_the_codes(torch, library, tmp_path):
    source, ids = tiny_model(torch)
    dense = calibrate(torch, source, weights_of("FP8_DYNAMIC"))
    compressor = compress(source)
    source.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    model = gemmery.load_checkpoint(tmp_path, dtype=torch.float16).bfloat16()
    assert model.state_dict()["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn
    gemmery.accelerate(model, library)
    assert_close(model(ids).logits, dense(ids).logits)


@pytest.mark.parametrize("write", [gptq, awq])
def test_layers_that_hold_gptq_or_awq_tensors(torch, library, write):
    def holder(seed):
        *parts, weight = random_layer(64, 64, 32, seed)
        layer = torch.nn.Module()
        for name, array in write(*parts).items():
            layer.register_buffer(name, torch.from_numpy(array.copy()))
        layer.register_buffer("bias", torch.ones(64).bfloat16())
        layer.register_buffer("wf_unsqueeze_zero", torch.arange(8), persistent=False)
        return layer, torch.from_numpy(weight)

    (first, w1), (second, w2) = holder(0), holder(1)
    model, x = torch.nn.Sequential(first, second), torch.randn(3, 64).bfloat16()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(gemmery.UnsupportedError, match=r"bits: it is 3.* \(in 0\)"):
        gemmery.accelerate(model, library, quantization_config={"bits": 3})
    summary = gemmery.accelerate(model, library, quantization_config={"bits": 4})
    assert_close(model(x), (x.double() @ w1.T + 1) @ w2.T + 1)
    assert set(model[0].state_dict()) == {"packed_weight", "bias"}
    summary.undo()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "origin",
    ["gptqmodel.nn_modules.qlinear.exllamav2", "auto_gptq.nn_modules.qlinear.qlinear_exllamav2"],
)
def test_a_layer_whose_kernel_shuffles_its_codes_is_refused(torch, library, origin):
    layer = type("QuantLinear", (torch.nn.Module,), {"__module__": origin})()
    for name, array in gptq(*random_layer(64, 64, 32)[:3]).items():
        layer.register_buffer(name, torch.from_numpy(array))
    with pytest.raises(gemmery.UnsupportedError, match="exllamav2 may have rearranged"):
        gemmery.accelerate(layer, library)


@pytest.mark.parametrize("kind", ["llama", "phi3", "gpt2"])
def test_rounding_a_model_and_undoing_it(torch, library, launches, kind):
    model, ids = tiny_model(torch, kind)
    with torch.no_grad():
        expected = model(ids).logits
        summary = gemmery.accelerate(model, library, quantize="int4_g32")
        found = model(ids).logits
        assert_close(found, expected, 0.2)
        assert "not rounded since it is the output layer" in str(summary)
        assert ("quantized_int4_g32_gated" in launches) == (kind != "gpt2")
        torch.save(model, saved := io.BytesIO())
        loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
        assert torch.equal(loaded(ids).logits, found)
        summary.undo()
        assert torch.equal(model(ids).logits, expected)


def test_adapters_and_weights_that_a_block_reads_are_not_rounded(torch, library):
    nn = torch.nn
    adapted = nn.ModuleDict({"base": nn.Linear(64, 64), "lora_A": nn.Linear(64, 8)})
    adapted.adapter_layer_names = ("lora_A",)
    encoder = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
    model, x = nn.ModuleList([adapted, encoder]).bfloat16().eval(), torch.ones(1, 3, 64).bfloat16()
    with torch.no_grad():
        expected = encoder(x)
        summary = gemmery.accelerate(model, library, quantize="int8")
        assert torch.equal(encoder(x), expected)
    assert summary.accelerated == ("0.base",)
    assert "not rounded since it is an adapter" in str(summary)


def test_compiled_and_differentiated(torch, library, launches):
    mlp = tiny_model(torch)[0].model.layers[0].mlp
    dense, x = copy.deepcopy(mlp), torch.randn(5, 128).bfloat16().requires_grad_()
    gemmery.accelerate(mlp, library, quantize="int8")
    assert_close(
        *(torch.autograd.grad(each(x).square().sum(), x)[0] for each in (mlp, dense)), 0.04
    )
    gemmery.accelerate(dense, library, quantize="int4_g32")
    with torch.no_grad():
        launches.clear()
        assert torch.equal(torch.compile(dense, fullgraph=True, backend="aot_eager")(x), dense(x))
    assert launches == ["quantized_int4_g32_gated", "quantized_int4_g32_linear"] * 2
