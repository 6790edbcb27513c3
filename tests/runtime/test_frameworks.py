import importlib
import threading

import pytest

import gemmery
from support import integers, product

pytestmark = pytest.mark.needs("torch")


@pytest.fixture(scope="module")
def torch():
    return importlib.import_module("torch")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def library(request, device):
    if device == "cuda":
        return gemmery.load(request.getfixturevalue("hopper_release"))
    return gemmery.load(request.getfixturevalue("cpu_release").path("s+t/release"))


@pytest.fixture
def tensor(torch, device):
    torch.manual_seed(0)
    return lambda *shape: torch.randint(-2, 3, shape, device=device).bfloat16()


def exact(x, w):
    return (x.float() @ w.float().T).bfloat16()


def test_activations_scalars_and_out(torch, library, tensor):
    x, w, old = tensor(3, 5, 103), tensor(40, 103), tensor(3, 5, 40)
    assert torch.equal(library.gemm(x, w.T), exact(x, w))
    out = old.clone()
    assert library.gemm(x, w.T, out=out, alpha=0.5, beta=2) is out
    assert torch.equal(out, 0.5 * exact(x, w) + 2 * old)
    assert library.gemm(x[:0], w.T).shape == (0, 5, 40)
    assert not library.gemm(x[..., :0], w[:, :0].T).any()


def test_a_remembered_plan_is_not_used_for_another_alignment(torch, library, tensor):
    flat, w = tensor(64 * 64 + 8), tensor(64, 64)
    for offset in (0, 1, 8, 0):
        x = flat[offset : offset + 64 * 64].view(64, 64)
        assert torch.equal(library.gemm(x, w.T), exact(x, w))


def test_overlap_is_caught_after_a_sound_call_of_the_same_shapes(library, tensor):
    x, w = tensor(64, 64), tensor(64, 64)
    library.gemm(x, w.T, out=tensor(64, 64))
    with pytest.raises(gemmery.OperandError, match="overlaps A"):
        library.gemm(x, w.T, out=x)


def test_gradients(torch, library, tensor):
    x, w, upstream = (
        tensor(2, 9, 24).requires_grad_(),
        tensor(16, 24).requires_grad_(),
        tensor(2, 9, 16),
    )
    found = torch.autograd.grad(library.gemm(x, w.T, alpha=2), (x, w), upstream)
    expected = torch.autograd.grad(2 * x @ w.T, (x, w), upstream)
    assert all(map(torch.equal, found, expected))
    with pytest.raises(gemmery.OperandError, match="grad"):
        library.gemm(x, w.T, out=tensor(2, 9, 16))
    with torch.inference_mode():
        assert torch.equal(library.gemm(x, w.T, out=tensor(2, 9, 16)), exact(x, w))


def test_overwriting_what_autograd_saved_is_noticed(library, tensor):
    saved, weight = tensor(8, 8), tensor(8, 8).requires_grad_()
    loss = (saved * weight).sum()
    library.gemm(tensor(8, 8), tensor(8, 8).T, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_compile_makes_one_graph(torch, library, tensor, device):
    def layers(x, w, out):
        library.gemm(library.gemm(x, w.T).sign(), w.T, out=out)
        return out + 1

    compiled = torch.compile(
        layers, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    w = tensor(32, 32)
    for m in (8, 24, 40):
        x = tensor(m, 32)
        assert torch.equal(compiled(x, w, tensor(m, 32)), exact(exact(x, w).sign(), w) + 1)


def test_bad_tensors(torch, library, tensor):
    x, w = tensor(8, 16), tensor(8, 16)
    for arguments, error, words in (
        ((x.float(), w.T), gemmery.UnsupportedError, "dtype: a is float32"),
        ((x, w.T.to("meta")), gemmery.DeviceError, "device: b is on meta"),
        ((x.to("meta"), w.T.to("meta")), gemmery.DeviceError, "device: a is on meta"),
        ((x, integers((16, 8))), gemmery.OperandError, "type: b is a numpy.ndarray"),
        ((x.to_sparse(), w.T), gemmery.OperandError, "a is not a dense tensor"),
        ((x, w.T, tensor(1, 8).expand(8, 8)), gemmery.OperandError, "strides: C"),
        ((x, w), gemmery.OperandError, "shape: a is"),
    ):
        with pytest.raises(error, match=words):
            library.gemm(*arguments)


def test_threads_each_on_their_own_stream(torch, library, tensor, device):
    depth = 8192 if device == "cuda" else 256  # on the GPU, deep enough to need a workspace
    jobs = [(tensor(16, depth), tensor(1024, depth)) for _ in range(4)]
    expected, right = [exact(*job) for job in jobs], []
    torch.get_device_module(device).synchronize()

    def work(index):
        module = torch.get_device_module(device)
        with module.stream(module.Stream()):
            outputs = [library.gemm(jobs[index][0], jobs[index][1].T) for _ in range(50)]
            right.append(all(torch.equal(output, expected[index]) for output in outputs))

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [None, "split_k=4 reduction=stream_k", "split_k=4 reduction=two_stage"]
)
def test_a_graph_captured_on_another_stream_follows_its_inputs(torch, hopper_release, options):
    library = gemmery.load(hopper_release)
    x, w = (torch.zeros(n, 8192, device="cuda").bfloat16() for n in (16, 1024))
    library.gemm(x, w.T, options=options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        out = library.gemm(x, w.T, options=options)
    for _ in range(3):
        x.random_(-2, 3)
        w.random_(-2, 3)
        graph.replay()
        assert torch.equal(out, exact(x, w))


@pytest.mark.gpu
def test_tensors_on_the_wrong_side(torch, hopper_release, cpu_release):
    x = torch.ones(8, 8).bfloat16()
    with pytest.raises(gemmery.DeviceError, match="a is on cpu, and this library is for sm_90a"):
        gemmery.load(hopper_release).gemm(x, x.T)
    with pytest.raises(gemmery.DeviceError, match="a is on cuda:0, and this library is for cpu"):
        gemmery.load(cpu_release.path("s+t/release")).gemm(x.cuda(), x.cuda().T)


@pytest.mark.gpu
def test_cupy_on_its_current_stream_and_in_a_graph(hopper_release):
    cupy = pytest.importorskip("cupy")
    library = gemmery.load(hopper_release)
    a, w = integers((50, 103), "fp16"), integers((70, 103), "fp16", 1)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, weights = cupy.asarray(a), cupy.asarray(w)
        out = library.gemm(x, weights.T)
        assert isinstance(out, cupy.ndarray)
        assert (out.get() == product(a, w.T)).all()
        stream.begin_capture()
        library.gemm(x, weights.T, out=out)
        graph = stream.end_capture()
        x *= -1
        graph.launch(stream)
        assert (out.get() == product(-a, w.T)).all()
