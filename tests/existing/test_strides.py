"""Entries that take their tensors' strides as arguments."""

import numpy as np
import pytest

import gemmery
from existing.scaling import Scaling, write_sweep
from gemmery.errors import InputError
from support import Project

X, Y = {"name": "x", "shape": ["m", "n"]}, {"name": "y", "shape": ["m", "n"], "role": "out"}
ARGUMENTS = X, Y, "m", "n", "x.strides", {"name": "ldy", "dtype": "int32", "value": "y.stride(-2)"}
SOURCE = """\
void scale(const float* x, float* y, int m, int n, long ldx, long step, int ldy) {
  for (int i = 0; i < m; ++i)
    for (int j = 0; j < n; ++j) y[i * ldy + j] = 2 * x[i * ldx + j * step];
}
"""
PROBLEMS = [{"m": 8, "n": 64}]


def test_only_the_axes_whose_strides_are_passed_may_have_gaps(tmp_path):
    shape = ["a", "b", "n"]
    tensors = X | {"shape": shape}, Y | {"shape": shape}
    arguments = *tensors, "a * b", "n", "x.stride(1)", "x.stride(2)", "y.stride(1)"
    problems = [{"a": 2, "b": 3, "n": 8}]
    library = Scaling(tmp_path, "c", SOURCE, arguments, problems=problems).library()
    whole = np.arange(2 * 3 * 16, dtype=np.float32).reshape(2, 3, 16)
    for x in (whole[:, :, :8], whole[:1, :1, :5], whole[:, :1, :8][:1]):
        np.testing.assert_array_equal(library.run("scale", x, np.empty_like(x)), 2 * x)
    with pytest.raises(gemmery.UnsupportedError, match="x has gaps along axis 0"):
        library.run("scale", whole[:, :2], np.empty_like(whole[:, :2]))
    x = np.ones((2, 3, 9), np.float32)[:, :, :8]
    with pytest.raises(gemmery.UnsupportedError, match="each line must start at a multiple of 16"):
        library.run("scale", x, np.empty_like(x))


@pytest.mark.parametrize(
    ("stride", "message"),
    [("z.stride(0)", "unknown tensor 'z'"), ("x.stride(2)", "x has no axis 2")],
)
def test_a_mistaken_stride_is_named(tmp_path, stride, message):
    with pytest.raises(InputError, match=message):
        Scaling(tmp_path, "c", SOURCE, (X, Y, stride), problems=PROBLEMS).prepare()


@pytest.mark.slow
def test_the_trials_catch_a_kernel_that_mixes_its_strides_up(tmp_path):
    project = Project(tmp_path)
    write_sweep(tmp_path, "cpp", SOURCE.replace("i * ldx", "i * ldy"), ARGUMENTS, problems=PROBLEMS)
    assert project.scons("sweep=s.json", succeeds=False).did["failed"] == 1
    write_sweep(tmp_path, "cpp", SOURCE, ARGUMENTS, problems=PROBLEMS)
    project.scons("sweep=s.json")


@pytest.mark.gpu
def test_a_cuda_kernel_takes_strides(tmp_path):
    project, kernel = Project(tmp_path, "sm_90a"), {"grid": [1], "block": [1]}
    kernel["restrictions"] = ["m * n <= 100000"]
    write_sweep(tmp_path, "cu", f"__global__ {SOURCE}", ARGUMENTS, kernel, problems=PROBLEMS)
    project.scons("sweep=s.json")
    assert [row["status"] for row in project.rows()] == ["ok"]
