"""Unchanged Triton kernels: their spaces, their rebuilds, and what their libraries launch."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import gemmery
from gemmery.errors import InputError, NoKernels
from gemmery.toolchains.disassembly import disassemble
from gemmery.toolchains.trailer import read_intact
from gemmery.toolchains.triton import compiler
from support import ROOT, Project, output_of
from workbench import Workbench

HERE = ROOT / "tests/existing"
Y, X = {"name": "y", "shape": ["m", "n"], "role": "out"}, {"name": "x", "shape": ["m", "n"]}
GAIN = {"name": "gain", "value": 1.0}
SCALE = {
    "entry": "scale",
    "arguments": [Y, X, "None", "y.stride(0)", "x.strides", "n", GAIN],
    "grid": ["ceil_div(n, BLOCK)", "m"],
}
WHOLE_ROWS = {"entry": "whole_rows", "arguments": [Y, X, "n", GAIN], "grid": ["m"]}
BY_DESCRIPTORS = {
    "entry": "by_descriptors",
    "arguments": [Y, X, "m", "n", GAIN],
    "grid": ["ceil_div(n, BLOCK)", "ceil_div(m, BLOCK)"],
    "restrictions": ["n % 4 == 0"],
    "alignment": 16,
}
# Each call is the address of x, the rows, the columns, and the stride of x.
LAUNCH = """
import ctypes, json, sys
from gemmery import GemmeryError
from gemmery.runtime.abi import Binary, PlannedCall, View
binary, everything = Binary(sys.argv[1]), ctypes.CDLL(None)
for x, m, n, stride in json.loads(sys.argv[3]):
    views = [View(1 << 44, "fp32", (m, n), (n, 1)), View(x, "fp32", (m, n), (stride, 1))]
    try:
        PlannedCall(binary, views, operation=sys.argv[2]).run([1 << 44, x], 0, 1 << 45)
    except GemmeryError as error:
        everything.puts(str(error).partition(":")[0].encode())
