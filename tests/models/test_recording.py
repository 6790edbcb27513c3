import pytest
import yaml

import gemmery

pytestmark = [pytest.mark.needs("torch"), pytest.mark.xdist_group("models")]


def recorded(path):
    found = {}
    for problem in yaml.safe_load(path.read_text())["problems"]:
        fusion = [key for key in ("bias", "residual") if problem.get(key)]
        fusion += filter(None, [problem.get("activation")])
        words = [problem[key] for key in ("group", "variant", "layout")]
        sizes = "x".join(str(problem[size]) for size in "MNK")
        found[" ".join([*words, sizes, *fusion])] = problem["count"]
    return found


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_fusions_and_counts(torch, tmp_path, mode):
    import blocks

    skipping = blocks.Skipping(act=blocks.nn.GELU(), drop=blocks.nn.Dropout())
    model = blocks.ready(blocks.nn.Sequential(blocks.Gated(), blocks.Merged(), skipping))
    x, weight = blocks.tokens(2, 3), model[0].a.weight
    with getattr(torch, mode)():
        expected = model(x)
        with gemmery.record(tmp_path / "model.yaml"):
            assert torch.equal(model(x), expected)
            model(x)
            blocks.F.linear(x, weight), x[0, :1] @ weight.T, x @ x.mT, x.float() @ weight.float().T
    assert recorded(tmp_path / "model.yaml") == {
        "forward gated rcr 6x40x24 silu": 4,
        "forward linear rcr 6x24x40 bias": 4,
        "forward linear rcr 6x40x24 gelu": 2,
        "forward linear rcr 6x24x40 bias residual": 2,
        "forward none rcr 6x40x24": 1,
        "forward none rcr 1x40x24": 1,
    }
    assert "left out: 1 batched, 1 in float32" in (tmp_path / "model.yaml").read_text()


def test_a_training_step_is_the_same_once_accelerated(torch, tmp_path, library):
    import blocks

    model, x = blocks.ready(blocks.mlp(), torch.float32), blocks.tokens(8, dtype=torch.float32)
    for _ in range(2):
        with gemmery.record(tmp_path / "step.yaml"):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(x).square().sum()
            loss.backward()
        assert recorded(tmp_path / "step.yaml") == {
            "forward linear rcr 8x40x24 bias": 1,
            "forward linear rcr 8x24x40 bias": 1,
            "backward none rrr 8x40x24": 1,
            "backward none crr 24x40x8": 1,
            "backward none crr 40x24x8": 1,
        }
        gemmery.accelerate(model, library)


def test_a_recording_that_fails_keeps_the_last_one(torch, tmp_path):
    import blocks

    path, model = tmp_path / "model.yaml", blocks.mlp()
    with gemmery.record(path):
        blocks.ready(blocks.mlp())(blocks.tokens(8))
    earlier = path.read_text()
    with (
        pytest.raises(gemmery.GemmeryError, match="only these: 2 in float32"),
        gemmery.record(path),
    ):
        model(torch.ones(24))
    with pytest.raises(RuntimeError, match="cannot be multiplied"), gemmery.record(path):
        model(torch.ones(1, 5))
    assert path.read_text() == earlier
    assert not torch.nn.modules.module._global_forward_hooks
    for name, words in (("model.csv", "a YAML file"), ("absent/model.yaml", "no folder")):
        with pytest.raises(gemmery.GemmeryError, match=words), gemmery.record(tmp_path / name):
            pytest.fail("the model ran")


def test_a_nested_tensor_runs_as_it_did(torch, tmp_path):
    import blocks

    model = blocks.ready(blocks.mlp())
    x = torch.nested.nested_tensor([blocks.tokens(3), blocks.tokens(4)], layout=torch.jagged)
    with torch.no_grad():
        expected = model(x).values()
        with gemmery.record(tmp_path / "model.yaml"):
            assert torch.equal(model(x).values(), expected)
            model(blocks.tokens(8))


def test_a_file_that_holds_someones_work_is_kept(torch, tmp_path):
    import blocks

    path, model = tmp_path / "model.yaml", blocks.ready(blocks.mlp())
    path.touch()
    with gemmery.record(path):
        model(blocks.tokens(8))
    text = path.read_text()
    edited = (
        text + "restrictions: [stages > 2]\n",
        text + "# Tuned for the service.\n",
        text + "- 8x8x8\n",
        text + "- {M: 8, N: 8, K: 8}\n",
        text.replace("spaces/gemm.yaml", "mine.yaml"),
    )
    for content in (*map(str.encode, edited), b"problems: [8x8x8]\n", b"[", b"\xff", b"# Notes\n"):
        path.write_bytes(content)
        with pytest.raises(gemmery.GemmeryError, match="left as it is"), gemmery.record(path):
            pytest.fail("the model ran")
        assert path.read_bytes() == content
