"""Unchanged C and C++, from a sweep to a release."""

import json
import shlex
import shutil

import numpy as np
import pytest

import gemmery
from gemmery.pytorch.coverage import spans
from support import ROOT, Project, integers, output_of, product

SUMS = """\
#include <stdexcept>
#define n 3  // a source's own macros must not reach Gemmery's code
float table[8];
template <int Parts>
void kernel(float* partial, const float* x, double* scratch, int count, float scale) {
  if (count < 0) throw std::runtime_error("count");
  for (int part = 0; part < Parts; ++part) scratch[part] = 0;
  for (int i = 0; i < count / STEP * STEP; ++i) scratch[i % Parts] += x[i] * table[i % n];
  for (int part = 0; part < Parts; ++part) partial[part] = scale * scratch[part];
}
"""


def write(project, **files):
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content)
        (project.folder / "configs" / name.replace("_", ".")).write_text(text)


@pytest.mark.slow
def test_the_example_is_rebuilt_exactly_and_its_release_takes_new_sizes(tmp_path):
    project = Project(tmp_path)
    shutil.copytree(ROOT / "examples/existing/smooth", tmp_path / "my $ files")
    command = ("sweep=my $ files/smooth.yaml", "problems=3000x5", "max_kernels=1")
    assert project.scons(*command, "package").did["compiled"] == 1
    lib = gemmery.load(project.path("smooth/release"))
    x, weights = (np.random.default_rng(0).normal(size=n).astype(np.float32) for n in (777, 4))
    y = lib.run("smooth", np.empty_like(x), x, weights)
    np.testing.assert_allclose(y, np.convolve(x, weights)[:777], atol=1e-5)
    with pytest.raises(gemmery.UnsupportedError, match="alignment: x must start at a multiple"):
        lib.run("smooth", y[:-1], x[1:], weights)

    project.edit("my $ files/smooth.c", "tap < taps", "tap < taps - 1")
    run = project.scons(*command, succeeds=False)
    assert (run.did["compiled"], run.did["failed"]) == (1, 1)


@pytest.mark.exhaustive
def test_a_kernel_that_is_right_at_some_sizes_is_told_how_to_say_so(tmp_path):
    project = Project(tmp_path)
    arguments = [
        {"name": "total", "shape": ["Parts"], "role": "out", "reduce": "sum"},
        {"name": "x", "shape": ["n"]},
        {"name": "table", "shape": [3], "role": "constant"},
        {"name": "scratch", "dtype": "fp64", "shape": ["Parts"], "role": "workspace"},
        {"name": "count", "value": "n"},
        {"name": "scale", "value": 2.0},
    ]
    kernel = {
        "source": "sums.cpp",
        "entry": "kernel<Parts>",
        "name": "sums",
        "reference": "sums.py",
    }
    sweep = {
        "kernel": kernel | {"arguments": arguments},
        "parameters": {"Parts": 5, "STEP": 4},
        "problems": [{"n": 4000}],
    }
    reference = "import numpy\ndef reference(x, table, count, scale):\n"
    reference += "    return scale * (x @ numpy.resize(table, count))\n"
    write(project, sums_cpp=SUMS, sums_py=reference, s_yaml=sweep)
    assert "say which under `restrictions:`" in project.scons(succeeds=False).stdout

    write(project, s_yaml=sweep | {"restrictions": ["n % STEP == 0"]})
    project.scons("package")
    lib, total = gemmery.load(project.path("s/release")), np.empty(1, np.float32)
    x, table = np.arange(12, dtype=np.float32), np.array([1, 0, 0], np.float32)
    assert lib.run("sums", total, x, table, scale=0.5) == 9
    with pytest.raises(gemmery.UnsupportedError, match="this kernel needs n % STEP == 0"):
        lib.run("sums", total, x[:10], table)


@pytest.mark.exhaustive
def test_a_release_keeps_the_kernel_that_takes_the_most_sizes(tmp_path):
    project = Project(tmp_path)
    source = """void copy(int* y, const int* x, int n) {
      for (volatile int wait = 0; wait < 200000 * (STEP == 1); ++wait) continue;
      for (int i = 0; i < n / STEP * STEP; ++i) y[i] = x[i];
    }"""
    x = {"name": "x", "dtype": "int32", "shape": ["n"]}
    arguments = [x | {"name": "y", "role": "out"}, x, "n"]
    sweep = {
        "kernel": {"source": "c.c", "entry": "copy", "reference": "c.py", "arguments": arguments},
        "parameters": {"STEP": [1, 4]},
        "restrictions": "n % STEP == 0",
        "problems": [{"n": 64}],
    }
    write(project, c_c=source, c_py="def reference(x): return x", s_yaml=sweep)
    project.scons("package")
    lib, values = gemmery.load(project.path("s/release")), np.arange(7, dtype=np.int32)
    assert list(lib.run("copy", np.zeros_like(values), values)) == list(values)


ONLY_C = """\
#include <complex.h>
#include <stdlib.h>
#include "beside.h"
static int class[4];
void turn(int rows, int columns, double new[restrict rows][columns], int* this, float angle) {
  double complex* by = malloc(sizeof *by);
  *by = cexp(I * angle);
  for (int i = 0; i < rows; ++i) {
    this[i] = class[i % 4] + OFFSET + zero;
    for (int j = 0; j < columns; ++j) new[i][j] = creal(*by * new[i][j]);
  }
  free(by);
}
int main(void) { return 1; }
"""


