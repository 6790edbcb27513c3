import shlex
import shutil

import numpy as np
import pytest

import gemmery
from gemmery.bench.devices.cpu import CpuDevice, describe_cpu
from gemmery.runtime.abi import Binary
from gemmery.runtime.dtypes import numpy_type
from gemmery.runtime.processor import supported_instruction_sets
from random_trials import passed, random_trials
from support import KINDS, ROOT, integers, output_of, product


@pytest.mark.parametrize(("dtype", "layout"), KINDS)
def test_edge_cases(cpu_build, dtype, layout):
    [path] = cpu_build.libraries(f"gemm_{dtype}_{layout}_*")
    binary, device = Binary(str(path)), CpuDevice(describe_cpu())
    assert list(binary.traits) == [path.stem]
    [record] = passed(device, binary, random_trials(dtype, layout, 60))
    assert record.taken == 63


def try_every_kernel(project, count):
    assert len(project.libraries()) == count
    for path in project.libraries():
        dtype, layout = path.stem.split("_")[1:3]
        trials = random_trials(dtype, layout, 20)
        [record] = passed(CpuDevice(describe_cpu()), Binary(str(path)), trials)
        assert record.taken == 23


@pytest.mark.parametrize("isa", supported_instruction_sets()[:-1])
def test_older_instruction_sets(project, isa):
    dtype = "bf16" if "v4" in isa else "fp16"
    project.write_sweep({"family": "cpu", "block_k": 64}, dtype=dtype, layout=["rcr", "crr"])
    project.scons("kernels", f"isa={isa}")
    assert {Binary(str(p)).traits[p.stem]["isa"] for p in project.libraries()} == {isa}
    try_every_kernel(project, 2)


def test_a_wide_micro_tile_with_a_narrow_edge(project):
    project.write_sweep({"family": "cpu", "block_k": 64, "micro_m": 4, "micro_vectors": 3})
    project.scons("kernels")
    try_every_kernel(project, 1)


def test_few_rows_without_packing(project):
    space = {"family": "cpu", "packed": False, "block_n": 96, "block_k": 64, "micro_m": 3}
    project.write_sweep(space, dtype=["fp16", "bf16"], layout=["rcr", "rrr"])
    project.scons("kernels", "-j2")
    try_every_kernel(project, 4)


@pytest.mark.parametrize("on", ["a model", "hardware"])
def test_amx(project, on):
    isa = "x86-64-v4-amx" if on == "hardware" else "x86-64-v4-bf16"
    if isa not in supported_instruction_sets():
        pytest.skip(f"this processor cannot run {isa}")
    if on == "a model":
        model = ROOT / "tests/kernels/amx_model.hpp"
        shutil.copy(model, project.folder / "kernels/common/cpu/product/amx.hpp")
        project.edit("kernels/cpu/family.py", '== "x86-64-v4-amx"', f'== "{isa}"')
    space = {"family": "cpu", "block_m": 64, "block_n": 96, "block_k": 64, "micro_m": 32}
    project.write_sweep(space, layout=["rcr", "crr"])
    project.scons("kernels", f"isa={isa}", "-j2")
    try_every_kernel(project, 2)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("factor", [1, 0.5, 1.5, 3, 1.0078125, 2**-10, 100])
def test_every_value_is_widened_and_rounded_as_numpy_does(cpu_build, dtype, factor):
    """Subnormals, ties, overflow, infinities and NaNs included. AVX512-BF16 has no subnormals."""
    library = gemmery.load(*cpu_build.libraries(f"gemm_{dtype}_rrr_*"))
    every = np.arange(2**16, dtype=np.uint16).view(numpy_type(dtype)).reshape(1, -1)
    found = library.gemm(np.full((1, 1), factor, every.dtype), every)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float32) * np.float32(factor)
        if dtype == "bf16" and "x86-64-v4-bf16" in supported_instruction_sets():
            exact[np.minimum(abs(exact), abs(every.astype(np.float32))) < 2.0**-126] = 0
        expected = exact.astype(every.dtype)
        assert np.array_equal(found.astype(np.float32), expected.astype(np.float32), equal_nan=True)


@pytest.mark.slow
def test_more_than_two_to_the_31_outputs(cpu_release):
    a, w = integers((32769, 16)), integers((65536, 16), seed=1)
    out = gemmery.load(cpu_release.path("s+t/release")).gemm(a, w.T)
    assert np.array_equal(out[-3:], product(a[-3:], w.T))


def test_an_export_builds_with_its_first_line_and_gives_the_same_bits(cpu_build, tmp_path):
    [source] = cpu_build.path("s/export").glob("gemm_bf16_rcr_*")
    shutil.copy(source, tmp_path)
    output_of(*shlex.split(source.read_text().partition("\n")[0][3:]), cwd=tmp_path)
    a = np.random.default_rng(0).normal(size=(100, 200)).astype(numpy_type("bf16"))
    exported, built = (
        gemmery.load(f / f"{source.stem}.so") for f in (tmp_path, cpu_build.path("kernels"))
    )
    assert np.array_equal(exported.gemm(a, a.T), built.gemm(a, a.T))


@pytest.mark.needs("aarch64-linux-gnu-g++", "qemu-aarch64")
def test_arm(project):
    project.environment["CXX"] = "aarch64-linux-gnu-g++"
    project.write_sweep({"family": "cpu", "micro_m": 6, "micro_vectors": 4})
    project.scons("kernels", "isa=armv8-a")
    [library] = project.libraries()
    program = project.folder / "multiply"
    sources = ("-x", "c", ROOT / "examples/c/multiply.c", "-x", "none", library)
    output_of("aarch64-linux-gnu-g++", f"-I{ROOT}/kernels/common", *sources, "-o", program)
    assert "gave 2 20 2 47" in output_of("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program)
    if "armv8-a" not in supported_instruction_sets():
        with pytest.raises(gemmery.DeviceError, match="is for aarch64"):
            gemmery.load(library)


def test_tile_schedules(tmp_path):
    source = ROOT / "tests/kernels/schedule_check.cpp"
    output_of("g++", "-std=c++17", "-O1", f"-I{ROOT}/kernels", source, "-o", tmp_path / "check")
    assert output_of(tmp_path / "check") == "3888 schedules are sound\n"
