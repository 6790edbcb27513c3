"""Record, build and accelerate, with the models that people have."""

import copy
import re

import pytest

import gemmery
from tiny_configs import tiny_config

pytestmark = [pytest.mark.needs("torch", "transformers"), pytest.mark.xdist_group("models")]


@pytest.mark.parametrize(
    ("kind", "fused"),
    [
        ("llama", "gated rcr Mx48x32:silu"),
        ("qwen2", "gated rcr Mx48x32:silu"),
        ("gemma", "gated rcr Mx48x32:gelu_tanh"),
        ("phi3", "gated rcr Mx48x32:silu"),
        ("gpt2", "linear rrr Mx128x32:bias:gelu_tanh"),
        ("bert", "linear rcr Mx32x48:bias:residual"),
    ],
)
def test_the_usual_mlps_are_fused(torch, library, launches, kind, fused):
    from transformers import AutoModel

    from blocks import assert_close

    torch.manual_seed(0)
    model = AutoModel.from_config(tiny_config(kind, 32, 48)).bfloat16().eval()
    ids = torch.randint(1, 64, (2, 5))
    with torch.no_grad():
        expected = model(ids).last_hidden_state
        summary = gemmery.accelerate(model, library, everywhere=True)
        assert_close(model(ids).last_hidden_state, expected)
    assert fused in str(summary)
    assert not summary.left_to_pytorch
    assert len(launches) == 4 + (kind == "bert")  # It has a pooler.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "path", "activation"),
    [
        ("llama", "layers.0.mlp", "silu"),
        ("gemma", "layers.0.mlp", "gelu_tanh"),
        ("phi3", "layers.0.mlp", "silu"),
        ("gpt2", "h.0.mlp", "gelu_tanh"),
        ("bert", "encoder.layer.0.intermediate", "gelu"),
    ],
)
def test_they_stay_fused_in_a_compiled_or_exported_copy(torch, library, kind, path, activation):
    from transformers import AutoModel

    from blocks import assert_close

    model = AutoModel.from_config(tiny_config(kind, 32, 48)).bfloat16().eval()
    gemmery.accelerate(model, library, everywhere=True)
    block, x = copy.deepcopy(model.get_submodule(path)), torch.randn(5, 32).bfloat16()
    graphs = []

    def backend(module, inputs):
        graphs.append(module)
        return module

    torch.compiler.reset()
    with torch.no_grad():
        assert_close(torch.compile(block, fullgraph=True, backend=backend)(x), block(x))
        graphs.append(torch.export.export(block, (x,)))
    assert [f'"{activation}"' in str(each.graph) for each in graphs] == [True, True]


@pytest.mark.exhaustive
def test_the_three_steps_with_a_pretrained_model(torch, project, launches):
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = AutoModel.from_pretrained(name, dtype=torch.bfloat16).eval()
    exact = copy.deepcopy(model).float()  # Rounding the weights costs both sides the same.
    texts = ["A kernel multiplies matrices.", "Matrix products run on a GPU.", "The soup is cold."]
    inputs = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        with gemmery.record(project.folder / "model.yaml"):
            theirs = model(**inputs).last_hidden_state
        run = project.scons("sweep=model.yaml", "only=*x512x256_6x2*", "package", "report")
        library = gemmery.load(project.path("model/release"))
        summary = gemmery.accelerate(model, library, everywhere=True)
        ours, truth = model(**inputs).last_hidden_state, exact(**inputs).last_hidden_state
    assert len(summary.accelerated) == 37
    assert len(launches) == 37 - 2 * 6  # Each layer's q, k and v are one call.
    assert (ours - truth).norm() <= (theirs - truth).norm()
    first, *others = torch.nn.functional.normalize(ours[:, 0].float())
    assert first @ others[0] > first @ others[1]

    best = project.rows("model/best.csv")
    assert sorted(int(row["count"]) for row in best) == [1, 6, 6, 6, 6]
    theirs, ours = (
        sum(int(row["count"]) * float(row[column]) for row in best)
        for column in ("baseline_ms", "latency_ms")
    )
    for text in (run.stdout, project.path("model/report.html").read_text()):
        [weighed] = re.findall(r"Weighed by time, the speed-up is ([\d.]+)x", text)
        assert float(weighed) == pytest.approx(theirs / ours, abs=1e-3)
    won = {row["name"] for row in best if float(row["speedup"]) > 1.001}
    assert won <= set(gemmery.accelerate(model, library).accelerated)
