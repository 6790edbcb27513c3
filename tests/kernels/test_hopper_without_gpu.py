import json
import os
import re
import shlex
import shutil
import sys

import pytest

import gemmery
from gemmery.authoring import ARCHS, GEMM
from gemmery.families import Families
from gemmery.toolchains.trailer import read_intact
from real_toolchains import toolchain
from support import ROOT, Project, integers, output_of
from variant_sweeps import TILE, write_variant_sweeps

pytestmark = pytest.mark.needs("nvcc")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
SPACES = (
    {"family": "hopper", "tile_m": 128, "tile_n": 256},
    {"family": "hopper", "tile_m": 16, "tile_n": 64, "swap": True, "consumers": 1},
)


def hopper_project(folder):
    project = Project(folder, "sm_90a")
    project.environment |= NO_GPU
    project.write_sweep(*SPACES)
    return project


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = hopper_project(tmp_path_factory.mktemp("hopper"))
    project.run = project.scons("kernels", "export")
    return project


def test_libraries_are_small_spill_nothing_and_load_with_no_driver(built):
    assert "warning" not in built.run.output
    assert len(built.libraries()) == 2
    for path in built.libraries():
        assert path.stat().st_size < 200_000
        assert read_intact(path).resources.spill_bytes == 0
        assert not read_intact(path).resources.compiler_note
        assert gemmery.load(path).kernels == (path.stem,)


@pytest.mark.slow
def test_other_layouts_and_schedules_compile(built):
    teams = {
        "family": "hopper",
        "tile_m": 128,
        "tile_n": 128,
        "ping_pong": True,
        "cluster_m": 2,
        "cluster_n": 2,
    }
    built.write_sweep(teams, name="t", dtype="fp16", layout="crr")
    run = built.scons("sweep=t", "kernels")
    assert run.did == {"compiled": 1}
    [path] = built.libraries("gemm_fp16_crr*")
    assert not read_intact(path).resources.compiler_note
    built.scons("sweep=t", "-c")


@pytest.mark.slow
def test_variants_and_the_tile_family_compile(built):
    """Between them, these take every path that a plain kernel leaves out."""
    write_variant_sweeps(built, "hopper")
    built.write_sweep(TILE | {"pipeline": "comp_async"}, name="t", variant={"streamed": True})
    sweeps = "sweep=v_grouped_silu,v_by_block,t"
    run = built.scons(sweeps, "kernels", "build=variants")
    assert run.did == {"compiled": 3}
    assert "warning" not in run.output
    for path in built.folder.glob("variants/*/kernels/*.so"):
        assert not read_intact(path).resources.compiler_note
        # With block scales, two words spill once for each tile.
        assert read_intact(path).resources.spill_bytes <= 8 * ("scales_block" in path.name)


@pytest.mark.parametrize(
    "toolkit",
    [
        pytest.param("cuda-12.6", marks=pytest.mark.slow),
        pytest.param("cuda-12.8", marks=pytest.mark.exhaustive),
    ],
)
def test_an_older_ptxas_does_not_serialise_wgmma(tmp_path, toolkit):
    project = hopper_project(tmp_path / "p")
    project.environment["NVCC"] = str(toolchain(toolkit) / "bin/nvcc")
    project.scons("kernels", "only=*swap")
    assert not read_intact(*project.libraries()).resources.compiler_note


def test_bench_says_why_it_cannot_run(built):
    assert "cannot measure sm_90a kernels" in built.scons("bench", succeeds=False).stderr


@pytest.mark.exhaustive
def test_bytes_do_not_depend_on_the_folder_or_on_comments(built, tmp_path):
    other = hopper_project(tmp_path / "é $HOME (x)")
    loader = "kernels/common/nvidia/sm90_gemm/loader.cuh"
    other.edit(loader, "#pragma once", "// A remark.\n\n#pragma once")
    other.scons("kernels", "only=*swap")
    [library] = other.libraries()
    assert library.read_bytes() == (built.path("kernels") / library.name).read_bytes()


def test_an_export_builds_alone(built, tmp_path):
    [source] = built.path("s/export").glob("*swap.cu")
    shutil.copy(source, tmp_path)
    output_of(*shlex.split(source.read_text().partition("\n")[0][3:]), cwd=tmp_path)
    assert gemmery.load(tmp_path / f"{source.stem}.so").kernels == (source.stem,)


@pytest.mark.slow
def test_stored_results_are_packaged_unchecked(built):
    """The times are made up: this is about linking two kernels, and about the manifest."""
    built.make_up_results("s", built.libraries("gemm_bf16*"))
    built.scons("package")
    release = built.path("s/release")
    assert '"linked_library_checked": false' in (release / "manifest.json").read_text()
    assert len(gemmery.load(release).kernels) == 2
    [library] = release.glob("lib/*.so")
    assert "cuda" not in output_of("readelf", "-d", library)
    symbols = output_of("nm", "-D", "--defined-only", library).split()[2::3]
    assert len(symbols) == 8
    assert all(symbol.startswith("gemmery_") for symbol in symbols)