"""
INSTALLED = sorted({*HERE.glob("installed/*.yaml")} - {*HERE.glob("installed/*_backward.yaml")})
needs_triton = pytest.mark.needs("triton", "nvcc")


def write_sweep(folder, kernel, **keys):
    if not (folder / "rows.py").exists():
        shutil.copy(HERE / "rows.py", folder)
        (folder / "factors.py").write_text("import triton.language as tl\nFACTOR = tl.constexpr(2)")
        (folder / "twice.py").write_text("def reference(x, gain):\n    return 2 * gain * x\n")
    block = {"source": "rows.py", "reference": "twice.py", **kernel}
    sweep = {"kernel": block, "problems": [{"m": 32, "n": 256}], **keys}
    (folder / "s.json").write_text(json.dumps(sweep))
    return folder / "s.json"


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Workbench(tmp_path_factory.mktemp("triton"), "sm_90a")


@pytest.fixture
def launches(stand_in_cudart):
    def launches(bench, operation, *calls):
        arguments = bench.paths[0], operation, json.dumps(calls)
        environment = os.environ | stand_in_cudart.environment
        output = output_of(sys.executable, "-c", LAUNCH, *arguments, env=environment)
        return output.replace(" 8:100000000000", " y").replace(" 4:3f800000", " gain").splitlines()

    return launches


def listing(bench):
    return disassemble(bench.paths[0], bench.steps.selection.arch, bench.steps.toolchain)


def test_the_cpu_and_a_missing_triton_are_told_what_to_do(tmp_path, monkeypatch):
    bench = Workbench(tmp_path)
    write_sweep(tmp_path, SCALE)
    with pytest.raises(NoKernels, match=r"runs only on a GPU.*arch=sm_90a"):
        bench.prepare()
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(InputError, match=r"pip install 'gemmery\[triton\]'"):
        bench.prepare(arch="sm_90a")


@needs_triton
@pytest.mark.xdist_group("triton")
def test_the_autotuners_configs_are_the_default_space(bench):
    def space(**keys):
        write_sweep(bench.folder, SCALE, **keys)
        bench.prepare()
        return {(k.point["BLOCK"], k.point["num_warps"]) for k in bench.steps.selection.kernels}

    assert space() == {(64, 1), (128, 2)}
    assert space(parameters={"num_warps": [4, 8]}) == {(64, 4), (64, 8), (128, 4), (128, 8)}
    assert space(restrictions=["BLOCK > 64"]) == {(128, 2)}


@needs_triton
@pytest.mark.xdist_group("triton")
@pytest.mark.parametrize(
    ("kernel", "parameters", "message"),
    [
        ({"arguments": [Y, X, GAIN]}, {}, "it lists 3, .* takes 8: y, x, bias, y_row"),
        ({}, {"BLOK": 64}, "unknown constexpr or option 'BLOK'.*BLOCK"),
        ({"block": [64]}, {}, "set `num_warps`"),
        ({"arguments": [*SCALE["arguments"], "stream"]}, {}, "takes no stream"),
    ],
)
def test_a_mistake_in_the_block_is_named(bench, kernel, parameters, message):
    write_sweep(bench.folder, SCALE | kernel, parameters=parameters)
    with pytest.raises(InputError, match=message):
        bench.prepare()


@needs_triton
@pytest.mark.slow
@pytest.mark.xdist_group("triton")
def test_each_call_gets_a_binary_whose_assumptions_it_meets(bench, launches):
    write_sweep(bench.folder, SCALE, restrictions=["BLOCK == 64"])
    assert bench.build() == "compiled"
    assert bench.build() == ""
    calls = {
        (0x100, 32, 256, 256): "4x32 blocks of 32: y 8:100 4:100 4:100 4:100 gain 8:0 8:0",
        (0x100, 3, 80, 96): "2x3 blocks of 32: y 8:100 4:50 4:60 4:50 gain 8:0 8:0",
        # The general binary has 64-bit integers.
        (0x104, 32, 256, 256): "4x32 blocks of 32: y 8:104 8:100 8:100 8:100 gain 8:0 8:0",
        (0x100, 32, 256, 257): "4x32 blocks of 32: y 8:100 8:100 8:101 8:100 gain 8:0 8:0",
        (0x100, 1, 7, 99): "1x1 blocks of 32: y 8:100 8:7 8:7 8:7 gain 8:0 8:0",
        (0x100, 2, 64, 1 << 31): "1x2 blocks of 32: y 8:100 8:40 8:80000000 8:40 gain 8:0 8:0",
        (0x100, 70000, 64, 64): "grid",
    }
    assert launches(bench, "scale", *calls) == list(calls.values())
    library = read_intact(bench.paths[0])
    assert library.resources.registers > 0
    assert os.fsencode(bench.folder) not in library.content
    assert "STG.E" in listing(bench)


@needs_triton
@pytest.mark.slow
@pytest.mark.xdist_group("triton")
def test_descriptors_get_scratch_memory_and_a_large_block_gets_shared_memory(bench, launches):
    write_sweep(bench.folder, BY_DESCRIPTORS, parameters={"BLOCK": 128})
    assert bench.build() == "compiled"
    allowed, launch = launches(bench, "by_descriptors", (0x100, 32, 256, 256))
    assert allowed == f"allows {read_intact(bench.paths[0]).resources.shared_bytes}"
    assert launch == "2x1 blocks of 128: y 8:100 4:20 4:100 gain 8:200000000000 8:0"


@needs_triton
@pytest.mark.slow
def test_an_edit_to_an_imported_module_rebuilds_and_an_error_is_that_kernels(tmp_path, launches):
    bench = Workbench(tmp_path, "sm_90a")
    write_sweep(tmp_path, WHOLE_ROWS)
    assert bench.build() == "compiled"
    # The heuristic's result is compiled in, so it holds only for widths of 129 to 256.
    calls = [(0x100, 2, n, n) for n in (128, 129, 257)]
    assert launches(bench, "whole_rows", *calls) == [
        "specialization",
        "2x1 blocks of 128: y 8:100 4:81 gain 8:0 8:0",
        "specialization",
    ]
    bench.write("factors.py", "FACTOR = 2")
    assert bench.build().startswith(f"{tmp_path}/rows.py:29: error: NameError")


@needs_triton
@pytest.mark.slow
@pytest.mark.xdist_group("triton")
def test_a_large_sweep_has_drafts_until_a_kernel_is_needed_in_full(bench, launches):
    parameters = {"num_warps": [1, 2, 4], "num_stages": [1, 2, 3], "maxnreg": [64, 128, 255]}
    two = ["num_warps * 64 == BLOCK", "num_stages == 1", "maxnreg == 64"]
    write_sweep(bench.folder, SCALE, parameters=parameters, restrictions=two)
    assert bench.build() == "compiled"
    assert len(bench.steps.compilation._stencils) == 1
    assert launches(bench, "scale", (0x100, 32, 256, 256))[0].startswith("2x32 blocks of 64: ")
    assert bench.paths.pop(0).stem.encode() not in bench.paths[0].read_bytes()
    calls = (0x100, 32, 256, 256), (0x104, 32, 256, 257)
    tuned, declined = launches(bench, "scale", *calls)
    assert declined == "specialization"
    bench.paths[0] = bench.steps.libraries.built(bench.steps.selection.kernels[1]).whole()
    general = "4x32 blocks of 32: y 8:104 8:100 8:101 8:100 gain 8:0 8:0"
    assert launches(bench, "scale", *calls) == [tuned, general]


@pytest.mark.exhaustive
@needs_triton
def test_tune_reads_a_triton_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(gemmery.TuningError, match="cannot measure sm_90a kernels"):
        gemmery.tune(write_sweep(tmp_path, SCALE), arch="sm_90a", quiet=True)


@needs_triton
@pytest.mark.xdist_group("triton")
def test_an_idle_server_ends_and_a_request_starts_it_again(bench, monkeypatch):
    write_sweep(bench.folder, SCALE)
    bench.prepare()
    server = compiler.triton_process(bench.folder / "rows.py", "scale", bench.steps.selection.arch)
    monkeypatch.setattr(compiler, "_IDLE_SECONDS", 0)
    for _ in range(2):
        assert server.ask("trace", [], []) == ([], "")
        server._timer.join()
        assert server._process.returncode is not None


@pytest.mark.needs("triton", "clang++-22")
@pytest.mark.slow
def test_it_compiles_and_links_for_amd(tmp_path):
    bench = Workbench(tmp_path, "gfx942")
    write_sweep(tmp_path, WHOLE_ROWS)
    assert bench.build() == "compiled"
    library = read_intact(bench.paths[0])
    assert b"amdgcn-amd-amdhsa--gfx942" in library.content
    assert library.resources.registers > 0
    assert "s_endpgm" in listing(bench)


@pytest.mark.exhaustive
@pytest.mark.needs("triton", "nvcc", "liger_kernel", "fla", "einops")
@pytest.mark.parametrize("sweep", INSTALLED, ids=lambda path: path.stem)
def test_an_installed_packages_kernel_compiles_unchanged(tmp_path, sweep):
    assert Workbench(tmp_path, "sm_90a").build(sweep=str(sweep)) == "compiled"


@pytest.mark.gpu
@needs_triton
@pytest.mark.parametrize(
    ("kernel", "parameters"),
    [(SCALE, {}), (WHOLE_ROWS, {}), (BY_DESCRIPTORS, {"BLOCK": [128, 256], "num_ctas": [1, 2]})],
    ids=["scale", "whole_rows", "by_descriptors"],
)
def test_a_release_runs_in_a_graph_and_on_a_new_thread(tmp_path, kernel, parameters):
    torch = pytest.importorskip("torch")
    project = Project(tmp_path, "sm_90a")
    project.scons(f"sweep={write_sweep(tmp_path, kernel, parameters=parameters)}", "-j4", "package")
    for row in project.rows():
        assert row["status"] == "ok" or row["detail"].startswith("shared_memory:")
    library, name = gemmery.load(project.path("s/release")), kernel["entry"]
    x = torch.randn(50, 200, device="cuda")
    y, graph = torch.empty_like(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the first call loads the binary
        library.run(name, y, x, gain=3.0)
    graph.replay()
    assert torch.equal(y, 6 * x)
    with ThreadPoolExecutor() as pool:
        assert torch.equal(pool.submit(library.run, name, y, x).result(), 2 * x)
