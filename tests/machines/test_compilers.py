"""The shipped kernels under each real compiler that the manual lists. Nothing runs on a GPU."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gemmery
from gemmery.toolchains.trailer import read_intact
from real_toolchains import toolchain
from support import ROOT, Project, integers, output_of
from variant_sweeps import SWEEPS_WITHOUT_AMD_KERNELS, TILE
from wheels import assert_auditwheel_agrees

HOPPER = {"family": "hopper", "tile_m": 128, "tile_n": 128}
# Of the plain products, two sweeps have both dtypes and both ways of loading each operand.
VARIANTS = [
    p.stem for p in ROOT.glob("configs/*.yaml") if not p.stem.startswith(("bf16_", "fp16_"))
]
SWEEPS = ["bf16_rcr", "fp16_crr", *sorted(VARIANTS)]
# Each toolkit's nvcc, and the driver that its releases need.
TOOLKITS = {
    "cuda-12.6": ("bin/nvcc", "12.6", "CUDA 12 (525 or later)"),
    "cuda-12.8": ("bin/nvcc", "12.8", "CUDA 12 (525 or later)"),
    "cuda-12.9": ("bin/nvcc", "12.9", "CUDA 12 (525 or later)"),
    "cuda-pip-13": ("nvidia/cu13/bin/nvcc", "13.0", "CUDA 13 (580 or later)"),
}


def with_cuda(folder, toolkit, arch="sm_90a"):
    project = Project(folder / arch, arch)
    nvcc = toolchain(toolkit) / TOOLKITS[toolkit][0]
    project.environment |= {"NVCC": str(nvcc), "CUDA_VISIBLE_DEVICES": ""}
    return project


def with_rocm(folder, clang, arch="gfx942"):
    project = Project(folder / arch, arch)
    project.environment["ROCM_PATH"] = str(toolchain(f"rocm-clang-{clang}"))
    return project


def build_one(project, space):
    project.write_sweep(space)
    assert "warning" not in project.scons("kernels").output
    [library] = project.libraries()
    assert read_intact(library).resources.spill_bytes == 0
    return library


def package(project, library):
    """The times are made up. Gives the manifest's requirements, and the wheel."""
    project.make_up_results("s", [library])
    project.scons("package")
    [wheel] = project.path("s/dist").glob("*.whl")
    return json.loads(project.path("s/release/manifest.json").read_text())["requires"], wheel


def build_one_of_each_sweep(project, refused=()):
    for sweep in SWEEPS:
        words = f"sweep={sweep}", "max_kernels=1", "kernels"
        if sweep in refused:
            refusal = project.scons(*words, succeeds=False).stderr
            assert re.search(f"(none is for arch=|no point is valid on ){project.arch}", refusal)
        else:
            project.scons(*words)
    assert len(project.libraries()) > len(SWEEPS) / 2


@pytest.mark.slow
def test_the_oldest_cuda_builds_a_kernel_that_names_its_driver(tmp_path):
    library = gemmery.load(build_one(with_cuda(tmp_path, "cuda-12.6"), HOPPER))
    if not shutil.which("nvidia-smi"):
        with pytest.raises(
            gemmery.DeviceError, match=r"CUDA 12 \(525 or later\), and this machine"
        ):
            library.gemm(integers((8, 8)), integers((8, 8)).T)


@pytest.mark.slow
def test_the_clang_of_rocm_6_builds_a_kernel(tmp_path):
    project = with_rocm(tmp_path, 17)
    build_one(project, TILE)
    assert "v_mfma_f32_32x32x8_bf16" in project.gemmery("inspect", "sweep=s", "arch=gfx942").stdout


