"""GPTQ's desc_act and fp8 with a scale for each block, on the cpu and on Hopper."""

import copy
import pickle

import numpy as np
import pytest

import gemmery
from checkpoint_layouts import gptq, random_layer
from gemmery.runtime.dtypes import numpy_type
from layer_sweeps import normal, wide
from support import Project
from tiny_configs import tiny_config

pytestmark = pytest.mark.xdist_group("quantized")


@pytest.fixture(scope="module")
def on_hopper(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("hopper"), "sm_90a")
    spaces = [
        {"family": "hopper_quantized", "tile_m": 64, "tile_n": 256},
        {"family": "hopper_quantized_gemv", "tile_m": 16},
    ]
    variants = [{"weights": ["int4_g32", "fp8_g128"], "layer": ["linear", "gated"]}]
    project.write_sweep(*spaces, variant=variants, problems="8x256x2048")
    project.scons("package", "-j8")
    return gemmery.load(project.path("s/release"))


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def release(request):
    """A release, and the device that it is for."""
    return request.getfixturevalue(
        "library" if request.param == "cpu" else "on_hopper"
    ), request.param


def reordered(n, k, seed=0, order_seed=0, group=32):
    """A layer as GPTQ writes it under desc_act, and the weight that it stands for."""
    codes, zeros, scales, _ = random_layer(n, k, group, seed)
    g_idx = (np.random.default_rng(order_seed).permutation(k) // group).astype(np.int32)
    weight = (codes - zeros[:, g_idx]) * scales[:, g_idx].astype(np.float64)
    return gptq(codes, zeros, scales) | {"g_idx": g_idx}, weight


def in_blocks(torch, n, k, block, seed=0):
    torch.manual_seed(seed)
    scales = 10 ** (torch.rand(-(-n // block[0]), -(-k // block[1])) - 4.3)
    return (torch.randn(n, k) * 100).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def by_transformers(weight, scales):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(weight, scales, scales.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("group", [32, 128, 256])
def test_every_reordered_weight_is_the_checkpoints(library, group):
    tensors, weight = reordered(72, 768, group=group)
    packed = library.pack_weight(tensors, "gptq", desc_act=True)
    rebuilt = gemmery.PackedWeight(packed.array.copy(), packed.format, packed.shape)
    found = library.linear(np.eye(768, dtype=numpy_type("bf16")), rebuilt).T
    assert np.array_equal(found, weight.astype(np.float32).astype(found.dtype))


@pytest.mark.slow
def test_a_gate_and_an_up_may_differ_in_their_order(library):
    x = normal((2, 3, 96), 0)
    (merged, both), (up, other) = reordered(128, 96), reordered(128, 96, 1, order_seed=1)
    merged, up = (library.pack_weight(each, "gptq") for each in (merged, up))
    gate = np.maximum(wide(x) @ both.T, 0)
    found = library.gated_linear(x, merged, activation="relu")
    np.testing.assert_allclose(
        wide(found), gate[..., :64] * (wide(x) @ both[64:].T), rtol=2**-8, atol=1e-5
    )
    out = np.empty((2, 3, 128), x.dtype)
    assert library.gated_linear(x, merged, up, "relu", out=out) is out
    np.testing.assert_allclose(wide(out), gate * (wide(x) @ other.T), rtol=2**-6, atol=1e-5)
    with pytest.raises(gemmery.OperandError, match="x needs K = 96"):
        library.linear(normal((3, 128), 0), up)


@pytest.mark.needs("torch", "transformers")
@pytest.mark.parametrize("block", [(128, 128), (64, 256)])
def test_every_block_is_what_transformers_dequantises(torch, release, block):
    library, device = release
    weight, scales = in_blocks(torch, 384, 512, block)
    expected, identity = by_transformers(weight, scales), torch.eye(512, device=device).bfloat16()
    # The last blocks are cut short, as DeepSeek's are.
    for n, k in ((384, 512), (330, 392)):
        tensors = {"weight": weight[:n, :k], "weight_scale_inv": scales}
        packed = library.pack_weight(tensors, quant_method="fp8", weight_block_size=block)
        for rows in (16, k):
            found = library.linear(identity[k - rows : k, :k], packed.to(device)).T.float().cpu()
            torch.testing.assert_close(found, expected[:n, k - rows : k], rtol=1.01 / 256, atol=0)


@pytest.mark.slow
@pytest.mark.needs("torch", "compressed_tensors")
@pytest.mark.parametrize("block", [[128, 128], [1, 32], [32, 64]])
def test_every_block_is_what_compressed_tensors_dequantises(torch, library, block):
    from compressed_tensors.quantization import QuantizationArgs, dequantize

    weight, scales = in_blocks(torch, 256, 256, block)
    weights = QuantizationArgs(num_bits=8, type="float", strategy="block", block_structure=block)
    expected = dequantize(weight, scales, args=weights).bfloat16()
    config = {"quant_method": "compressed-tensors", "config_groups": {"": {"weights": weights}}}
    for stored in (weight, dequantize(weight, scales, args=weights)):
        packed = library.pack_weight({"weight": stored, "weight_scale": scales}, **config)
        assert torch.equal(library.linear(torch.eye(256).bfloat16(), packed).T, expected)


@pytest.mark.needs("torch", "transformers")
@pytest.mark.parametrize("method", ["one order", "many orders", "blocks"])
def test_a_checkpoint_loads_runs_and_is_saved(torch, release, launches, tmp_path, method):
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    library, device = release
    dense = AutoModelForCausalLM.from_config(tiny_config("qwen2", 256, 384)).eval()
    tensors = {key: tensor.clone() for key, tensor in dense.state_dict().items()}
    for seed, (owner, layer) in enumerate(dense.model.layers.named_modules(prefix="model.layers")):
        if isinstance(layer, torch.nn.Linear):
            shape = tensors.pop(f"{owner}.weight").shape
            if method == "blocks":
                weight, scales = in_blocks(torch, *shape, (128, 128), seed)
                stored = {"weight": weight, "weight_scale_inv": scales}
                layer.weight.data = by_transformers(weight, scales)
            else:
                stored, weight = reordered(*shape, seed, seed * (method == "many orders"))
                layer.weight.data = torch.from_numpy(weight).float()
            tensors |= {
                f"{owner}.{name}": torch.as_tensor(x).contiguous() for name, x in stored.items()
            }
    config = copy.deepcopy(dense.config)
    config.quantization_config = (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        if method == "blocks"
        else {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    )
    config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")

    model, ids = gemmery.load_checkpoint(tmp_path, device=device), torch.arange(1, 9)[None]
    gemmery.accelerate(model, library)
    model.save_pretrained(tmp_path / "packed")
    saved = gemmery.load_checkpoint(tmp_path / "packed", device=device)
    gemmery.accelerate(saved, library)
    with torch.no_grad():
        expected, found = dense(ids).logits, model(ids.to(device)).logits
        assert (found.float().cpu() - expected).norm() < 0.03 * expected.norm()
        assert len(launches) == {"one order": 4, "many orders": 7, "blocks": 4}[method]
        others = [model, saved, pickle.loads(pickle.dumps(model))]
        assert all(torch.equal(each(ids.to(device)).logits, found) for each in others)
        if method == "one order":
            torch.compiler.reset()
            backend = "inductor" if device == "cuda" else "aot_eager"
            compiled = torch.compile(model, fullgraph=True, backend=backend)
            logits = compiled(ids.to(device), use_cache=False).logits
            assert (logits - found).norm() < 0.03 * found.norm()
