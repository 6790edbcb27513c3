"""A release of a user's kernel takes what its trials covered, and refuses the rest by name."""

import ctypes
import json
import re
import shutil

import numpy as np
import pytest

import gemmery
from gemmery.contracts.limits import Limits, Range
from gemmery.locations import DATA, is_shipped_family
from gemmery.runtime.abi import Binary, PlannedCall, View, declared_arguments
from support import Project

SOURCE = """
#include <math.h>
void leaky(float* y, const float* x, float slope, int step, int rows, int cols) {
  static float line[ROOM];
  for (long r = 0; r < rows; ++r) {
    for (int c = 0; c < cols; ++c) line[c % ROOM] = x[r * cols + c] * (12 / step);
    for (int c = 0; c < cols; ++c) y[r * cols + c] = fmaxf(line[c % ROOM], slope * line[c % ROOM]);
  }
}
"""
REFERENCE = """
import numpy as np
def reference(x, slope, step):
    x = x * (12 // step if step else 0)
    return np.where(x > 0, x, slope * x)
"""
SWEEP = """
kernel:
  source: leaky.c
  entry: leaky
  arguments:
    - {name: y, shape: [rows, cols], role: out}
    - {name: x, shape: [rows, cols]}
    - {name: slope, value: 0.1}
    - {name: step, dtype: int32, value: 4}
    - rows
    - cols
  reference: leaky.py:reference
parameters: {ROOM: 5000}
problems: [{rows: 8, cols: 64}]
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("limits"))
    files = {"leaky.c": SOURCE, "leaky.py": REFERENCE, "any.yaml": SWEEP}
    files["capped.yaml"] = SWEEP + 'restrictions: ["cols <= 5000"]'
    for name, text in files.items():
        (project.folder / name).write_text(text)
    return project


@pytest.fixture(scope="module")
def release(project):
    run = project.scons("sweep=capped.yaml", "package")
    assert "leaky is verified for rows up to 262144, cols up to 5000" in run.output
    return project.path("capped/release")


def leaky(release, rows, cols, **more):
    x = np.full((rows, cols), -1, np.float32)
    return gemmery.load(release).run("leaky", np.empty_like(x), x, **more)


@pytest.mark.slow
def test_a_fault_far_above_the_tuned_sizes_stops_the_release(project):
    run = project.scons("sweep=any.yaml", "package", succeeds=False)
    assert "wrong on fp32 rows=4 cols=16384" in run.stderr
    assert not project.path("any/release/manifest.json").exists()


def test_it_takes_what_was_verified(release):
    assert (leaky(release, 262144, 4) == np.float32(-0.3)).all()
    assert (leaky(release, 3, 5000, slope=-2.0, step=5) == 4).all()
    [limits] = json.loads((release / "manifest.json").read_text())["limits"].values()
    assert limits["sizes"] == {"rows": 262144, "cols": 5000}
    # The kernel is wrong for a slope above 1, and crashes on a step of 0.
    assert (limits["scalars"]["slope"]["most"], limits["scalars"]["step"]["least"]) == (1, 1)


@pytest.mark.parametrize(
    ("rows", "cols", "more", "words"),
    [
        (262145, 1, {}, "rows is 262145, and this kernel was verified up to 262144"),
        (4096, 4096, {}, "spans 16777216 elements"),
        (2, 2, {"slope": 1.5}, "slope is 1.5"),
        (2, 2, {"slope": float("nan")}, "slope is nan"),
        (2, 2, {"step": 0}, "step is 0, and this kernel passed only with step from 1"),
    ],
)
def test_it_refuses_the_rest(release, rows, cols, more, words):
    with pytest.raises(gemmery.UnsupportedError, match=f"unverified: .*{words}"):
        leaky(release, rows, cols, **more)


def test_naming_the_kernel_does_not_lift_its_limits(release):
    [name] = json.loads((release / "manifest.json").read_text())["kernels"]
    with pytest.raises(gemmery.UnsupportedError, match="rows is 262145"):
        leaky(release, 262145, 1, kernel=name)


def test_a_c_caller_that_skips_the_plan_is_refused_too(release):
    binary = Binary(str(next(release.glob("lib/*.so"))))
    arrays = np.zeros((2, 2, 2), np.float32)
    views = [View(each.ctypes.data, "fp32", (2, 2), (2, 1)) for each in arrays]
    arguments = declared_arguments({"slope": "fp32", "step": "int32"}, {"slope": 0, "step": 1})
    call = PlannedCall(binary, views, arguments, operation="leaky")
    ctypes.memset(ctypes.addressof(arguments) + type(arguments).step.offset, 0, 4)
    with pytest.raises(gemmery.UnsupportedError, match="step is 0"):
        call.run([view.address for view in views], 0, 0)


def test_the_limits_of_several_options_keep_the_scalars_that_all_allow():
    first = Limits({"n": 8}, 8, {"a": Range(0, None, (-4,))})
    second = Limits({"n": 4}, 16, {"a": Range(-8, 2, (16,)), "b": Range(1, 1)})
    joined = Limits({"n": 8}, 16, {"a": Range(0, 2, (-4, 16)), "b": Range(1, 1)})
    assert first | second == joined == Limits.from_json(joined.as_json())


def test_only_the_shipped_families_go_without_limits(tmp_path):
    assert all(is_shipped_family(file.parent) for file in DATA.glob("kernels/*/family.py"))
    fork = shutil.copytree(DATA / "kernels/cpu", tmp_path / "cpu")
    assert is_shipped_family(fork)
    (fork / "gemm.hpp").write_text("")
    assert not is_shipped_family(fork)
    assert not is_shipped_family(DATA / "kernels/mine")


QUANTISER = {
    "q.c": """
#include <math.h>
#include <stdint.h>
void quantise(int8_t* y, float* scales, const float* x, int top, int rows, int cols) {
  for (long r = 0; r < rows; ++r) {
    float most = 1e-8f;
    for (int c = 0; c < cols; ++c) most = fmaxf(most, fabsf(x[r * cols + c]));
    scales[r] = most / top;
    for (int c = 0; c < cols; ++c) y[r * cols + c] = (int8_t)(x[r * cols + c] / scales[r]);
  }
}
""",
    "q.py": """
import numpy as np
def reference(x, top):
    scales = abs(x).max(1, initial=1e-8) / top
    return np.rint(x / scales[:, None]), scales
""",
    "q.yaml": """
problems: [{rows: 8, cols: 64}]
kernel:
  source: q.c
  entry: quantise
  reference: q.py
  arguments:
    - {name: y, dtype: int8, shape: [rows, cols], role: out}
    - {name: scales, shape: [rows], role: out}
    - {name: x, shape: [rows, cols]}
    - {name: top, value: 127, others: [7]}
    - rows
    - cols
""",
}


@pytest.mark.slow
def test_the_tolerance_that_a_message_gives_for_one_output_can_be_pasted(project):
    for name, text in QUANTISER.items():
        (project.folder / name).write_text(text)
    run = project.scons("sweep=q.yaml", "bench", succeeds=False)
    stated = re.search(r"`(tolerance: {y: .*?})` would pass", run.output)[1]
    (project.folder / "q.yaml").write_text(f"{QUANTISER['q.yaml']}  {stated}\n")
    project.scons("sweep=q.yaml", "bench")
