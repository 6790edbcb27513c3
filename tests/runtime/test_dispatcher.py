"""Whatever PyTorch's dispatcher is doing, a call gives the right result or a refusal by name."""

import copy
import importlib
import io
import pickle
import shutil
import sys

import pytest

import gemmery
from gemmery import pickles
from gemmery.runtime import plans
from support import ROOT, integers, output_of

pytestmark = pytest.mark.needs("torch")


@pytest.fixture(scope="module")
def torch():
    return importlib.import_module("torch")


@pytest.fixture(scope="module")
def release(cpu_release):
    return cpu_release.path("s+t/release")


@pytest.fixture(scope="module")
def library(release):
    return gemmery.load(release)


@pytest.fixture
def tensor(torch):
    torch.manual_seed(0)
    return lambda *shape: torch.randint(-2, 3, shape).bfloat16()


def tracers(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    return {
        "make_fx": lambda f, *example: make_fx(f)(*example),
        "symbolic": lambda f, *example: make_fx(f, tracing_mode="symbolic")(*example),
        "pre_dispatch": lambda f, *example: make_fx(f, pre_dispatch=True)(*example),
        "functionalize": lambda f, *example: make_fx(torch.func.functionalize(f))(*example),
        "jit": lambda f, *example: torch.jit.trace(f, example),
    }


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@pytest.mark.parametrize("name", ["make_fx", "symbolic", "pre_dispatch", "functionalize", "jit"])
def test_a_trace_holds_the_product(torch, library, tensor, name, mode):
    def products(x, w):
        total = x[:, :8] + 1
        library.gemm(x, w.T, out=total, beta=2)
        return library.gemm(x[1:], w.T), total

    with getattr(torch, mode)():
        traced = tracers(torch)[name](products, tensor(5, 16), tensor(8, 16))
        x, w = tensor(5, 16), tensor(8, 16)
        product, total = traced(x, w)
    assert torch.equal(product, x[1:] @ w.T)
    assert torch.equal(total, x @ w.T + 2 * (x[:, :8] + 1))


def test_wrappers_and_lazy_tensors(torch, library, tensor):
    from torch.testing._internal.two_tensor import TwoTensor

    x, y, w = tensor(8, 16), tensor(8, 16), tensor(8, 16)
    both = library.gemm(TwoTensor(x, y)[4:], w.T)
    assert torch.equal(both.a, x[4:] @ w.T)
    assert torch.equal(both.b, y[4:] @ w.T)
    assert torch.equal(library.gemm(torch._neg_view(x), w.T), -x @ w.T)
    functional = library.gemm(torch._to_functional_tensor(x)[4:], w.T)
    assert torch.equal(torch._from_functional_tensor(functional), x[4:] @ w.T)

    class Marked(torch.Tensor):
        pass

    marked = library.gemm(x.as_subclass(Marked), w.T)
    assert (type(marked), torch.equal(marked, x @ w.T)) == (Marked, True)
    with torch.device("cpu"):
        assert torch.equal(library.gemm(x, w.T), x @ w.T)
    with pytest.raises(gemmery.OperandError, match="strides: A"):
        library.gemm(torch._efficientzerotensor((8, 16), dtype=x.dtype), w.T)
    with pytest.raises(gemmery.OperandError, match="negative bit"):
        library.gemm(x, w.T, out=torch._neg_view(tensor(8, 8)))


def test_fake_tensors_get_shapes_and_the_same_refusals(torch, library):
    with torch._subclasses.FakeTensorMode():
        x, w = torch.empty(3, 5, 16).bfloat16(), torch.empty(8, 16).bfloat16()
        assert library.gemm(x, w.T).shape == (3, 5, 8)
        with pytest.raises(gemmery.OperandError, match="shape: a is"):
            library.gemm(x, w)


@pytest.mark.exhaustive
def test_distributed_tensors(torch, library, tensor, tmp_path, monkeypatch):
    from torch.distributed._functional_collectives import all_gather_tensor
    from torch.distributed.tensor import distribute_tensor, init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    x, w, distributed = tensor(8, 16), tensor(8, 16), torch.distributed
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        gathered = all_gather_tensor(x, 0, distributed.group.WORLD)
        assert torch.equal(library.gemm(gathered[4:], w.T), x[4:] @ w.T)
        with pytest.raises(gemmery.OperandError, match="DTensor"):
            library.gemm(distribute_tensor(x, init_device_mesh("cpu", (1,))), w.T)
    finally:
        distributed.destroy_process_group()


def test_transforms(torch, library, tensor):
    from torch.autograd import forward_ad

    x, w = tensor(3, 4, 16), tensor(8, 16)

    def product(a):
        return library.gemm(a, w.T)

    for axis in range(2):
        assert torch.equal(torch.vmap(product, axis, axis)(x), x @ w.T)
    out = tensor(3, 4, 8)
    torch.vmap(lambda a, c: library.gemm(a, w.T, c))(x, out)
    assert torch.equal(out, x @ w.T)
    with forward_ad.dual_level():
        assert torch.equal(product(x), x @ w.T)
        with pytest.raises(gemmery.OperandError, match="no forward-mode"):
            product(forward_ad.make_dual(x, x))
    for transformed, words in (
        (lambda: torch.func.jvp(product, (x,), (x,)), "no forward-mode"),
        (lambda: torch.func.grad(lambda a: product(a).sum())(x), "torch.func cannot"),
    ):
        with pytest.raises(gemmery.OperandError, match=words):
            transformed()


def test_autocast_and_the_layout_of_the_weights_gradient(torch, library, tensor):
    x, w = tensor(6, 16).float().requires_grad_(), tensor(8, 16).float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = library.gemm(x, w.T), x @ w.T
    assert (found.dtype, torch.equal(found, expected)) == (torch.bfloat16, True)
    gradients = [torch.autograd.grad(y.sum(), (x, w)) for y in (found, expected)]
    assert all(map(torch.equal, *gradients))
    assert gradients[0][1].is_contiguous()


def test_a_second_derivative(torch, library, tensor):
    x, w, seconds = tensor(4, 8).requires_grad_(), tensor(8, 8).requires_grad_(), []
    for multiply in (library.gemm, torch.mm):
        [first] = torch.autograd.grad(multiply(x, w.T).sum(), x, create_graph=True)
        seconds += torch.autograd.grad((first * x).sum(), w)
    assert torch.equal(*seconds)


def test_copying_and_saving_a_module_that_holds_a_release(torch, library, tensor):
    module, file = torch.nn.Identity(), io.BytesIO()
    module.library, module.multiply = library, library.gemm
    torch.save(module, file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    x = tensor(8, 8)
    for twin in (copy.deepcopy(module), saved):
        assert twin.library.kernels == library.kernels
        assert torch.equal(twin.multiply(x, x.T), x @ x.T)


def test_a_pickle_finds_a_release_that_moved_or_says_where_it_was(release, tmp_path, monkeypatch):
    saved = pickle.dumps(gemmery.load(shutil.copytree(release, tmp_path / "old")))
    (tmp_path / "old").rename(tmp_path / "new")
    monkeypatch.setattr(pickles, "libraries", {})
    with pytest.raises(gemmery.LoadError, match=r"old.*load it first"):
        pickle.loads(saved)
    moved = gemmery.load(tmp_path / "new")
    assert pickle.loads(saved) is moved


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("strict", "imports"), [(False, "gemmery, torch"), (True, "torch, gemmery")]
)
def test_an_exported_program_runs_in_a_new_process(torch, library, tmp_path, strict, imports):
    class Layer(torch.nn.Module):
        def forward(self, x, w):
            return library.gemm(x, w.T, alpha=0.5)

    example = torch.ones(4, 16).bfloat16(), torch.ones(8, 16).bfloat16()
    shapes = {0: torch.export.Dim("rows")}, None
    exported = torch.export.export(Layer(), example, dynamic_shapes=shapes, strict=strict)
    torch.export.save(exported, tmp_path / "layer.pt2")
    program = (
        f"import sys, {imports}; ones = torch.ones(8, 16).bfloat16()\n"
        "y = torch.export.load(sys.argv[1]).module()(ones[:7], ones); print(*y.shape, y.unique())"
    )
    printed = output_of(sys.executable, "-c", program, tmp_path / "layer.pt2", cwd=ROOT / "python")
    assert printed.startswith("7 8 tensor([8.]")


@pytest.mark.exhaustive
def test_compile_takes_changing_scalars_and_sizes_that_depend_on_data(torch, library, tensor):
    def chosen_rows(x, w, alpha):
        return library.gemm(x[x[:, 0] > 0], w.T, alpha=alpha)

    compiled = torch.compile(chosen_rows, fullgraph=True, backend="aot_eager")
    x, w = tensor(16, 16), tensor(8, 16)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for alpha in (1.0, 0.5, 2.0, 4):
            assert torch.equal(compiled(x, w, alpha), alpha * x[x[:, 0] > 0] @ w.T)


@pytest.mark.parametrize(("capacity", "most_plans"), [(plans.PlanCache.capacity, 0), (1400, 300)])
def test_a_second_pass_over_many_shapes_finds_its_plans(library, monkeypatch, capacity, most_plans):
    monkeypatch.setattr(plans.PlanCache, "capacity", capacity)
    monkeypatch.setattr(plans, "plans", plans.PlanCache())
    x, w, made = integers((1500, 1)), integers((1, 1)), []
    for m in range(1500):
        library.gemm(x[:m], w)
    add = plans.plans.add
    monkeypatch.setattr(plans.plans, "add", lambda *entry: made.append(add(*entry)))
    for m in range(1500):
        library.gemm(x[:m], w)
    assert len(made) <= most_plans
    assert len(plans.plans.by_key) == min(capacity, 1500)
