"""Unchanged CUDA: public kernels, the examples, and points that the GPU has no room for."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor

import pytest

from existing.scaling import Scaling, X, Y
from gemmery import UnsupportedError
from gemmery.toolchains.trailer import read_intact
from support import ROOT, Project, shared_file
from workbench import Workbench

HERE = ROOT / "tests/existing"


def swept(folder, sweep, *arguments):
    project = Project(folder, "sm_90a")
    project.scons(f"sweep={sweep}", "-j8", *arguments)
    return project.rows(f"{sweep.stem}/results.csv"), project.rows(f"{sweep.stem}/best.csv")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["matmul", "convolution", "reduction"])
def test_a_public_kernel_runs_unchanged(tmp_path, name):
    shared_file(f"cases/existing/{name}.cu")
    rows, [best] = swept(tmp_path, HERE / f"public/{name}.yaml")
    assert best["kernel"]
    assert best["baseline"].startswith("cuBLAS") == (name == "matmul")
    for row in rows:
        assert row["status"] == "ok" or row["detail"].startswith(("threads:", "registers:"))


def test_the_public_matmul_takes_at_most_25_lines():
    assert sum(len(path.read_text().splitlines()) for path in HERE.glob("public/matmul.*")) <= 25


@pytest.mark.gpu
def test_a_point_that_lacks_a_resource_is_declined_by_its_name(tmp_path):
    rows, _ = swept(tmp_path, HERE / "volume.yaml", "package")
    found = {
        (row["parameters"].removeprefix("T=float "), row["width"]): row["detail"].partition(":")[0]
        for row in rows
    }
    assert found == {
        (f"THREADS={threads} HELD={held} STATIC_FLOATS={floats}", width): lack
        for threads, held, floats, lacks in (
            (128, 1, 1, ("", "shared_memory")),
            (128, 1, 20000, ("", "shared_memory")),
            (128, 1, 60000, ("shared_memory", "shared_memory")),
            (1024, 1, 1, ("", "shared_memory")),
            (1024, 100, 1, ("registers", "registers")),
            (2048, 1, 1, ("threads", "threads")),
        )
        for width, lack in zip(("20000", "70000"), lacks, strict=True)
    }


@pytest.mark.needs("nvcc")
def test_static_shared_memory_that_ptxas_refuses_is_no_failure(tmp_path):
    bench = Workbench(tmp_path, "sm_90a")
    variables = {"sweep": str(HERE / "volume.yaml"), "only": "*_60000"}
    assert bench.build(**variables) == "compiled"
    assert b"shared_memory: its static arrays need 240000" in read_intact(*bench.paths).content
    assert "volume.cu" in bench.paths[0].with_suffix(".deps").read_text()
    assert bench.build(**variables) == ""


def outcomes(rows):
    return sorted((row["status"], row["detail"].partition(":")[0]) for row in rows)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "lack"), [("columns", "threads"), ("launcher", "launch")])
def test_partial_results_and_a_launcher_that_takes_no_stream(tmp_path, name, lack):
    rows, _ = swept(tmp_path, HERE / f"{name}.yaml", "package")
    assert outcomes(rows) == [("ok", ""), ("unsupported", lack)]


LINGERING = """\
__constant__ float weight[2];
// The index hides the load from the compiler until the wait is over, so that calls would overlap.
__global__ void scale(const float* x, float* y, int n) {
  long long waited = 0;
  for (const long long start = clock64(); waited < 2000000;) waited = clock64() - start;
  y[threadIdx.x] = weight[waited & 1] * x[threadIdx.x];
}
"""


@pytest.mark.gpu
def test_each_stream_thread_and_graph_gets_its_own_constants(tmp_path):
    torch = pytest.importorskip("torch")
    arguments = [X, Y, "n", {"name": "weight", "shape": [2], "role": "constant"}]
    lib = Scaling(tmp_path, "cu", LINGERING, arguments, {"block": "n", "grid": 1}).library()
    x, ys = torch.ones(32, device="cuda"), torch.zeros(2, 8, 32, device="cuda")
    weights = [torch.full((2,), value, device="cuda") for value in (2.0, 3.0)]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]

    def calls(side):
        with torch.cuda.stream(streams[side]):
            for y in ys[side]:
                lib.run("scale", x, y, weights[side])

    def captured(*sides):
        graph, origin = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=origin):
            for side in sides:
                streams[side].wait_stream(origin)
                calls(side)
            for side in sides:
                origin.wait_stream(streams[side])
        return graph

    def replay(side):
        with torch.cuda.stream(streams[side]):
            graphs[side].replay()

    def check(*jobs, threads=1):
        for _ in range(5):
            ys.zero_()
            torch.cuda.synchronize()
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(lambda side: jobs[side](side), range(len(jobs))))
            torch.cuda.synchronize()
            assert [each.unique().tolist() for each in ys] == [[2], [3]]

    check(calls, calls)
    check(calls, calls, threads=2)
    graphs, branching = [captured(0), captured(1)], captured(0, 1)
    check(lambda _: branching.replay())
    for threads in (1, 2):
        check(replay, replay, threads=threads)
        check(calls, replay, threads=threads)


LAUNCHER = """\
extern "C" int cublasCreate_v2(void**);
__global__ void twice(const float2* x, float2* y) {
  y[threadIdx.x] = {2 * x[threadIdx.x].x, 2 * x[threadIdx.x].y};
}
int scale(const float2* x, float2* y, int n, cudaStream_t stream) {
  if (n % 2) return -1;
  twice<<<1, n / 2, 0, stream>>>(x, y);
  return 0;
}
int main() { return cublasCreate_v2(nullptr); }
"""


@pytest.mark.gpu
def test_a_launcher_loads_without_its_mains_library_and_its_error_is_raised(tmp_path):
    torch = pytest.importorskip("torch")
    lib = Scaling(tmp_path, "cu", LAUNCHER, [X, Y, "n", "stream"]).library()
    assert lib.run("scale", torch.ones(8, device="cuda")).tolist() == [2] * 8
    with pytest.raises(UnsupportedError, match="the entry returned -1"):
        lib.run("scale", torch.ones(7, device="cuda"))


@pytest.mark.exhaustive
def test_a_launch_on_the_modelled_amd_gpu(tmp_path, modelled_rocm):
    project = Project(tmp_path, "gfx942")
    project.use_rocm(modelled_rocm)
    project.scons(f"sweep={HERE / 'columns.yaml'}", "package")
    assert outcomes(project.rows("columns/results.csv")) == [("ok", ""), ("unsupported", "threads")]


@pytest.mark.gpu
def test_the_example(tmp_path):
    rows, _ = swept(tmp_path, ROOT / "examples/existing/smooth/smooth.yaml", "package")
    assert [row["status"] for row in rows] == ["ok"] * 5


@pytest.mark.exhaustive
@pytest.mark.needs("nvcc", "cutlass_library")
def test_the_cutlass_example_compiles(tmp_path):
    sweep = str(ROOT / "examples/existing/cutlass/cutlass.yaml")
    assert Workbench(tmp_path, "sm_90a").build(sweep=sweep, only="*cutlass*N_256*") == "compiled"


@pytest.mark.gpu
def test_cutlass_races_hopper(tmp_path):
    if not importlib.util.find_spec("cutlass_library"):
        pytest.skip("needs nvidia-cutlass")
    rows, _ = swept(tmp_path, ROOT / "examples/existing/cutlass/cutlass.yaml")
    assert {(row["family"], row["status"]) for row in rows} == {("cutlass", "ok"), ("hopper", "ok")}
