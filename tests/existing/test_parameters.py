"""A parameter takes effect, or the build says why it does not."""

import pytest

from existing.scaling import LOOP, Scaling, write_sweep
from gemmery.errors import InputError
from support import Project

slow, nvcc, hip = pytest.mark.slow, pytest.mark.needs("nvcc"), pytest.mark.needs("clang++-22")
BLOCKS = {"BLOCK": [16, 32]}
HEAD = "void scale(const float* x, float* y, int n)"
TILED = (
    "for (int at = 0; at < n; at += BLOCK)"
    " for (int i = at; i < n && i < at + BLOCK; ++i) y[i] = 2 * x[i];"
)
GEOMETRY = {"block": 128, "grid": "ceil_div(n, 128)"}


def each(*cases):
    """The first is quick enough for every run."""
    marks = {"cu": [slow, nvcc], "hip": [pytest.mark.exhaustive, hip]}
    return [cases[0], *(pytest.param(*c, marks=marks.get(c[0], slow)) for c in cases[1:])]


@pytest.mark.parametrize(
    ("language", "before", "message"),
    each(
        ("c", "#define BLOCK 64", "defines the parameter BLOCK itself; put that definition within"),
        ("cpp", '#include "own.h"', "defines the parameter BLOCK itself"),
        (
            "cpp",
            "constexpr int BLOCK = 64;",
            "k.cpp:1: error: this line defines the parameter BLOCK",
        ),
        ("c", "enum { BLOCK = 64 };", "k.c:1: error: this line defines the parameter BLOCK"),
        ("c", "#undef BLOCK\nenum { BLOCK = 64 };", "undefines the parameter BLOCK"),
        ("cu", "#ifdef __CUDA_ARCH__\n#define BLOCK 64\n#endif", "defines the parameter BLOCK"),
        ("cu", "const int BLOCK = 64;", "k.cu:1: error: this line defines the parameter BLOCK"),
        ("hip", '#include "own.h"', "defines the parameter BLOCK itself"),
    ),
)
def test_a_value_of_the_sources_own_is_refused(tmp_path, language, before, message):
    (tmp_path / "own.h").write_text("#undef BLOCK\n#define BLOCK 64\n")
    source = f"{before}\n{HEAD} {{ {TILED} }}"
    assert message in Scaling(tmp_path, language, source, parameters={"BLOCK": 16}).build()


@slow
def test_a_default_a_header_and_tidying_up_are_taken(tmp_path):
    (tmp_path / "step.h").write_text("enum { kStep = STEP };")
    source = '#ifndef BLOCK\n#define BLOCK 64\n#endif\n#include "step.h"\n'
    source += f"static const int factors[] = {{2, kStep}};\n{HEAD} {{ {TILED} y[0] = factors[n]; }}"
    parameters = BLOCKS | {"STEP": [1, 2], "LIMIT": [32, 64]}
    bench = Scaling(
        tmp_path, "c", source + "\n#undef BLOCK\n",
        parameters=parameters, restrictions=["LIMIT == 2 * BLOCK"],
    )  # fmt: skip
    assert bench.build() == "compiled"


def test_a_misspelt_parameter_stops_the_first_compile(tmp_path):
    source = f"// BLOKC\n#ifndef BLOCK\n#define BLOCK 8\n#endif\n{HEAD} {{ {TILED} }}"
    bench = Scaling(tmp_path, "c", source, parameters={"BLOKC": [1, 2]})
    with pytest.raises(InputError, match=r"parameters\.BLOKC: it has no effect.*mean 'BLOCK'"):
        bench.build()
    assert not any(path.exists() for path in bench.paths)


@pytest.mark.parametrize(
    ("language", "source"),
    each(
        ("c", f"{HEAD} {{ if (BLOCK > 99) y[0] = 0; else {LOOP} }}"),
        ("cpp", f"{HEAD} {{\n#ifdef TILED\n{TILED}\n#else\n{LOOP}\n#endif\n}}"),
        ("cpp", f"void other(float* x, float* y, int n) {{ {TILED} }}\n{HEAD} {{ {LOOP} }}"),
        (
            "cu",
            f"__global__ void other(float* x) {{ *x = BLOCK; }}\n__global__ {HEAD} {{ {LOOP} }}",
        ),
        ("hip", f"__global__ {HEAD} {{ if (BLOCK > 99) y[0] = 0; else {LOOP} }}"),
    ),
)
def test_a_parameter_of_code_that_never_runs_is_refused(tmp_path, language, source):
    kernel = GEOMETRY if "__global__" in source else {}
    bench = Scaling(tmp_path, language, source, kernel=kernel, parameters=BLOCKS)
    for _ in ("compiled", "up to date"):
        with pytest.raises(InputError, match=r"parameters\.BLOCK: it has no effect"):
            bench.build()


@pytest.mark.parametrize(
    ("language", "source"),
    [
        pytest.param("cu", f"__global__ {HEAD} {{ {TILED} }}", marks=[slow, nvcc]),
        pytest.param(
            "hip", f"__global__ {HEAD} {{ {TILED} }}", marks=[pytest.mark.exhaustive, hip]
        ),
    ],
)
def test_a_parameter_of_the_gpus_code_is_taken(tmp_path, language, source):
    bench = Scaling(tmp_path, language, source, kernel=GEOMETRY, parameters=BLOCKS)
    assert bench.build() == "compiled"


@pytest.mark.exhaustive
def test_a_parameter_may_matter_at_only_some_points(tmp_path):
    source = f"{HEAD} {{\n#if TILED\n{TILED}\n#else\n{LOOP}\n#endif\n}}"
    bench = Scaling(tmp_path, "c", source, parameters={"TILED": [0, 1]} | BLOCKS)
    assert bench.build(only="*TILED_0*") == bench.build() == "compiled"


@slow
@pytest.mark.parametrize("target", ["kernels", "package"])
def test_nothing_is_measured_or_shipped_with_an_idle_parameter(tmp_path, target):
    project = Project(tmp_path)
    write_sweep(tmp_path, "c", f"{HEAD} {{ (void)BLOCK; {LOOP} }}", parameters=BLOCKS)
    run = project.scons("sweep=s.json", target, succeeds=False)
    assert "s.json: parameters.BLOCK: it has no effect" in run.output
    assert not project.path("s/best.csv").exists()
    assert not project.path("s/release").exists()
