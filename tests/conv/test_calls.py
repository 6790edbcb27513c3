"""`Library.conv2d`, beside PyTorch's."""

import functools
import random

import numpy as np
import pytest

import gemmery
from gemmery.runtime.dtypes import numpy_type
from support import ROOT

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")


@pytest.fixture
def whole(built):
    """Makes channels-last tensors of small whole numbers, on which every result is exact."""
    generator = torch.Generator().manual_seed(0)

    def make(*shape):
        tensor = torch.randint(-2, 3, shape, generator=generator).to(built.device, torch.bfloat16)
        return tensor.to(memory_format=torch.channels_last) if len(shape) == 4 else tensor

    return make


def exact(*tensors, residual=None, activation=None, **window):
    sums = F.conv2d(*(t if t is None else t.cpu().double() for t in tensors), **window)
    sums = getattr(F, activation)(sums) if activation else sums
    return (sums if residual is None else sums + residual.cpu()).to(tensors[0])


def random_call(pick, whole):
    groups = pick((1, 1, 1, 2, 3, 8, 20))
    inputs = pick((1, 2, 3, 4, 8, 16, 24, 33, 64, 72))
    outputs = pick((inputs, inputs, 1, 2, 5, 8, 40, 136))
    kernel = pick(((1, 1), (3, 3), (3, 3), (5, 5), (7, 7), (1, 7), (2, 3), (4, 4), (11, 2)))
    stride = pick((1, 1, 1, 2, 2, (2, 1), (1, 3), 4, 9, kernel))
    dilation = pick((1, 1, 1, 1, 2, (1, 3), 13))
    padding = pick((0, 1, (3, 0), (2, 5), 20, "valid", "same" if stride == 1 else 2))
    reach = [(k - 1) * int(np.max(dilation)) + pick((1, 2, 9, 20)) for k in kernel]
    x = whole(pick((1, 2, 3)), groups * inputs, *reach)
    tensors = x, whole(groups * outputs, inputs, *kernel), pick((None, whole(groups * outputs)))
    return tensors, {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}


@pytest.mark.parametrize("count", [25, pytest.param(200, marks=pytest.mark.exhaustive)])
def test_every_kernel_is_exact_on_random_windows_or_declines(built, library, whole, count):
    pick, served = random.Random(count).choice, set()
    kernels = {path.stem: gemmery.load(path) for path in built.libraries("conv*")}
    for _ in range(count):
        tensors, named = random_call(pick, whole)
        named["activation"] = pick((None, "relu"))
        named["residual"] = pick((None, whole(*library.conv2d(*tensors, **named).shape)))
        expected = exact(*tensors, **named)
        described = [t.shape for t in tensors[:2]], {**named, "residual": ""}
        assert torch.equal(library.conv2d(*tensors, **named), expected), described
        for name, kernel in kernels.items():
            try:
                assert torch.equal(kernel.conv2d(*tensors, **named), expected), (name, described)
                served.add(name)
            except gemmery.UnsupportedError:
                assert "hopper" in name
    assert served == kernels.keys()


