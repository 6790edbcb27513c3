"""Several dtypes and sources, optional tensors, real values, set-up functions and flags."""

import json
import subprocess

import numpy as np
import pytest

import gemmery
from existing.scaling import X, Y, ones
from existing.signatures import ARGUMENTS, REFERENCE, Block, write_blend
from gemmery.calls.expressions import solve_sizes
from gemmery.errors import InputError
from support import Project, output_of
from workbench import Workbench

COPY = "void f(const float* x, float* y, int n) { for (int i = 0; i < n; ++i) y[i] = x[i]; }"


def check_blend(library, dtype=np.float32, place=lambda x: x, fetch=lambda x: x):
    random, scope = np.random.default_rng(0), {}
    exec(REFERENCE, scope)
    x, ids = random.normal(size=(5, 9)).astype(dtype), random.integers(2**32, size=5, dtype="u4")
    for bias, shift in ((x[0] + 1, 3), (None, 1)):
        given = {"x": x, "bias": bias, "mask": x > 0, "ids": ids}
        tensors = {name: place(each) for name, each in given.items() if each is not None}
        found = library.run("blend", **tensors, shift=shift)
        expected = scope["reference"](**given, shift=shift, scale=1 / 3)
        for each, right in zip(map(fetch, found), expected, strict=True):
            assert each.dtype == right.dtype or right.dtype.kind == "f"
            np.testing.assert_allclose(each, right, 1e-6 * (right.dtype.kind == "f"), 1e-6)


@pytest.mark.parametrize("language", ["c", pytest.param("cpp", marks=pytest.mark.exhaustive)])
def test_a_kernel_with_every_kind_of_argument(tmp_path, language):
    bench = Workbench(tmp_path)
    write_blend(tmp_path, language)
    assert bench.build(dtype="fp64") == "compiled"
    check_blend(library := gemmery.load(bench.paths[0]), np.float64)
    with pytest.raises(gemmery.OperandError, match="shift"):
        library.run("blend", x=np.ones((1, 2)), mask=np.ones((1, 2), bool), ids=np.ones(1, "u4"))


@pytest.mark.exhaustive
def test_it_passes_the_trials_and_ships_and_a_wrong_hash_does_not(tmp_path):
    project = Project(tmp_path)
    write_blend(tmp_path, "c")
    project.scons("sweep=s.json", "package", "export")
    for dtype in (np.float32, np.float64):
        check_blend(gemmery.load(project.path("s")), dtype)
    exported = next(project.path("s/export").glob("*fp32*"))
    command = exported.read_text().partition("\n")[0].removeprefix("// ")
    subprocess.run(command, shell=True, cwd=exported.parent, check=True)
    check_blend(gemmery.load(exported.with_suffix(".so")))
    project.edit("more/helpers.c", "x * 2654435761u", "(x & 0x7fffffff) * 2654435761u")
    assert "of hashes differ" in project.scons("sweep=s.json", "dtype=fp32", succeeds=False).output