@pytest.mark.slow
def test_c_that_is_not_valid_cpp_with_several_outputs_and_a_header(tmp_path):
    project = Project(tmp_path)
    arguments = [
        "rows",
        "columns",
        {"name": "x", "dtype": "fp64", "shape": ["rows", "columns"], "role": "inout"},
        {"name": "labels", "dtype": "int32", "shape": ["rows"], "role": "out"},
        {"name": "table", "dtype": "int32", "shape": [4], "role": "constant", "symbol": "class"},
        {"name": "angle", "value": 0.5},
    ]
    kernel = {"source": "turn.c", "entry": "turn", "reference": "turn.py", "arguments": arguments}
    reference = "import numpy\ndef reference(x, table, angle, rows):\n"
    reference += "    return x * numpy.cos(angle), numpy.resize(table, rows) + 1\n"
    sweep = {"kernel": kernel, "parameters": {"zero": 0}, "problems": "9x20"}
    write(project, turn_c=ONLY_C, beside_h="#define OFFSET 1", turn_py=reference, s_yaml=sweep)
    project.scons("bench", "export")
    [exported] = project.path("s/export").glob("*.cpp")
    output_of(*shlex.split(exported.read_text().splitlines()[0][3:]), cwd=exported.parent)
    x, labels = np.ones((2, 3)), np.empty(2, np.int32)
    lib = gemmery.load(exported.with_suffix(".so"))
    lib.run("turn", x, labels, np.arange(4, dtype=np.int32), angle=2)
    np.testing.assert_allclose(x, np.cos(2))
    assert list(labels) == [1, 2]

    write(project, beside_h="#define OFFSET 2")
    assert "9 of 9 elements of labels differ" in project.scons(succeeds=False).output
    write(project, s_yaml=sweep | {"kernel": kernel | {"arguments": arguments[1:]}})
    assert "s.yaml kernel.entry:1:" in project.scons(succeeds=False).output


GEMM = """\
#include <stdint.h>
#include <stdlib.h>
static float wide(uint16_t x) { union { uint32_t i; float f; } u = {x * 65536u}; return u.f; }
void gemm(const uint16_t* restrict a, const uint16_t* b, uint16_t* c, int m, int n, int k) {
  union { float f; uint32_t i; }* sum = malloc(sizeof *sum);
  for (int i = 0; i < m * n; ++i) {
    sum->f = 0;
    for (int j = 0; j < k; ++j) sum->f += wide(a[i / n * k + j]) * wide(b[i % n * k + j]);
    c[i] = (sum->i + 0x7fff + (sum->i >> 16 & 1)) >> 16;
  }
  free(sum);
}
"""


@pytest.mark.exhaustive
def test_a_gemm_in_c_races_a_family_and_declines_what_it_has_no_argument_for(tmp_path):
    project = Project(tmp_path)
    write(project, gemm_c=GEMM)
    kernel = {"source": "gemm.c", "entry": "gemm", "operation": "gemm", "arguments": list("ABCMNK")}
    project.write_sweep({"family": "faulty", "fault": "none"}, kernel=kernel)
    project.scons()
    assert {row["family"]: row["status"] for row in project.rows()} == {
        "own_gemm": "ok",
        "faulty": "ok",
    }
    lib = gemmery.load(*project.libraries("*own_gemm*"))
    a = integers((8, 16))
    np.testing.assert_array_equal(lib.gemm(a, a.T), product(a, a.T))
    with pytest.raises(gemmery.UnsupportedError, match="strides: A has gaps"):
        lib.gemm(a[:, :8], a[:, :8].T)
    with pytest.raises(gemmery.UnsupportedError, match="alpha == 1"):
        lib.gemm(a, a.T, alpha=2)


@pytest.mark.exhaustive
def test_a_gemm_of_your_own_is_released_alone_and_kept_out_of_models(project):
    (project.folder / "mm.cpp").write_text(
        "void mm(const _Float16* a, const _Float16* b, _Float16* c, long m, long n, long k) {\n"
        "  for (long i = 0; i < m * n; ++i) {\n"
        "    float sum = 0;\n"
        "    for (long j = 0; j < k; ++j) sum += float(a[i / n * k + j]) * b[i % n * k + j];\n"
        "    c[i] = sum;\n"
        "  }\n"
        "}\n"
    )
    kernel = {"source": "mm.cpp", "entry": "mm", "operation": "gemm", "arguments": [*"ABCMNK"]}
    sweep = {"dtype": "fp16", "layout": "rcr", "kernel": kernel, "problems": "16x16x16"}
    sweep["restrictions"] = ["M <= 64", "N <= 64", "K <= 64"]
    (project.folder / "mm.json").write_text(json.dumps(sweep))
    project.scons("sweep=mm.json", "package")
    library, a = gemmery.load(project.path("mm/release")), np.ones((8, 16), np.float16)
    assert (library.gemm(a, a.T) == 16).all()
    assert library._release.choices
    assert not spans(library._release.choices, "gemm", "fp16", "rcr", (None, 16, 16))