def test_a_call_with_no_gpu_is_an_error(built):
    if shutil.which("nvidia-smi"):
        pytest.skip("this machine has a GPU")
    with pytest.raises(gemmery.DeviceError, match="cuda: "):
        gemmery.load(built.libraries()[0]).gemm(integers((8, 8)), integers((8, 8)).T)


SWITCH_DEVICES = """
import ctypes, sys
from gemmery import DeviceError
from gemmery.runtime.abi import Binary, PlannedCall, View
binary, everything = Binary(sys.argv[1]), ctypes.CDLL(None)
strides = (4096, 1), (1, 4096), (4096, 1)
views = [View(i << 32, "bf16", (4096, 4096), s) for i, s in enumerate(strides, start=1)]
for device in (0, 1, 0, 2):
    everything.cudaSetDevice(device)
    try:
        PlannedCall(binary, views).run([view.address for view in views], 0, 0)
    except DeviceError as error:
        everything.puts(str(error).encode())
"""


def test_state_is_kept_for_each_device(built, stand_in_cudart):
    environment = os.environ | stand_in_cudart.environment
    output = output_of(
        sys.executable, "-c", SWITCH_DEVICES, *built.libraries("*128x256*"), env=environment
    )
    assert output.splitlines() == [
        "device 0 allows more",
        "device 0 launches 132",
        "device 1 allows more",
        "device 1 launches 114",
        "device 0 launches 132",
        "arch: this library is for sm_90, and the GPU is sm_80",
    ]


SWITCH_CONTEXTS = """
import ctypes, sys
from gemmery.runtime.abi import Binary, PlannedCall, View
binary, everything = Binary(sys.argv[1]), ctypes.CDLL(None)
strides = (4096, 1), (1, 4096), (3072, 1)
shapes = (1408, 4096), (4096, 3072), (1408, 3072)  # 132 tiles: on the whole device, none streams
views = [View(i << 32, "bf16", *each) for i, each in enumerate(zip(shapes, strides), start=1)]
call = PlannedCall(binary, views, options="split_k=2 reduction=stream_k")
for context, green_sms in ((1, 0), (7, 0), (7, 16), (1, 0), (7, 0), (0, 0)):
    everything.stand_in_set_context(context)
    call.run([view.address for view in views], green_sms, 4 << 32)
    everything.printf(b"in context %d\\n", everything.stand_in_context())
"""


def test_one_plan_runs_in_each_context_and_leaves_it_current(built, stand_in_cudart):
    environment = os.environ | stand_in_cudart.environment
    output = output_of(
        sys.executable, "-c", SWITCH_CONTEXTS, *built.libraries("*128x256*"), env=environment
    )
    assert output.replace("device 0 ", "").replace("\nin", " in").splitlines() == [
        "allows more",
        "launches 132 in context 1",
        "allows more",
        "launches 132 in context 7",
        "allows more",
        "launches 16 in context 7",
        "launches 132 in context 1",
        "launches 132 in context 7",
        "launches 132 in context 1",
    ]


COSTS = """
import json, sys
from gemmery.runtime.abi import Binary, PlannedCall, View
binary = Binary(sys.argv[1])
for (m, n, k), options in json.loads(sys.argv[2]):
    layouts = ((m, k), (k, 1)), ((k, n), (1, k)), ((m, n), (n, 1))
    views = [View(i << 32, "bf16", *each) for i, each in enumerate(layouts, start=1)]
    spelled = " ".join(f"{name}={value}" for name, value in options.items())
    print("cost", PlannedCall(binary, views, options=spelled).cost)
"""


@pytest.mark.parametrize(
    ("space", "pattern"), list(zip(SPACES, ("*128x256*", "*swap"), strict=True))
)
def test_a_shortlist_and_a_compiled_kernel_estimate_alike(built, stand_in_cudart, space, pattern):
    family = Families([ROOT / "kernels"]).named("hopper")
    point = {each.name: each.default for each in family.parameters} | space
    del point["family"]
    kind = {"operation": GEMM, "dtype": "bf16", "layout": "rcr", "arch": ARCHS["sm_90a"]}
    point = family.resolve(point | kind)
    cases = [
        (sizes, {"split_k": split, "reduction": reduction, "order": 16, "pdl": 1})
        for sizes in ((4096, 4096, 4096), (16, 28672, 4096), (300, 1001, 1000), (2304, 2048, 8192))
        for split, reduction in ((1, "two_stage"), (3, "two_stage"), (2, "stream_k"))
    ]
    environment = os.environ | stand_in_cudart.environment
    output = output_of(
        sys.executable, "-c", COSTS, *built.libraries(pattern), json.dumps(cases), env=environment
    )
    estimates = [
        family.estimate(point, options, dict(zip("MNK", sizes, strict=True), batch=1))
        for sizes, options in cases
    ]
    costs = [float(cost) for cost in re.findall(r"cost (\S+)", output)]
    assert costs == pytest.approx(estimates, rel=1e-3)
