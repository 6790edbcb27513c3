"""PyTorch extensions as kernels. Most of the time goes to PyTorch's headers, so sources are few."""

import json
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import numpy as np
import pytest

import gemmery
from existing.scaling import X, Y, ones
from existing.signatures import Block
from gemmery.errors import InputError
from gemmery.runtime.elf import read_library
from gemmery.runtime.libtorch import load_pytorch, pytorch_requirement
from support import ROOT, Project, integers, output_of, product

torch = pytest.importorskip("torch")
VERSION = torch.__version__.partition("+")[0]
RETURNED = Y | {"role": "return"}

# `how` chooses what becomes of the two results. Each is allocated before the one that precedes it.
RETURNING = """\
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>

std::tuple<at::Tensor, int, std::optional<at::Tensor>> f(
    const at::Tensor& x, std::optional<at::Tensor> bias, at::Tensor absent, int64_t how,
    const std::string& word, at::IntArrayRef sizes, const at::Scalar& half) {
  static at::Tensor kept;
  TORCH_CHECK(how != 4, "four is ", "unlucky");
  TORCH_CHECK(word == "a \\"word\\"" && sizes == x.sizes() && !absent.defined());
  at::Tensor first = at::zeros_like(x), second = at::empty_like(x);
  if (how == 1) std::swap(first, second);
  first.copy_(bias ? x.add(*bias) : x).mul_(N * half.toDouble());
  second.fill_(how == 3 ? kept.sum().item() : at::Scalar(int64_t(first.data_ptr()) % 4096));
  if (how == 2) kept = first;
  return {how == 5 ? first.to(at::kDouble) : how == 6 ? first.slice(0, 1) : first, 0, second};
}
"""


@pytest.fixture(scope="module")
def returning(tmp_path_factory):
    arguments = [
        X | {"shape": ["n", 2], "strided": True},
        {"name": "bias", "shape": [2], "optional": True},
        "None",
        {"name": "how", "value": 0},
        {"text": 'a "word"'},
        ["n", 2],
        "1 / 2",
        RETURNED | {"shape": ["n", 2]},
        RETURNED | {"shape": ["n", 2], "name": "z"},
    ]
    files, folder = {"f.cpp": RETURNING}, tmp_path_factory.mktemp("returning")
    return Block(folder, files, {"arguments": arguments}, parameters={"N": 4}).libraries()[0]


@pytest.mark.slow
def test_returned_tensors_are_written_in_place_unless_that_would_mix_them_up(returning):
    x = torch.arange(16.0).view(4, 4)[:, :2]
    y, z = returning.run("f", x=x, bias=torch.ones(2))
    assert torch.equal(y, 2 * (x + 1))
    assert (z == y.data_ptr() % 4096).all()
    y, z = returning.run("f", x=x, how=1)
    assert torch.equal(y, 2 * x)
    assert (z == z.data_ptr() % 4096).all()


@pytest.mark.slow
def test_a_tensor_that_the_extension_keeps_does_not_share_the_callers_memory(returning):
    x = np.ones((4, 2), np.float32)
    y, _ = returning.run("f", x=x, how=2)
    assert (y == 2).all()
    y[:] = 0
    assert (returning.run("f", x=x, how=3)[1] == 16).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "message"),
    [(4, 'threw "four is unlucky"$'), (5, "y with another dtype"), (6, r"\(3, 2\), not \(4, 2\)")],
)
def test_a_failed_check_or_a_wrong_result_raises(returning, how, message):
    with pytest.raises(gemmery.UnsupportedError, match=message):
        returning.run("f", x=torch.ones(4, 2), how=how)


STABLE = """\
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

using torch::stable::Tensor;

std::vector<Tensor> f(Tensor& out, const Tensor& x) {
  STD_TORCH_CHECK(x.numel() != 6, "six");
  const float* from = static_cast<const float*>(x.data_ptr());
  for (int i = 0; i < out.numel(); ++i)
    static_cast<float*>(out.data_ptr())[i] = T * from[i] * from[out.numel() + i];
  return {out};
}

STABLE_TORCH_LIBRARY(twice, m) { m.def("f(Tensor out, Tensor x) -> Tensor[]"); }
"""