@pytest.mark.parametrize(("channels", "groups"), [(24, 24), (24, 6), (144, 2), (3, 1)])
def test_a_nan_reaches_only_the_outputs_that_read_it(built, whole, channels, groups):
    x, weight = whole(1, channels, 9, 20), whole(channels, channels // groups, 3, 3).abs() + 1
    x[0, channels // 2, 4, 8], x[0, 0, 0, 1] = torch.nan, torch.inf
    window = {"stride": 2, "padding": 1, "groups": groups}
    for path in built.libraries("conv*"):
        try:
            found = gemmery.load(path).conv2d(x, weight, **window)
        except gemmery.UnsupportedError:
            assert "hopper" in path.stem
            continue
        expected = exact(x, weight, **window)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_any_memory_format_gives_pytorchs_values_and_format(library, whole):
    x, weight, bias = whole(2, 8, 9, 7), whole(6, 4, 3, 2), whole(12)[::2]
    views = x, x.contiguous(), whole(2, 16, 18, 7)[:, 4:12, ::2], x.mT, x[:1].expand(3, -1, -1, -1)
    for image in (*views, x[0], x[:0]):
        for filters in (weight, weight.contiguous()):
            found = library.conv2d(image, filters, bias, [1, 2], [1], groups=2)
            expected = exact(image, filters, bias, stride=(1, 2), padding=1, groups=2)
            assert torch.equal(found, expected)
    assert library.conv2d(x.contiguous(), weight.contiguous(), groups=2).is_contiguous()
    for pair in ((x.contiguous(), weight), (x, weight.contiguous())):
        assert library.conv2d(*pair, groups=2).is_contiguous(memory_format=torch.channels_last)


def test_a_residual_broadcasts_and_follows_the_activation(library, whole):
    x, weight = whole(2, 8, 5, 6), whole(8, 8, 3, 3)
    for residual in (x, x.contiguous(), whole(2, 8, 1, 1), whole(8, 1, 1), whole(6), whole()):
        named = {"padding": 1, "activation": "relu", "residual": residual}
        assert torch.equal(library.conv2d(x, weight, **named), exact(x, weight, **named))


def test_numpy_arrays(library, whole):
    tensors = whole(2, 3, 9, 7).contiguous(), whole(5, 3, 3, 3).contiguous(), whole(5)
    arrays = [t.cpu().float().numpy().astype(numpy_type("bf16")) for t in tensors]
    found = library.conv2d(*arrays, padding="same")
    assert found.flags.c_contiguous
    assert (found == exact(*tensors, padding="same").cpu().float().numpy()).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stride": 0}, "stride: it is 0"),
        ({"stride": (1, 1, 1)}, "stride: "),
        ({"dilation": 1.5}, "dilation: it is 1.5"),
        ({"padding": -1}, "padding: it is -1"),
        ({"padding": "full"}, 'padding: .*"same" or "valid"'),
        ({"padding": "same", "stride": 2}, "needs a stride of 1"),
        ({"padding": 2**31}, "padding: "),
        ({"padding": 2**20}, "extent: there are .* output pixels"),
        ({"dilation": 3}, "larger than the height of 5"),
        ({"groups": 0}, "groups: it is 0"),
        ({"groups": 2}, "x has 4 channels, and the weight takes 4 for each of 2 groups"),
        ({"groups": 4, "weight": (6, 1, 3, 3)}, "4 does not divide the 6 output channels"),
        ({"weight": (6, 4, 0, 3)}, "no taps"),
        ({"weight": (6, 4, 3)}, "rank: weight has rank 3"),
        ({"x": (5, 5)}, "rank: x has rank 2"),
        ({"x": None}, "type: x is a NoneType"),
        ({"bias": (5,)}, "there are 6 output channels"),
        ({"residual": (1, 6, 5, 5)}, r"does not broadcast to \(1, 6, 3, 3\)"),
        ({"activation": "tanh"}, "activation: 'tanh'"),
    ],
)
def test_impossible_calls_are_refused_by_name(library, whole, change, message):
    named = {"x": (1, 4, 5, 5), "weight": (6, 4, 3, 3), **change}
    for key in ("x", "weight", "bias", "residual"):
        named[key] = named.get(key) and whole(*named[key])
    with pytest.raises(gemmery.GemmeryError, match=message):
        library.conv2d(**named)


def test_other_dtypes_are_refused_unless_autocast_converts_them(built, library, whole):
    x, weight = whole(1, 4, 5, 5), whole(6, 4, 3, 3)
    with pytest.raises(gemmery.UnsupportedError, match="x is fp32; this library has bf16"):
        library.conv2d(x.float(), weight.float())
    with pytest.raises(gemmery.OperandError, match="weight is fp16, and x is bf16"):
        library.conv2d(x, weight.half())
    with torch.autocast(built.device, torch.bfloat16):
        assert torch.equal(library.conv2d(x.float(), weight.float()), exact(x, weight))


@pytest.mark.parametrize("window", [{"padding": "same"}, {"stride": 2, "activation": "relu"}])
def test_gradients_are_pytorchs(library, whole, window):
    tensors = [whole(2, 4, 6, 5), whole(6, 2, 2, 3), whole(6), whole(6, 1, 1)]
    tensors = [each.requires_grad_() for each in tensors]
    found, expected = (
        torch.autograd.grad(f(*tensors[:3], residual=tensors[3], groups=2, **window).sum(), tensors)
        for f in (library.conv2d, exact)
    )
    assert all(map(torch.equal, found, expected))


def test_the_flop_counter_agrees_with_pytorchs(library, whole):
    from torch.utils.flop_counter import FlopCounterMode

    totals = []
    for convolve in (library.conv2d, F.conv2d):
        with FlopCounterMode(display=False) as counter:
            convolve(whole(2, 4, 6, 5), whole(6, 2, 2, 3), groups=2)
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1] > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("built", ["cpu"], indirect=True)
def test_compiled_with_dynamic_sizes(library, whole):
    weight, named = whole(8, 8, 3, 3), {"padding": "same", "activation": "relu"}
    convolve = functools.partial(library.conv2d, **named)
    compiled = torch.compile(convolve, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (whole(2, 8, 5, 6), whole(3, 8, 9, 4), whole(2, 8, 5, 6).contiguous()):
        assert torch.equal(compiled(x, weight, residual=x), exact(x, weight, residual=x, **named))


@pytest.mark.slow
@pytest.mark.needs("expecttest")
def test_pytorchs_own_samples(built):
    script = ROOT / "tests/conv/opinfo_samples.py"
    right, refused = map(int, built.python(script, built.path("s/release"), built.device).split())
    assert right >= 60
    assert refused >= 10