@pytest.mark.exhaustive
@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_each_cuda_makes_a_release_that_names_its_driver_in_c(tmp_path, toolkit):
    _, version, driver = TOOLKITS[toolkit]
    project = with_cuda(tmp_path, toolkit)
    requires, wheel = package(project, build_one(project, HOPPER))
    assert (requires["cuda"], requires["driver"]) == (version, f"an NVIDIA driver for {driver}")
    assert_auditwheel_agrees(wheel)

    release, program = project.path("s/release"), tmp_path / "multiply"
    [library] = release.glob("lib/*.so")
    needed = re.findall(r"NEEDED.*\[(.*)\]", output_of("readelf", "--dynamic", library))
    assert set(requires["libraries"]) == set(needed)
    output_of("gcc", ROOT / "examples/c/multiply.c", f"-I{release}/include", library, "-o", program)
    # CUDA 13 meets a driver for CUDA 12.2, and CUDA 12 meets a library that is no driver.
    newer = version.startswith("13")
    source = Path(__file__).with_name("old_driver.c") if newer else os.devnull
    output_of("gcc", "-shared", "-fPIC", "-xc", source, "-o", tmp_path / "libcuda.so.1")
    environment = os.environ | {"LD_LIBRARY_PATH": f"{tmp_path}:{library.parent}"}
    result = subprocess.run([program], env=environment, capture_output=True, text=True)
    found = "this one stops at CUDA 12.2" if newer else "this machine has none"
    assert f"{driver}, and {found}" in result.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_each_cuda_builds_every_kind_of_kernel(tmp_path, toolkit):
    build_one_of_each_sweep(with_cuda(tmp_path, toolkit))
    build_one(with_cuda(tmp_path, toolkit, "sm_80"), TILE)


@pytest.mark.exhaustive
@pytest.mark.parametrize("clang", [17, 19, 22])
def test_each_clang_makes_a_release_that_names_its_driver(tmp_path, clang):
    project = with_rocm(tmp_path, clang)
    requires, wheel = package(project, build_one(project, TILE))
    assert requires["driver"] == "the amdgpu driver"
    assert "libamdhip64.so.6" in requires["libraries"]
    assert "gfx942-0.1.0-py3-none-manylinux_" in wheel.name
    if not Path("/dev/kfd").exists():
        program = (
            "import sys, gemmery, ml_dtypes, numpy; x = numpy.ones((8, 8), ml_dtypes.bfloat16);"
            "gemmery.load(sys.argv[1]).gemm(x, x.T)"
        )
        command = [sys.executable, "-c", program, project.path("s/release")]
        # conda-forge's runtime needs its own libstdc++, and NumPy would load the system's first.
        libraries = f"{project.environment['ROCM_PATH']}/lib"
        environment = os.environ | {"LD_LIBRARY_PATH": libraries, "PYTHONPATH": project.python_path}
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert "DeviceError: hip: this library needs the amdgpu driver" in result.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("clang", [17, 19, 22])
def test_each_clang_builds_every_kind_of_kernel(tmp_path, clang):
    build_one_of_each_sweep(with_rocm(tmp_path, clang), refused=SWEEPS_WITHOUT_AMD_KERNELS)
    build_one(with_rocm(tmp_path, clang, "gfx90a"), TILE)
    newest = with_rocm(tmp_path, clang, "gfx950")
    if clang >= 20:
        build_one(newest, TILE)
    else:
        newest.write_sweep(TILE)
        assert "cannot build for gfx950" in newest.scons("kernels", succeeds=False).stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("version", [6, 7])
def test_each_hip_python_measures_on_the_model(project, modelled_rocm, version):
    project.arch = "gfx942"
    project.use_rocm(modelled_rocm)
    bindings = toolchain(f"hip-python-{version}")
    project.environment["PYTHONPATH"] = f"{bindings}:{project.python_path}"
    project.environment["LD_LIBRARY_PATH"] = str(modelled_rocm / "lib")
    project.write_sweep(TILE, dtype="fp16")
    assert project.scons("bench").did == {"compiled": 1, "measured": 1, "finals": 1}
    assert project.rows()[0]["status"] == "ok"
