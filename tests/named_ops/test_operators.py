"""A release's functions, its named operators, its backward and its export, on one build."""

import inspect
import sys
import zipfile
from functools import partial

import numpy as np
import pytest

import gemmery
from support import ROOT, Project, output_of

pytestmark = pytest.mark.needs("torch")
SWEEP = f"sweep={ROOT / 'tests/named_ops/norm.yaml'}"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("norms"))
    project.scons(SWEEP, "package")
    return project


@pytest.fixture
def library(built):
    return gemmery.load(built.path("norm/release"))


@pytest.fixture
def inputs(torch):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in ((5, 24), (24,), (24,))]


def expected(torch, x, weight, bias, eps=1e-5):
    return torch.nn.functional.layer_norm(x, x.shape[1:], weight, bias, eps)


def test_a_repeated_call_follows_its_tensors_and_scalars(torch, library, inputs, launches):
    x, weight, bias = inputs
    for eps in (1e-5, 1e-5, 0.5, 0.5, 1e-5):
        x, y = -x, torch.empty_like(x)
        for (first, second), results in {
            (weight, weight): library.run("layer_norm", x, bias=weight, weight=weight, eps=eps),
            (weight, bias): library.run("layer_norm", x, bias=bias, weight=weight, eps=eps),
            (bias, weight): library.layer_norm(x, bias, weight, eps),
            (bias, bias): library.layer_norm(x, bias, bias, eps, y=y),
        }.items():
            torch.testing.assert_close(results[0], expected(torch, x, first, second, eps))
            torch.testing.assert_close(results[1], x.mean(1))
        assert results[0] is y
        assert y._version == 1
    assert len(launches) == 5 * 4
    with pytest.raises(gemmery.OperandError, match="eps is 'x'"):
        library.layer_norm(x, bias, weight, "x")


def test_each_operator_has_a_schema_and_passes_opcheck(torch, library, inputs):
    norm, scale_up = torch.ops.norms.layer_norm.default, torch.ops.norms.scale_up.default
    assert [each.name for each in norm._schema.arguments] == ["x", "weight", "bias", "eps"]
    assert [each.name for each in norm._schema.returns] == ["y", "mean", "rstd"]
    assert str(scale_up._schema) == "norms::scale_up(Tensor(a0!) y, int times=2) -> ()"
    quick = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(scale_up, (inputs[1], 3), test_utils=quick)
    torch.library.opcheck(norm, [each.requires_grad_() for each in inputs], test_utils=quick)


def test_the_profiler_names_each_call_once(torch, library, inputs):
    library.layer_norm(*inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        library.layer_norm(*inputs)
        torch.ops.norms.layer_norm(*inputs)
    assert [each.name for each in profile.events()].count("norms::layer_norm") == 2


def gradients(torch, function, inputs):
    leaves = [each.clone().requires_grad_() for each in inputs]
    (function(*leaves) ** 3).sum().backward()
    return [each.grad for each in leaves]


def test_autograd_runs_the_backward(torch, library, inputs, launches):
    right = gradients(torch, lambda *given: expected(torch, *given, 0.25), inputs)
    for function in (library.layer_norm, torch.ops.norms.layer_norm):
        found = gradients(torch, lambda *given, f=function: f(*given, 0.25)[0], inputs)
        torch.testing.assert_close(found, right, atol=1e-4, rtol=1e-4)
    assert launches == ["layer_norm", "layer_norm_backward"] * 2
    y, mean, _ = library.layer_norm(inputs[0].requires_grad_(), *inputs[1:])
    assert not mean.requires_grad
    y.sum().backward()  # This gradient is one number, expanded.
    with pytest.raises(gemmery.OperandError, match="no backward for layer_norm_backward"):
        library.run("layer_norm_backward", y, y, inputs[1], mean, mean)


@pytest.mark.slow
def test_operators_compile_and_export(torch, library, inputs, launches):
    torch.library.opcheck(torch.ops.norms.scale_up.default, (inputs[1].clone(), 3))
    leaves = [each.clone().requires_grad_() for each in inputs]
    torch.library.opcheck(torch.ops.norms.layer_norm.default, leaves)

    def model(x, weight, bias):
        y = torch.ops.norms.layer_norm(x, weight, bias, eps=0.25)[0]
        return library.layer_norm(y, bias, weight)[0]

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    launches.clear()
    found = gradients(torch, compiled, inputs)
    assert launches == ["layer_norm"] * 2 + ["layer_norm_backward"] * 2
    torch.testing.assert_close(found, gradients(torch, model, inputs))
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, *given: model(*given)})
    program = torch.export.export(module(), tuple(inputs)).run_decompositions()
    assert torch.ops.norms.layer_norm.default in [node.target for node in program.graph.nodes]
    torch.testing.assert_close(program.module()(*inputs), model(*inputs))


