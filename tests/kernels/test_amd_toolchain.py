"""The real compiler's output for the three AMD archs. Nothing here runs on a GPU."""

import functools
import re
import shutil

import pytest

import gemmery
from gemmery.archs import arch_named
from gemmery.toolchains import hip
from gemmery.toolchains.disassembly import disassemble
from gemmery.toolchains.discovery import toolchain_for
from gemmery.toolchains.trailer import read_intact
from support import ROOT, Project, integers, output_of
from variant_sweeps import NARROW, SWEEPS_WITHOUT_AMD_KERNELS, TILE

pytestmark = pytest.mark.needs("clang++-22", "hip")
# Between them, both dtypes and both ways of loading each operand.
SWEEPS = {"gfx90a": "fp16_crr", "gfx942": "bf16_rcr", "gfx950": "bf16_rrr"}
INSTRUCTIONS = {  # by warp tile
    "gfx90a": {"32x32x16": "32x32x8f16", "16x16x32": "16x16x16f16"},
    "gfx942": {"32x32x16": "32x32x8_bf16", "16x16x32": "16x16x16_bf16"},
    "gfx950": {"32x32x16": "32x32x16_bf16", "16x16x32": "16x16x32_bf16"},
}


toolchain_of = functools.cache(toolchain_for)


def machine_code(path, arch):
    return disassemble(path, arch_named(arch), toolchain_of(arch_named(arch)))


@pytest.mark.parametrize(
    "arch",
    [
        pytest.param(a, marks=pytest.mark.slow if a == "gfx942" else pytest.mark.exhaustive)
        for a in INSTRUCTIONS
    ],
)
def test_the_shipped_kernels_load_use_mfma_and_spill_nothing(tmp_path, arch):
    project = Project(tmp_path / "project", arch)
    assert "warning" not in project.scons(f"sweep={SWEEPS[arch]}", "kernels").output
    assert len(project.libraries()) == 8
    for path in project.libraries():
        assert gemmery.load(path).kernels == (path.stem,)
        code, resources = machine_code(path, arch), read_intact(path).resources
        assert set(re.findall(r"v_mfma_f32_(\w+)", code)) == {INSTRUCTIONS[arch][path.stem[-8:]]}
        assert "global_load_dwordx4" in code
        assert not re.search(r"scratch_|buffer_(load|store)", code)
        assert resources.spill_bytes == 0
        assert 32 < resources.registers <= 512
        assert 8192 < resources.shared_bytes <= 65536


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", INSTRUCTIONS)
@pytest.mark.parametrize("sweep", sorted(path.stem for path in ROOT.glob("configs/*.yaml")))
def test_no_kernel_of_any_shipped_sweep_spills(tmp_path, arch, sweep):
    if (arch, sweep) == ("gfx90a", "fp8"):
        pytest.skip("gfx90a has no fp8")
    if sweep in SWEEPS_WITHOUT_AMD_KERNELS:
        pytest.skip("it has no AMD kernels")
    project = Project(tmp_path / "project", arch)
    project.scons(f"sweep={sweep}", "kernels")
    spills = {path.stem: read_intact(path).resources.spill_bytes for path in project.libraries()}
    assert set(spills.values()) == {0}, spills


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("amd"), "gfx942")
    project.write_sweep(TILE, dtype="fp8", variant={"scales": "block"})
    project.scons("kernels")
    return project


def test_fp8_has_its_instruction_and_the_archs_encoding(built):
    [path] = built.libraries("*fp8*")
    assert "v_mfma_f32_32x32x16_fp8_fp8" in machine_code(path, "gfx942")
    assert b'"dtype": "e4m3fnuz"' in path.read_bytes()


def test_a_shallow_warp_tile_keeps_its_loads_in_registers(built):
    built.write_sweep(TILE | NARROW | {"warp_tile_k": 16}, name="shallow")
    built.scons("sweep=shallow", "kernels")
    [path] = built.libraries("*16x16x16")
    assert read_intact(path).resources.spill_bytes == 0


def test_without_the_gpu_bench_and_calls_say_why(built):
    if shutil.which("rocminfo"):
        pytest.skip("this machine may have an AMD GPU")
    assert "cannot measure gfx942 kernels: " in built.scons("bench", succeeds=False).stderr
    a, scale = integers((8, 16), "e4m3fnuz"), integers((8, 1), "fp32")
    with pytest.raises(gemmery.DeviceError, match="hip: "):
        gemmery.load(*built.libraries("*fp8*")).scaled_gemm(a, a.T, scale, scale[0])


@pytest.mark.slow
def test_blocks_per_unit_gets_its_own_file_and_a_release_links(built):
    """The times are made up: this is about the files."""
    space = TILE | {
        "tile_m": 256,
        "tile_n": 128,
        "tile_k": 16,
        "pipeline": "mem",
        "epilogue": "default",
    }
    for blocks in (1, 4):
        built.write_sweep(space | {"k_block_per_cu": blocks}, name="t", dtype="fp16")
        assert built.scons("sweep=t", "kernels").did == {"compiled": 1}
    [loose], [tight] = built.libraries("*fp16*"), built.libraries("k_block_per_cu_4/*")
    assert loose.name == tight.name
    assert read_intact(tight).resources.registers <= 128 < read_intact(loose).resources.registers

    built.make_up_results("t", [tight])
    built.scons("sweep=t", "package")
    assert gemmery.load(built.path("t/release")).kernels == (tight.stem,)
    [library] = built.path("t/release/lib").glob("*.so")
    assert "libamdhip64" in output_of("readelf", "-d", library)


def test_only_the_flags_that_the_compiler_takes_are_used():
    flags = hip.hip_toolchain(arch_named("gfx942"), False).flags
    assert "-amdgpu-function-calls=false" in flags
    assert "-amdgpu-coerce-illegal-types=1" not in flags


def test_rocm_comes_before_the_systems_clang(monkeypatch, tmp_path):
    compiler = tmp_path / "bin/amdclang++"
    compiler.parent.mkdir()
    compiler.touch(0o755)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    assert hip.find_hip_compiler() == (str(compiler), tmp_path)
