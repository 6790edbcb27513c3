"""Composable Kernel's eleven functions."""

import ctypes
import json
import shutil
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_void_p

import numpy as np
import pytest

from support import KINDS, Project, integers, output_of, product

UNPADDED = {"family": "tile", "tile_m": 64, "tile_n": 128, "tile_k": 32, "pipeline": "compv4"}


def load(path, folder):
    """A copy, so that it starts uninitialised."""
    library = ctypes.CDLL(shutil.copy(path, folder))
    library.dispatcher_get_kernel_name.restype = c_char_p
    library.dispatcher_export_registry_json.restype = c_char_p
    library.dispatcher_is_supported.argtypes = [c_int64] * 3
    library.dispatcher_select_kernel.argtypes = [*[c_int64] * 3, c_char_p, c_int]
    library.dispatcher_run_gemm.argtypes = [*[c_void_p] * 3, *[c_int64] * 3, c_void_p]
    return library


def multiply(library, m, n, k):
    """The return code, the time, and whether the product is right."""
    _, dtype, layout, _ = library.dispatcher_get_kernel_name().decode().split("_", 3)
    a = np.asarray(integers((m, k), dtype), order="C" if layout[0] == "r" else "F")
    b = np.asarray(integers((k, n), dtype, 1), order="C" if layout[1] == "r" else "F")
    c, time = np.full((m, n), np.nan, a.dtype), c_float()
    code = library.dispatcher_run_gemm(*(x.ctypes.data for x in (a, b, c)), m, n, k, byref(time))
    return code, np.sign(time.value), np.array_equal(c, product(a, b))


def config(library):
    numbers = [c_int(-1) for _ in range(9)]
    return library.dispatcher_get_kernel_config(*map(byref, numbers)), [n.value for n in numbers]


@pytest.mark.parametrize(("dtype", "layout"), KINDS)
def test_every_dtype_and_layout(cpu_build, tmp_path, dtype, layout):
    library = load(*cpu_build.libraries(f"gemm_{dtype}_{layout}_*"), tmp_path)
    assert library.dispatcher_init() == 0
    assert multiply(library, 5, 70, 33) == (0, 1, True)


def test_before_during_and_after_initialisation(cpu_build, tmp_path):
    [path] = cpu_build.libraries("gemm_fp16_rcr_*")
    library, buffer = load(path, tmp_path), ctypes.create_string_buffer(8)
    assert output_of("nm", "-D", "--defined-only", path).count(" dispatcher_") == 11
    assert library.dispatcher_get_kernel_name().decode() == path.stem
    assert json.loads(library.dispatcher_export_registry_json())["kernels"] == []
    assert library.dispatcher_get_kernel_count() == library.dispatcher_is_supported(8, 8, 8) == 0
    assert multiply(library, 8, 8, 8)[0] == config(library)[0] == -1
    assert library.dispatcher_select_kernel(8, 8, 8, buffer, 8) == -1

    assert library.dispatcher_initialize() == library.dispatcher_initialize() == 0
    assert library.dispatcher_get_kernel_count() == library.dispatcher_is_supported(8, 8, 8) == 1
    assert library.dispatcher_is_supported(8, 0, 8) == 0
    assert (library.dispatcher_select_kernel(8, 8, 8, buffer, 8), buffer.value) == (0, b"gemm_fp")
    for index, to, size, code in (
        (0, buffer, 3, 0),
        (1, buffer, 8, -1),
        (0, None, 8, -1),
        (0, buffer, 0, -1),
    ):
        assert library.dispatcher_get_kernel_name_at(index, to, size) == code
    assert buffer.value == b"ge"
    assert library.dispatcher_get_kernel_config(*[None] * 9) == 0
    assert library.dispatcher_run_gemm(None, None, None, 8, 8, 8, None) == -1

    library.dispatcher_cleanup()
    assert (library.dispatcher_is_supported(8, 8, 8), library.dispatcher_get_kernel_count()) == (
        0,
        1,
    )


@pytest.mark.parametrize("arch", ["gfx942", pytest.param("sm_80", marks=pytest.mark.gpu)])
def test_a_tile_kernel_declines_by_composable_kernels_rule(tmp_path, request, arch):
    project = Project(tmp_path / "project", arch)
    if arch == "gfx942":
        project.use_rocm(request.getfixturevalue("modelled_rocm"))
    project.write_sweep(UNPADDED)
    project.scons("kernels")
    library = load(*project.libraries(), tmp_path)
    library.dispatcher_initialize()
    assert multiply(library, 7, 128, 64) == (0, 1, True)
    assert multiply(library, 64, 136, 64) == multiply(library, 64, 128, 72) == (-2, -1, False)
    assert config(library) == (0, [64, 128, 32, 32, 32, 16, 2, 2, 1])
    registry = json.loads(library.dispatcher_export_registry_json())
    assert registry["metadata"]["total_kernels"] == 1
    algorithm = registry["kernels"][0]["algorithm"]
    assert (algorithm["wave_shape"], algorithm["double_buffer"]) == ({"m": 2, "n": 2, "k": 1}, True)


@pytest.mark.gpu
def test_a_hopper_kernel(hopper_build, tmp_path):
    library = load(hopper_build.libraries("gemm_fp16_crr_*")[0], tmp_path)
    library.dispatcher_initialize()
    assert multiply(library, 131, 77, 203) == (0, 1, True)
