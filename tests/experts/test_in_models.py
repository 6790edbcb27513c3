"""transformers' mixtures of experts, accelerated, rounded and loaded, against fp32."""

import copy
import pickle

import numpy as np
import pytest
import yaml

import gemmery
from checkpoint_layouts import awq, gptq, random_layer
from support import Project
from tiny_configs import tiny_config

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.needs("torch", "transformers"),
    pytest.mark.xdist_group("experts"),
]
# Every expert is chosen, so that a rounding in the router cannot change the routes.
KINDS = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 64, "head_dim": 32},
    "mixtral": {"num_local_experts": 4},
    "olmoe": {"num_experts": 4, "eos_token_id": 1},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32, "swiglu_limit": 1.0},
    "deepseek_v3": {
        "n_routed_experts": 4, "moe_intermediate_size": 96, "first_k_dense_replace": 0,
        "n_group": 1, "topk_group": 1, "q_lora_rank": 32, "kv_lora_rank": 32,
        "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16,
    },
}  # fmt: skip
EXPERTS = "model.layers.0.mlp.experts"


def model_of(torch, kind, **changes):
    """An fp32 model whose weights are bf16 numbers, and whose experts decide its output."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = tiny_config(kind, 64, 64, **{"num_experts_per_tok": 4} | KINDS[kind] | changes)
    model = AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.get_submodule(EXPERTS).parameters():
        parameter.data.normal_(0, 0.15)
    return model.bfloat16().float()


def logits(model):
    import torch

    with torch.no_grad():
        return model(torch.arange(1, 13, device=model.device)[None]).logits.float().cpu()


def assert_near(model, dense, share=0.02):
    found, expected = logits(model), logits(dense)
    assert (found - expected).norm() < share * expected.norm()


@pytest.fixture
def calls(monkeypatch):
    """A list that gets an entry for each call of the release's experts."""
    made, experts = [], gemmery.Library.experts

    def counted(*arguments, **named):
        made.append(named)
        return experts(*arguments, **named)

    monkeypatch.setattr(gemmery.Library, "experts", counted)
    return made


def use_of(summary):
    [use] = [layer for layer in summary.layers if layer.name == EXPERTS]
    return use


@pytest.mark.parametrize("kind", KINDS)
def test_the_release_runs_the_experts(torch, library, calls, kind):
    dense = model_of(torch, kind)
    model = copy.deepcopy(dense).bfloat16()
    summary = gemmery.accelerate(model, library, everywhere=True)
    assert EXPERTS in summary.accelerated
    assert_near(model, dense)
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))
    assert len(calls) == 3
    model.generate(torch.ones(1, 3).long(), max_new_tokens=2, min_new_tokens=2)
    assert len(calls) == 5
    summary.undo()
    assert_near(model, dense)
    assert len(calls) == 5


def test_a_gradient_stays_with_pytorch(torch, library, calls):
    model = model_of(torch, "mixtral").bfloat16()
    assert "needs a gradient" in use_of(gemmery.accelerate(model, library, everywhere=True)).reason
    model(torch.arange(1, 9)[None]).logits.sum().backward()
    assert model.get_submodule(EXPERTS).down_proj.grad.any()
    assert not calls


@pytest.mark.parametrize(
    ("changes", "dtype", "reason"),
    [
        ({"hidden_act": "relu2"}, "bfloat16", "the kernels lack its activation"),
        ({"experts_implementation": "eager"}, "bfloat16", "experts_implementation is eager"),
        ({}, "float16", "the release has no experts for fp16"),
    ],
)
def test_the_summary_says_why_pytorch_runs_them(torch, library, calls, changes, dtype, reason):
    dense = model_of(torch, "mixtral", **changes)
    model = copy.deepcopy(dense).to(getattr(torch, dtype))
    use = use_of(gemmery.accelerate(model, library, everywhere=True))
    assert not use.rows
    assert reason in use.reason
    assert_near(model, dense)
    assert not calls


def test_a_gate_that_changes_later_is_followed(torch, library):
    dense = model_of(torch, "gpt_oss")
    model = copy.deepcopy(dense).bfloat16()
    gemmery.accelerate(model, library, everywhere=True)
    for each in (model, dense):
        each.get_submodule(EXPERTS).limit = 0.1
    assert_near(model, dense)