def test_a_shipped_call_is_an_operator_too(torch, cpu_release):
    gemmery.load(cpu_release.path("s+t/release"))
    a, b = (torch.randint(-2, 3, (n, 16)).bfloat16() for n in (3, 8))
    assert torch.equal(torch.ops.demo.gemm(a, b.T, alpha=2.0), 2 * a @ b.T)
    torch.library.opcheck(
        torch.ops.demo.linear.default,
        (a.requires_grad_(), b),
        test_utils=("test_schema", "test_autograd_registration", "test_faketensor"),
    )
    methods = {name for name, _ in inspect.getmembers(gemmery.Library, inspect.isfunction)}
    lacking = {name for name in methods if name[0] != "_" and not hasattr(torch.ops.demo, name)}
    assert lacking == {"run", "select", "preshuffle", "pack_weight", "streamed_gemm"}


def test_the_wheel_has_a_typed_and_documented_function(built, tmp_path):
    zipfile.ZipFile(next(built.path("norm/dist").glob("*.whl"))).extractall(tmp_path)
    program = """
import inspect, numpy, norms
print(inspect.signature(norms.layer_norm, eval_str=True), inspect.getdoc(norms.layer_norm))
print(norms.scale_up(numpy.ones(3, "float32"), times=1))
"""
    shown = output_of(sys.executable, "-c", program, cwd=tmp_path)
    assert "(x: ~Array, weight: ~Array, bias: ~Array, eps: float = 1e-05, **more: Any)" in shown
    assert '-> tuple[~Array, ~Array, ~Array] Normalises each row, as in "x \\ rstd".' in shown
    assert "rstd: fp32 of shape (rows)" in shown
    assert str(np.ones(3)) in shown
    assert (tmp_path / "norms/py.typed").exists()


@pytest.mark.needs("kernels")
def test_hugging_faces_package_loads_an_export(torch, built, inputs, tmp_path, caplog):
    words = "export", built.path("norm/release"), "--format", "kernels", "--output", tmp_path
    built.gemmery(*words, "--name", "exported")
    from kernels import get_local_kernel

    module = get_local_kernel(tmp_path, backend="cpu")
    assert not caplog.records
    torch.testing.assert_close(module.layer_norm(*inputs)[0], expected(torch, *inputs))
    torch.testing.assert_close(torch.ops.exported.layer_norm(*inputs)[0], expected(torch, *inputs))
    (tmp_path / "build/torch-cpu/_gemmery").rename(tmp_path / "theirs")
    assert "no export made it" in built.gemmery(*words, succeeds=False).stderr


@pytest.mark.exhaustive
def test_a_derived_reference_finds_a_dropped_term(project):
    for file in ("norm.c", "norm.py", "norm.yaml"):
        text = (ROOT / "tests/named_ops" / file).read_text()
        text = text.replace("    reference: norm.py:layer_norm_backward\n", "")
        (project.folder / file).write_text(text.replace("BUG: 0", "BUG: [0, 1]"))
    project.scons("sweep=norm.yaml", "only=*backward*", succeeds=False)
    rows = project.rows("norm/results.csv")
    assert [row["status"] for row in rows] == ["ok", "wrong"]
    assert "of dx are out of tolerance" in rows[1]["detail"]


@pytest.mark.exhaustive
def test_sizes_that_are_passed_and_a_gradient_that_accumulates(torch, project):
    project.scons(f"sweep={ROOT / 'tests/named_ops/pool.yaml'}", "package")
    library = gemmery.load(project.path("pool/release"))

    def reference(x, bias=0, *, copies):
        return ((x[:, :3] - x[:, 3:]).sum(1) + bias).repeat_interleave(copies)

    for function in (library.pool, torch.ops.pools.pool):
        for copies, count in ((2, 2), (3, 2), (3, 1)):
            given = [torch.randn(5, 6), torch.randn(5)][:count]
            ours, theirs = (partial(each, copies=copies) for each in (function, reference))
            torch.testing.assert_close(ours(*given), theirs(*given))
            found, right = (gradients(torch, each, given) for each in (ours, theirs))
            torch.testing.assert_close(found, right, atol=1e-4, rtol=1e-4)
    with pytest.raises(gemmery.OperandError, match="pool also needs copies"):
        library.pool(given[0])