@pytest.mark.exhaustive
@pytest.mark.parametrize(("language", "arch"), [("cu", "sm_90a"), ("hip", "gfx942")])
def test_device_code_may_call_into_another_source(tmp_path, language, arch):
    bench = Workbench(tmp_path, arch)
    write_blend(tmp_path, language)
    assert bench.build(dtype="fp32") == "compiled"
    assert "hold_constants" not in output_of("strings", bench.paths[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize(("suffix", "arch"), [("cu", "sm_90a"), ("hip", "gfx942")])
def test_a_parameter_may_act_in_any_one_of_the_gpus_sources(tmp_path, suffix, arch):
    kernel = (
        "static __global__ void k(float* y) {{ *y = {}; }}\nvoid {}(float* y) {{ k<<<1, 1>>>(y); }}"
    )
    include = "#include <hip/hip_runtime.h>\n" * (suffix == "hip")
    files = {
        "f.cpp": 'void a(float*), b(float*);\nextern "C" int c(void);\n'
        "void f(const float*, float* y, void*) { a(y), b(y + c()); }",
        f"a.{suffix}": include + kernel.format(1, "a"),
        f"b.{suffix}": include + kernel.format("VALUE", "b"),
        "c.c": "int c(void) { int new = 1; return new; }",
    }
    bench = Block(
        tmp_path, files, {"arguments": [X, Y, "stream"]}, arch, parameters={"VALUE": [2, 3]}
    )
    assert bench.build() == "compiled"
    bench.steps.check_parameters()


@pytest.mark.gpu
def test_every_kind_of_argument_on_a_gpu(tmp_path):
    import torch

    project = Project(tmp_path, "sm_90a")
    write_blend(tmp_path, "cu", parameters={"MATH": ["", "--fmad=false -maxrregcount=64"]})
    project.scons("sweep=s.json", "dtype=fp32", "-j2")
    assert [row["status"] for row in project.rows()] == ["ok"] * 2
    place, fetch = lambda x: torch.from_numpy(x).cuda(), lambda x: x.cpu().numpy()
    check_blend(gemmery.load(project.libraries()[0]), np.float32, place, fetch)


TRITON = """\
import triton
import triton.language as tl

@triton.jit
def blend(x, bias, mask, ids, y, hashes, inverse, m, n, shift, scale,
          HAS_BIAS: tl.constexpr, NUM_SMS: tl.constexpr, BLOCK: tl.constexpr):
    for row in range(tl.program_id(0), m, NUM_SMS):
        tl.store(hashes + row, tl.load(ids + row) * 2654435761)
        for start in range(0, n, BLOCK):
            i = start + tl.arange(0, BLOCK)
            at = row.to(tl.int64) * n + i
            z, kept = tl.load(x + at, i < n), tl.load(mask + at, i < n)
            if HAS_BIAS:
                z += tl.load(bias + i, i < n)
            tl.store(y + at, tl.where(kept, z * scale + i % 4 + shift, 0), i < n)
            tl.store(inverse + at, kept == 0, i < n)
"""


def write_triton_blend(folder):
    write_blend(folder, "c")
    (folder / "t.py").write_text(TRITON)
    sweep = json.loads((folder / "s.json").read_text())
    arguments = [*ARGUMENTS[:-2], {"name": "HAS_BIAS", "value": "bias is not None"}]
    del sweep["kernel"]["setup"]
    sweep["kernel"] |= {"source": "t.py", "arguments": arguments, "grid": ["num_sms"]}
    (folder / "s.json").write_text(json.dumps(sweep | {"parameters": {"BLOCK": 128}}))


@pytest.mark.exhaustive
def test_triton_is_compiled_with_and_without_an_optional_tensor(tmp_path):
    pytest.importorskip("triton")
    bench = Workbench(tmp_path, "sm_90a")
    write_triton_blend(tmp_path)
    assert bench.build(dtype="fp32") == "compiled"
    assert "NUM_SMS_132" in bench.units[0].kernel
    assert all(f'"HAS_BIAS": {x}' in bench.units[0].text for x in (0, 1))


@pytest.mark.gpu
def test_every_kind_of_argument_in_triton(tmp_path):
    import torch

    project = Project(tmp_path, "sm_90a")
    write_triton_blend(tmp_path)
    project.scons("sweep=s.json", "dtype=fp32", "-j2")
    place, fetch = lambda x: torch.from_numpy(x).cuda(), lambda x: x.cpu().numpy()
    check_blend(gemmery.load(project.libraries()[0]), np.float32, place, fetch)


def test_a_set_up_function_runs_again_when_its_numbers_change_and_flags_are_parameters(tmp_path):
    source = """\
static int calls, length;
bool prepare(int n) { return ++calls, length = n, n != 3; }
void f(const float* x, float* y, float half) { *y = calls, y[1] = length, y[2] = half * FLAG; }
"""
    kernel = {"arguments": [X, Y, "0.5 * n ** -1"], "setup": "prepare(n)"}
    parameters = {"OPTIONS": ["-DFLAG=16", "-O1 -DFLAG=32"]}
    first, second = Block(tmp_path, {"f.cpp": source}, kernel, parameters=parameters).libraries()
    results = [[*first.run("f", ones(n))[:3]] for n in (8, 8, 4)]
    assert results == [[1, 8, 1], [1, 8, 1], [2, 4, 2]]
    assert second.run("f", ones())[2] == 2
    with pytest.raises(gemmery.UnsupportedError, match="the set-up function returned 0"):
        first.run("f", ones(3))


def test_a_size_follows_from_an_extent_that_is_linear_in_it():
    assert solve_sizes([("h * (d + 1)", 12), ("2 * d", 6), ("t", 5)], {}) == dict(h=3, d=3, t=5)  # noqa: C408
    assert solve_sizes([("k // 8", 4), ("a * a", 9), ("b * c", 6)], {"c": 2}) == {"c": 2, "b": 3}


def test_each_dtype_may_have_its_own_entry_and_tolerance(tmp_path):
    kernel = {"entry": {"fp32": "f", "double": "g<dtype>"}, "tolerance": {"fp32": 0.1, "fp64": 0}}
    kernel["arguments"] = [X, Y, "n"]
    bench = Block(tmp_path, {"f.cpp": COPY}, kernel, dtype=["fp32", "fp64"])
    bench.prepare()
    assert ["gemmery_entry = g<double>" in unit.text for unit in bench.units] == [False, True]
    tolerances = bench.steps.selection.kernels[0].operation.checker.tolerances
    assert [tolerances(dtype)["y"].relative for dtype in ("fp32", "fp64")] == [0.1, 0]


FP32 = {"dtype": "fp32"}


@pytest.mark.parametrize(
    ("kernel", "keys", "message"),
    [
        ({"arguments": [X | {"dtype": ["fp16", "bf16"]}, Y]}, {}, "under the top-level key"),
        ({"arguments": [X | FP32, Y | FP32]}, {"dtype": ["fp16", "bf16"]}, "every tensor has"),
        ({"entry": {"fp16": "f"}}, {"dtype": ["fp16", "bf16"]}, "no value for the dtype bf16"),
        ({"arguments": [X, Y, {"name": "k", "dtype": "int", "value": "n / 2"}]}, {}, "`//`"),
        ({"arguments": [X, Y, "1 / sqrt(m)"]}, {}, "unknown name 'm'"),
        ({"arguments": [X, Y, "1 / ("]}, {}, "not an expression"),
        ({"arguments": [X, Y, "x is None"]}, {}, "x is not a tensor with `optional: true`"),
        ({"arguments": [X, Y | {"shape": ["n", "num_sms"]}]}, {}, "cannot change what is computed"),
        ({"arguments": [X, Y | {"role": "return"}]}, {}, "only a PyTorch extension"),
        ({"arguments": [X, Y, {"text": "a"}]}, {}, "only a C\\+\\+ host function"),
        ({"setup": "init(); evil"}, {}, "is not a function"),
        ({"cluster": [2]}, {}, "the key 'grid' is missing"),
        ({"source": ["f.c", "k.py"]}, {}, "a Triton kernel has one source"),
        ({"source": []}, {}, "it is empty"),
        ({}, {"parameters": {"LEVEL": ["-O2", "fast"]}}, "'fast' is no compiler flag"),
    ],
)
def test_a_mistake_is_named(tmp_path, kernel, keys, message):
    with pytest.raises(InputError, match=message):
        Block(tmp_path, {"f.c": COPY}, {"arguments": [X, Y, "n"]} | kernel, **keys).prepare()


@pytest.mark.exhaustive
def test_the_first_tensors_may_be_optional_or_keep_their_dtype(tmp_path):
    source = """\
template <class T>
void f(const T* bias, const uint16_t* ids, const T* x, T* y, uint64_t* wide, void* unused, long n) {
  for (long i = 0; i < n; ++i) y[i] = x[i] + (bias ? *bias : 0), wide[i] = ~uint64_t(ids[i]);
}"""
    reference = (
        "def reference(bias, ids, x):\n  return x if bias is None else x + bias, ~ids.astype('u8')"
    )
    arguments = [
        {"name": "bias", "shape": [1], "optional": True},
        X | {"name": "ids", "dtype": "uint16"},
        *(X, Y, Y | {"name": "wide", "dtype": "uint64"}, None, "n"),
    ]
    kernel = {"source": "f.cpp", "entry": "f<dtype>", "arguments": arguments}
    project, files = Project(tmp_path), {"f.cpp": source, "k.py": reference}
    Block(tmp_path, files, kernel, dtype=["fp32", "fp64"])
    project.scons("sweep=s.json", "package")
    for x in (np.ones(3, "f"), np.ones(3, "d")):
        y, wide = gemmery.load(project.path("s")).run("f", ids=np.ones(3, "u2"), x=x, bias=x[:1])
        assert (y.dtype, y.tolist(), wide.tolist()) == (x.dtype, [2] * 3, [2**64 - 2] * 3)