def test_the_stable_abi_needs_only_a_pytorch_that_is_no_older(tmp_path):
    arguments = [Y | {"name": "out"}, X | {"shape": ["2 * n"]}, RETURNED]
    keys = {"parameters": {"T": 3}, "flags": ["-DTORCH_TARGET_VERSION=0x020a000000000000ULL"]}
    bench = Block(tmp_path, {"f.cpp": STABLE}, {"arguments": arguments}, **keys)
    [library] = bench.libraries()
    assert [[*each] for each in library.run("f", x=2 * ones(4))] == [[12, 12]] * 2
    assert not hasattr(torch.ops.twice, "f")
    with pytest.raises(gemmery.UnsupportedError, match="six"):
        library.run("f", x=ones(6))
    content = bench.paths[0].read_bytes()
    assert pytorch_requirement(read_library(content), content) == "torch>=2.10"


def test_another_pytorch_is_refused(tmp_path):
    load_pytorch(tmp_path, "torch>=2.7.0")
    for requirement in ("torch==2.7.0", "torch>=2.100.0"):
        with pytest.raises(gemmery.LoadError, match=f"needs {requirement}, and this is {VERSION}"):
            load_pytorch(tmp_path, requirement)


def test_only_a_source_that_always_uses_pytorch_needs_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    guarded = "#ifndef A_H\n#define A_H\n#ifdef WITH_TORCH\n#include <torch/all.h>\n#endif\n#endif"
    bench = Block(tmp_path, {"f.cpp": '#include "a.h"'}, {"arguments": [X, Y]})
    bench.write("a.h", guarded)
    bench.prepare()
    bench.write("a.h", guarded.replace("#endif", "#endif\n#include <ATen/ATen.h>", 1))
    with pytest.raises(InputError, match="a PyTorch extension, and PyTorch is not installed"):
        bench.prepare()


@pytest.mark.skipif(bool(torch.version.cuda), reason="needs PyTorch's build for the cpu")
def test_a_gpu_needs_pytorchs_build_for_it(tmp_path):
    bench = Block(tmp_path, {"f.cu": "#include <torch/all.h>"}, {"arguments": [X, Y]}, "sm_90a")
    with pytest.raises(InputError, match="arch=sm_90a needs PyTorch's build for CUDA"):
        bench.prepare()


@pytest.mark.exhaustive
def test_a_source_that_needs_all_of_pytorch_and_pybind11_gets_it(tmp_path):
    source = """\
#include <torch/extension.h>
struct Holder : torch::CustomClassHolder {};
torch::Tensor f(torch::Tensor x) { return torch::nn::functional::relu(x); }
static auto registry = torch::RegisterOperators().op("whole::old", &f);
TORCH_LIBRARY(whole, m) { m.class_<Holder>("Holder"), m.def("f", f); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { py::class_<Holder>(m, "Holder"), m.def("f", &f); }
"""
    [library] = Block(tmp_path, {"f.cpp": source}, {"arguments": [X, RETURNED]}).libraries()
    assert library.run("f", torch.tensor([-1.0, 2.0])).tolist() == [0, 2]
    assert not hasattr(torch.ops.whole, "f")
    assert not hasattr(torch.ops.whole, "old")


USE_THE_WHEEL = """\
import sys
sys.path.insert(0, sys.argv[1])
sys.modules["gemmery"] = None
import tuned, torch
x, bias = torch.randn(33, 70, device=sys.argv[2]), torch.randn(70, device=sys.argv[2])
gelu = lambda z: torch.nn.functional.gelu(z, approximate="tanh")
torch.testing.assert_close(tuned.run("bias_gelu", x=x, bias=bias), gelu(x + bias))
torch.testing.assert_close(tuned.run("bias_gelu", x=x), gelu(x))
if x.is_cuda:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = tuned.run("bias_gelu", x=x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, gelu(x))
"""


