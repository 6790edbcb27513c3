"""`record` and `accelerate` on models with nn.Conv2d."""

import copy
import pickle

import pytest
import yaml

import gemmery

torch = pytest.importorskip("torch")
nn = torch.nn
CHANNELS_LAST = {"memory_format": torch.channels_last}


@pytest.fixture
def model(built):
    torch.manual_seed(0)
    layers = nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(16, 16, 3, padding="same", groups=16),
        nn.Conv2d(16, 8, (2, 3), padding=1, padding_mode="reflect", bias=False),
    )
    return layers.to(built.device, torch.bfloat16, **CHANNELS_LAST).requires_grad_(False)


def images(model, batch=2):
    return torch.randn(batch, 3, 12, 12).to(model[0].weight)


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, rtol=2**-6, atol=2**-6, check_stride=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_recording_has_each_layer_and_is_a_sweep(built, model, tmp_path, mode):
    with gemmery.record(tmp_path / "m.yaml"), mode():
        model(images(model))
        model[0](images(model))
    first, depthwise, reflected = yaml.safe_load((tmp_path / "m.yaml").read_text())["problems"]
    assert first == {
        "name": "0", "batch": 2, "height": 12, "width": 12, "in_channels": 3, "out_channels": 16,
        "kernel_h": 3, "kernel_w": 3, "stride_h": 2, "stride_w": 2, "padding_h": 1, "padding_w": 1,
        "bias": True, "dtype": "bf16", "count": 2,
    }  # fmt: skip
    assert (depthwise["groups"], depthwise["padding_w"]) == (16, 1)
    assert (reflected["height"], "padding_h" in reflected) == (8, False)


def test_the_release_runs_only_where_it_won(library, model, launches):
    stock, summary = copy.deepcopy(model), gemmery.accelerate(model, library)
    assert (summary.accelerated, summary.left_to_pytorch) == (("0", "2"), ("3",))
    assert "the release was slower at M = 576 (0.90x)" in str(summary)
    for batch, count in ((2, 2), (3, 2), (16, 0)):
        launches.clear()
        x = images(model, batch)
        assert_near(model(x), stock(x))
        assert launches == ["conv"] * count
    summary.undo()
    model(images(model))
    assert not launches


def test_a_model_in_another_format_runs_only_everywhere(library, model, launches):
    x = images(model.to(memory_format=torch.contiguous_format)).contiguous()
    expected = model(x)
    assert "not channels-last" in str(gemmery.accelerate(model, library))
    assert torch.equal(model(x), expected)
    assert not launches
    assert len(gemmery.accelerate(model, library, everywhere=True).accelerated) == 3
    assert_near(model(x), expected)
    assert_near(model(x[0]), expected[0])
    assert_near(pickle.loads(pickle.dumps(model))(x), expected)
    assert len(launches) == 9


def test_training_gets_pytorchs_gradients(library, model, launches):
    stock, x = copy.deepcopy(model.requires_grad_()), images(model)
    gemmery.accelerate(model, library, everywhere=True)
    for each in (model, stock):
        each(x).square().mean().backward()
    assert len(launches) == 3
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 2**-6 * theirs.grad.norm()


def test_a_changed_layer_and_a_wrong_input_are_left_to_pytorch(library, model, launches):
    class Doubled(nn.Conv2d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, 2 * weight, bias)

    model[2].__class__ = Doubled
    summary = gemmery.accelerate(model, library, everywhere=True)
    assert summary.left_to_pytorch == ("2",)
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        model(images(model)[:, :2])
    model[0]._conv_forward = lambda x, *_: x
    assert torch.equal(model[0](x := images(model)), x)
    assert not launches


@pytest.mark.exhaustive
@pytest.mark.parametrize("built", ["cpu"], indirect=True)
@pytest.mark.parametrize("everywhere", [False, True])
def test_compiled_and_exported(library, model, launches, everywhere):
    expected = model(x := images(model))
    count = len(gemmery.accelerate(model, library, everywhere=everywhere).accelerated)
    torch.compiler.reset()
    for dynamic in (False, True):
        assert_near(torch.compile(model, fullgraph=True, dynamic=dynamic)(x), expected)
    assert_near(torch.export.export(model, (x,)).module()(x), expected)
    assert len(launches) == 3 * count


@pytest.mark.exhaustive
@pytest.mark.parametrize("built", ["cpu"], indirect=True)
def test_from_a_recording_to_a_release(built, model, launches):
    expected = model(x := images(model))
    with gemmery.record(built.folder / "m.yaml"):
        model(x)
    built.scons("sweep=m.yaml", "only=*cpu_1024x512", "package")
    summary = gemmery.accelerate(model, gemmery.load(built.path("m/release")))
    assert all(layer.rows or "slower" in layer.reason for layer in summary.layers)
    assert_near(model(x), expected)
    assert len(launches) == len(summary.accelerated)


@pytest.mark.slow
@pytest.mark.needs("transformers")
def test_resnet_50_is_as_near_to_fp32_as_stock_bf16(built, library, launches):
    from sklearn.datasets import load_sample_images
    from transformers import ResNetForImageClassification

    try:
        model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    except OSError as error:
        pytest.skip(f"needs the model's weights: {error}")
    photos = torch.stack([torch.tensor(each) for each in load_sample_images().images])
    x = torch.nn.functional.interpolate(photos.permute(0, 3, 1, 2) / 64 - 2, 224, mode="area")
    with torch.no_grad():
        expected = model(x).logits
        model.to(built.device, torch.bfloat16, **CHANNELS_LAST)
        x = x.to(built.device, torch.bfloat16)
        stock = model(x).logits.cpu()
        gemmery.accelerate(model, library, everywhere=True)
        ours = model(x).logits.cpu()
    assert launches == ["conv"] * 53
    errors = [float((each - expected).square().mean().sqrt()) for each in (ours, stock)]
    print(f"The logits' errors are {errors}.")
    # Any other order of summing changes some roundings, and so the error by about a tenth.
    assert errors[0] < 1.25 * errors[1]
    assert torch.equal(ours.argmax(1), expected.argmax(1))