def test_another_ranks_slots_are_skipped(torch, library, calls):
    model = model_of(torch, "mixtral").bfloat16()
    gemmery.accelerate(model, library, everywhere=True)
    experts = model.get_submodule(EXPERTS).requires_grad_(False)
    experts._is_expert_parallel = True
    x, weights = torch.randn(2, 64).bfloat16(), torch.ones(2, 2)
    y = experts(x, torch.tensor([[4, 4], [4, 1]]), weights)
    assert not y[0].any()
    assert torch.equal(y[1:], experts(x[1:], torch.tensor([[1]]), weights[1:, 1:]))
    assert len(calls) == 2


@pytest.mark.parametrize("quantize", [None, "int4_g32"])
def test_it_compiles_with_no_graph_break(torch, library, quantize):
    model = model_of(torch, "gpt_oss").bfloat16()
    gemmery.accelerate(model, library, everywhere=True, quantize=quantize)
    graphs, block = [], model.model.layers[0].mlp
    compiled = torch.compile(block, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    with torch.no_grad():
        for tokens in (5, 7, 9):
            x = torch.randn(1, tokens, 64).bfloat16()
            assert torch.equal(compiled(x)[0], block(x)[0])
    assert 1 <= len(graphs) <= 2
    assert all('"experts"' in graph.code for graph in graphs)


def test_a_recording_builds_a_release_for_the_experts(torch, project, calls):
    model = model_of(torch, "gpt_oss", num_experts_per_tok=2).bfloat16()
    with gemmery.record(path := project.folder / "configs/s.yaml"):
        logits(model)
    also = yaml.safe_load(path.read_text())["also"]
    [sweep] = [each for each in also if each["extends"] == "experts.yaml"]
    sizes = {"tokens": 12, "hidden": 64, "intermediate": 64, "experts": 4, "top_k": 2}
    assert [problem.items() >= sizes.items() for problem in sweep["problems"]] == [True]
    project.environment["OMP_NUM_THREADS"] = "1"
    project.scons("package", "only=experts*")
    [release] = project.path("").glob("*/release")
    gemmery.accelerate(model, gemmery.load(release), everywhere=True)
    logits(model)
    assert len(calls) == 1


@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss"])
def test_rounded_experts_run_save_and_undo(torch, library, calls, tmp_path, kind):
    dense = model_of(torch, kind)
    model = copy.deepcopy(dense).bfloat16()
    summary = gemmery.accelerate(model, library, quantize="int4_g32")
    assert "experts_int4_g32" in use_of(summary).product
    assert_near(model, dense, 0.25)
    assert len(calls) == 1

    model.save_pretrained(tmp_path)
    for loaded in (gemmery.load_checkpoint(tmp_path), pickle.loads(pickle.dumps(model))):
        gemmery.accelerate(loaded, library)
        assert_near(loaded, model, 0.01)

    experts, x = model.get_submodule(EXPERTS), torch.randn(5, 64).bfloat16().requires_grad_()
    routes = torch.randint(-1, 4, (5, 2)), torch.rand(5, 2)
    with_gradient = experts(x, *routes)
    with torch.no_grad():
        assert (experts(x, *routes) - with_gradient).norm() < 0.02 * with_gradient.norm()
    assert torch.autograd.grad(with_gradient.sum(), x)[0].any()
    summary.undo()
    assert_near(model, dense)


def test_experts_that_cannot_be_rounded_say_why(torch, library):
    model = model_of(torch, "qwen3_moe", moe_intermediate_size=40).bfloat16()
    use = use_of(gemmery.accelerate(model, library, quantize="int4_g32"))
    assert "not rounded since I = 40 is no multiple of 32" in use.product


def write_checkpoint(dense, folder, settings, tensors):
    from safetensors.torch import save_file

    config = copy.deepcopy(dense.config)
    config.quantization_config = settings
    config.save_pretrained(folder)
    others = {k: x for k, x in dense.state_dict().items() if not k.endswith("_proj")}
    save_file(others | tensors, folder / "model.safetensors")


def by_expert(torch, dense, write, prefix, names):
    """Gives the model int4 weights, and returns a checkpoint's tensors for them."""
    experts, tensors = dense.get_submodule(EXPERTS), {}
    for expert in range(4):
        weights = (*experts.gate_up_proj.data[expert].chunk(2), experts.down_proj.data[expert])
        for name, weight in zip(names, weights, strict=True):
            *parts, values = random_layer(*weight.shape, 32, seed=len(tensors))
            weight.copy_(torch.from_numpy(values))
            for key, array in write(*parts).items():
                tensors[f"{prefix}.{expert}.{name}.{key}"] = torch.from_numpy(array.copy())
    return tensors


@pytest.mark.parametrize(
    ("kind", "write", "prefix", "names"),
    [
        ("mixtral", gptq, "model.layers.0.block_sparse_moe.experts", ("w1", "w3", "w2")),
        ("deepseek_v3", awq, EXPERTS, ("gate_proj", "up_proj", "down_proj")),
    ],
)
def test_a_checkpoint_with_a_layer_for_each_expert(
    torch, library, calls, tmp_path, kind, write, prefix, names
):
    dense = model_of(torch, kind)
    settings = {"quant_method": write.__name__, "bits": 4, "group_size": 32}
    tensors = by_expert(torch, dense, write, prefix, names)
    write_checkpoint(dense, tmp_path, settings, tensors)
    model = gemmery.load_checkpoint(tmp_path)
    assert EXPERTS in gemmery.accelerate(model, library).accelerated
    assert_near(model, dense)
    assert len(calls) == 1

    lacking = {key: x for key, x in tensors.items() if f".3.{names[1]}." not in key}
    write_checkpoint(dense, tmp_path / "lacking", settings, lacking)
    with pytest.raises(gemmery.LoadError, match=f"3.{names[1]} is missing"):
        gemmery.load_checkpoint(tmp_path / "lacking")


def test_fp8_experts_that_the_release_lacks_run_in_pytorch(torch, library, tmp_path):
    dense, tensors = model_of(torch, "qwen3_moe"), {}
    experts = dense.get_submodule(EXPERTS)
    for expert in range(4):
        weights = (*experts.gate_up_proj.data[expert].chunk(2), experts.down_proj.data[expert])
        for name, weight in zip(("gate_proj", "up_proj", "down_proj"), weights, strict=True):
            scales = weight.abs().amax(1, keepdim=True) / 448
            codes = (weight / scales).to(torch.float8_e4m3fn)
            weight.copy_(codes.float() * scales)
            key = f"{EXPERTS}.{expert}.{name}.weight"
            tensors |= {key: codes, f"{key}_scale": scales}
    write_checkpoint(dense, tmp_path, {"quant_method": "compressed-tensors"}, tensors)
    model = gemmery.load_checkpoint(tmp_path)
    assert "has no experts_fp8" in use_of(gemmery.accelerate(model, library)).reason
    assert_near(model, dense)


def test_gpt_oss_in_mxfp4(torch, library, calls, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    dense, tensors, random = model_of(torch, "gpt_oss"), {}, np.random.default_rng(0)
    for name in ("gate_up_proj", "down_proj"):
        weight = getattr(dense.get_submodule(EXPERTS), name)
        shape = (4, weight.shape[2], weight.shape[1] // 32)
        blocks = torch.from_numpy(random.integers(256, size=(*shape, 16), dtype=np.uint8))
        scales = torch.from_numpy(random.integers(120, 124, size=shape, dtype=np.uint8))
        weight.data.copy_(convert_moe_packed_tensors(blocks, scales))
        tensors |= {f"{EXPERTS}.{name}_blocks": blocks, f"{EXPERTS}.{name}_scales": scales}
    write_checkpoint(dense, tmp_path, {"quant_method": "mxfp4"}, tensors)
    model = gemmery.load_checkpoint(tmp_path)
    assert "experts_mxfp4" in use_of(gemmery.accelerate(model, library)).product
    assert_near(model, dense)
    assert len(calls) == 1

    tensors[f"{EXPERTS}.down_proj_scales"] = scales[:3].clone()
    write_checkpoint(dense, tmp_path / "short", {"quant_method": "mxfp4"}, tensors)
    with pytest.raises(gemmery.LoadError, match="not MXFP4 of 4 experts"):
        gemmery.load_checkpoint(tmp_path / "short")


@pytest.mark.parametrize(
    "arch",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("sm_90a", marks=pytest.mark.gpu)],
)
def test_one_kernel_serves_gpt_oss(torch, tmp_path, calls, arch):
    project, device = Project(tmp_path, arch), "cpu" if arch == "cpu" else "cuda"
    space = (
        {"family": "cpu_experts"} if arch == "cpu" else {"family": "hopper_experts", "tile_m": 16}
    )
    project.write_sweep(space, variant={"transposed": True}, layout="r", problems={})
    project.scons("kernels")
    dense = model_of(torch, "gpt_oss")
    model = copy.deepcopy(dense).to(device, torch.bfloat16)
    gemmery.accelerate(model, gemmery.load(*project.libraries()), everywhere=True)
    assert_near(model, dense)
    assert len(calls) == 1