@pytest.mark.parametrize(
    "arch",
    [
        pytest.param("cpu", marks=pytest.mark.exhaustive),
        pytest.param("sm_90a", marks=pytest.mark.gpu),
    ],
)
def test_the_example_ships_as_a_wheel_that_names_pytorch_and_no_folder(tmp_path, arch):
    project = Project(tmp_path, arch)
    shutil.copytree(ROOT / "examples/existing/bias_gelu", tmp_path / "example")
    narrowed = "dtype=fp32", "release_name=tuned", "problems=64x256", "max_kernels=1"
    project.scons("sweep=example/bias_gelu.yaml", *narrowed, "package", "-j2")
    [path] = project.path("bias_gelu").rglob("*manylinux*.whl")
    with zipfile.ZipFile(path) as wheel:
        contents = {name: wheel.read(name) for name in wheel.namelist()}
        wheel.extractall(tmp_path / "site")
    metadata = next(contents[name] for name in contents if name.endswith("METADATA"))
    assert f"Requires-Dist: torch=={VERSION}\n" in metadata.decode()
    for folder in (tmp_path, ROOT, torch.__path__[0], sysconfig.get_path("include")):
        assert not [name for name in contents if str(folder).encode() in contents[name]]
    device = "cpu" if arch == "cpu" else "cuda"
    output_of(sys.executable, "-c", USE_THE_WHEEL, tmp_path / "site", device)


BINDING = """\
#include <torch/extension.h>
void launch(const float* x, float* y, int n);
torch::Tensor f(torch::Tensor x) {
  TORCH_CHECK(x.is_cuda());
  torch::Tensor halves = x / 2, y = torch::zeros_like(x);
  launch(halves.data_ptr<float>(), y.data_ptr<float>(), x.numel());
  return y;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("f", &f); }
"""
ON_THE_DEFAULT_STREAM = """\
#include <cuda_fp16.h>
static __global__ void add(const float* x, float* y, int n) {
  const __half one = 1.f;
  for (long i = threadIdx.x; i < n; i += BLOCK) y[i] += float(one + one) * x[i];
}
void launch(const float* x, float* y, int n) {
  add<<<1, BLOCK>>>(x, y, n);
  cudaDeviceSynchronize();
}
"""


@pytest.mark.gpu
def test_an_extension_that_uses_the_default_stream_runs_on_the_callers(tmp_path):
    project, files = Project(tmp_path, "sm_90a"), {"k.cu": ON_THE_DEFAULT_STREAM, "f.cpp": BINDING}
    Block(tmp_path, files, {"arguments": [X, RETURNED]}, parameters={"BLOCK": 64})
    project.scons("sweep=s.json", "-j2")
    assert [row["status"] for row in project.rows()] == ["ok"]
    library = gemmery.load(project.libraries()[0])
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        x = torch.randn(1000, device="cuda")
        assert torch.equal(library.run("f", x), x)


@pytest.mark.exhaustive
def test_an_extension_may_implement_gemm_and_be_debugged_and_exported(tmp_path):
    source = "at::Tensor f(at::Tensor a, at::Tensor b) { return torch::mm(a, b); }"
    (tmp_path / "f.cpp").write_text(f"#include <torch/script.h>\n{source}")
    block = {"source": "f.cpp", "entry": "f", "operation": "gemm"}
    block["arguments"] = ["A", "B", {"name": "C", "role": "return"}]
    sweep = {"kernel": block, "dtype": "bf16", "layout": "rcr", "problems": "16x24x32"}
    (tmp_path / "s.json").write_text(json.dumps(sweep))
    project, a, b = Project(tmp_path), integers((5, 8)), integers((7, 8), seed=1).T
    project.scons("sweep=s.json", "debug=1", "kernels", "export")
    [exported] = tmp_path.glob("build/*/s/export/*.cpp")
    command = exported.read_text().partition("\n")[0].removeprefix("// ")
    subprocess.run(command, shell=True, cwd=exported.parent, check=True)
    for path in (exported.with_suffix(".so"), *tmp_path.glob("build/*/kernels/*.so")):
        np.testing.assert_array_equal(gemmery.load(path).gemm(a, b), product(a, b))
