"""An entry gets the types that it takes and its own constants, and its errors reach the caller."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemmery
from existing.scaling import LOOP, Scaling, X, Y, ones, write_sweep
from support import ROOT, Project, output_of

slow, nvcc, hip = pytest.mark.slow, pytest.mark.needs("nvcc"), pytest.mark.needs("clang++-22")
GEOMETRY = {"block": 128, "grid": "ceil_div(n, 128)"}
WEIGHT = {"name": "weight", "shape": [1], "role": "constant"}


@pytest.mark.parametrize(
    "command",
    [
        ("g++", "-fsyntax-only"),
        pytest.param(("clang++-22", "-fsyntax-only"), marks=[pytest.mark.exhaustive, hip]),
        pytest.param(("nvcc", "-x", "cu", "-c", "-o", "rules.o"), marks=[slow, nvcc]),
    ],
    ids=lambda command: command[0],
)
def test_the_rules_for_types(tmp_path, command):
    rules = ROOT / "tests/existing/type_rules.cpp"
    output_of(*command, "-std=c++17", f"-I{ROOT}/kernels", rules, cwd=tmp_path)


def wrong(language, x="float", dtype="fp32", more="", argument=None, message="x is a tensor of"):
    marks = {"cu": [slow, nvcc], "hip": [pytest.mark.exhaustive, hip]}.get(language, [slow])
    source = (
        "typedef float real; typedef struct { int count; float scale; } Pair; double weight[1];"
    )
    source += "__global__ " * (language in ("cu", "hip"))
    source += f"void scale(const {x}* x, float* y, int n{more}) {{}}"
    arguments = [X | {"dtype": dtype}, Y, "n", *filter(None, [argument])]
    return pytest.param(language, source, arguments, message, marks=marks * (x != "real"))


@pytest.mark.parametrize(
    ("language", "source", "arguments", "message"),
    [
        wrong("c", "real", "bf16", message="s.json: x is a tensor of bf16, and parameter 1 of"),
        wrong("c", "Pair", "int8"),
        wrong("cpp", "Pair", "int8"),
        wrong("cu", "float", "bf16"),
        wrong("hip", "int", "int64"),
        wrong("c", argument=WEIGHT, message="weight is a tensor of fp32, and the array weight has"),
        wrong("c", more=", int a", argument={"name": "a", "value": 0.5}, message="argument a"),
        wrong("cpp", more=", int a", argument={"name": "a", "value": 0.5}, message="a is a number"),
    ],
)
def test_a_type_that_cannot_match_is_refused_by_name(
    tmp_path, language, source, arguments, message
):
    kernel = GEOMETRY if "__global__" in source else {}
    assert message in Scaling(tmp_path, language, source, arguments, kernel).build()


@slow
def test_a_view_is_named_if_the_kernel_is_wrong(tmp_path):
    project = Project(tmp_path)
    source = f"void scale(const unsigned* x, float* y, int n) {{ {LOOP} }}"
    write_sweep(tmp_path, "c", source)
    output = project.scons("sweep=s.json", succeeds=False).output
    assert "x is a tensor of fp32, and parameter 1 of the entry has another type" in output
    assert "y is a tensor" not in output


def returning(language, result, good, bad, message, success=None, marks=slow):
    source = "#include <stdbool.h>\n#include <stddef.h>\nenum Code { kFine, kBad = 7 };\n"
    source += "#include <system_error>\n" * (language == "cpp")
    source += f"{result} scale(const float* x, float* y, int n) {{\n"
    source += f"  if (n > 8) {bad}; {LOOP} return {good};\n}}"
    kernel = {"success": success} if success else {}
    return pytest.param(language, source, kernel, message, marks=marks, id=f"{language} {result}")


@pytest.mark.parametrize(
    ("language", "source", "kernel", "message"),
    [
        returning("c", "int", "0", "return -1", "returned -1", marks=()),
        returning("c", "enum Code", "kFine", "return kBad", "returned 7"),
        returning("c", "bool", "true", "return false", "returned 0"),
        returning("c", "const char*", "NULL", 'return "too long"', 'returned "too long"'),
        returning("c", "float", "0.5f", "return -0.5f", "returned -1", "nonnegative"),
        returning("cpp", "size_t", "0", "return 1ul << 32", "returned 4294967296"),
        returning("cpp", "long", "n", "return -2", "returned -2", "nonnegative"),
        returning("cpp", "float*", "y", "return nullptr", "returned 0"),
        returning("cpp", "std::error_code", "{}", "return {5, std::system_category()}", "ed 5"),
        returning("cpp", "void", "", 'throw std::length_error("long")', 'threw "long"'),
    ],
)
def test_an_entrys_error_reaches_the_caller(tmp_path, language, source, kernel, message):
    lib = Scaling(tmp_path, language, source, kernel=kernel).library()
    assert (lib.run("scale", ones(8)) == 2).all()
    with pytest.raises(gemmery.UnsupportedError, match=f"status: the entry .*{message}"):
        lib.run("scale", ones(9))


@slow
@pytest.mark.parametrize("language", ["c", "cpp"])
def test_a_returned_struct_needs_the_sweeps_word(tmp_path, language):
    source = "struct S { int code; }; struct S scale(const float* x, float* y, int n) {"
    source += f"struct S s = {{1}}; {LOOP} return s; }}"
    bench = Scaling(tmp_path, language, source)
    assert "the entry returns a struct" in bench.build()
    write_sweep(tmp_path, language, source, kernel={"success": "always"})
    assert (bench.library().run("scale", ones()) == 2).all()


RACING = """\
#include <unistd.h>
volatile float weight[1];
void scale(const float* x, float* y, int n) {
  usleep(2000);
  for (int i = 0; i < n; ++i) y[i] = weight[0] * x[i];
}
"""


def test_each_thread_gets_its_own_constants(tmp_path):
    lib = Scaling(tmp_path, "c", RACING, [X, Y, "n", WEIGHT]).library()

    def results(weight):
        return {lib.run("scale", ones(), ones(), weight * ones(1))[0] for _ in range(10)}

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(results, (2, 3))) == [{2}, {3}]


@slow
def test_each_thread_gets_its_own_turn_with_a_static_variable(tmp_path):
    source = RACING.replace("usleep", "weight[0] = x[0]; usleep")
    lib = Scaling(tmp_path, "c", source).library()

    def results(value):
        return {lib.run("scale", value * ones())[0] for _ in range(10)}

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(results, (2, 3))) == [{4}, {9}]


FILLING = """\
__constant__ float weight[1];
__global__ void first(float* y) { *y = weight[0]; }
void fill(const float* x, cudaStream_t stream) {
  cudaMemcpyToSymbolAsync(weight, x, 4, 0, cudaMemcpyDeviceToDevice, stream);
}
void scale(const float* x, float* y, int n, cudaStream_t stream) {
  if (FILLS) fill(x, stream);
  first<<<1, 1, 0, stream>>>(y);
}
"""
COUNTING = """\
#include <vector>
static int calls;
void scale(const float* x, float* y, int n) {
  static const char* const words[] = {"no", "yes"};
  static thread_local float last;
  const std::vector<float> copy(x, x + n);
  y[0] = last + *words[n % 2], last = copy[n / 2];
  if (FILLS) y[1] = ++calls;
}
"""


@slow
@pytest.mark.parametrize(
    ("language", "source", "more"),
    [("cpp", COUNTING, []), pytest.param("cu", FILLING, ["stream"], marks=nvcc)],
    ids=["cpp", "cu"],
)
def test_only_calls_that_share_memory_take_turns(tmp_path, language, source, more):
    bench = Scaling(tmp_path, language, source, [X, Y, "n", *more], parameters={"FILLS": [0, 1]})
    assert bench.build() == "compiled"
    locks = ["pthread_mutex_lock" in output_of("nm", "-D", path) for path in bench.paths]
    assert locks == [False, True]


INTEGERS = {
    "bool": "bool", "size_t": "size_t",
    **{f"{u}int{bits}": f"{u}int{bits}_t" for u in ("", "u") for bits in (8, 16, 32, 64)},
}  # fmt: skip


@pytest.mark.parametrize("language", ["c", pytest.param("cpp", marks=slow)])
def test_every_integer_type_is_taken_to_its_limits_and_no_further(tmp_path, language):
    infos = {word: np.iinfo(word) for word in INTEGERS if "int" in word}
    limits = {"bool": (0, 1), "size_t": (0, 2**64 - 1)}
    limits |= {word: (info.min, info.max) for word, info in infos.items()}
    source = "#include <stdbool.h>\n#include <stddef.h>\n#include <stdint.h>\n"
    source += "void scale(const float* x, int64_t* y, "
    source += "".join(f"{INTEGERS[word]} a_{word}, " for word in limits) + "unsigned narrow) {"
    source += "".join(f"*y++ = a_{word};" for word in limits) + "}"
    defaults = [least or most for least, most in limits.values()]
    numbers = [
        {"name": f"a_{word}", "dtype": word, "value": value}
        for word, value in zip(limits, defaults, strict=True)
    ]
    arguments = [X, Y | {"dtype": "int64"}, *numbers, {"name": "narrow", "value": 1}]
    lib = Scaling(tmp_path, language, source, arguments).library()

    def seen(**numbers):
        return lib.run("scale", ones(len(limits)), **numbers).view(np.uint64).tolist()

    assert seen() == [value % 2**64 for value in defaults]
    for index, (word, (least, most)) in enumerate(limits.items()):
        for value in (least, most):
            assert seen(**{f"a_{word}": value})[index] == value % 2**64
        for value in (least - 1, most + 1):
            with pytest.raises(gemmery.GemmeryError, match=f"a_{word}"):
                seen(**{f"a_{word}": value})
    for value in (-1, 2**32):
        with pytest.raises(gemmery.UnsupportedError, match="extent: narrow does not fit"):
            seen(narrow=value)


@pytest.mark.parametrize(
    "language",
    [
        "c",
        pytest.param("cu", marks=[slow, nvcc]),
        pytest.param("hip", marks=[pytest.mark.exhaustive, hip]),
    ],
)
def test_a_library_loads_or_its_link_names_what_is_missing(tmp_path, language):
    source = '#ifdef __cplusplus\nextern "C"\n#endif\nint elsewhere(void);\n'
    source += "int main() { return elsewhere(); }\nint launcher() { return elsewhere(); }\n"
    stream = ["stream"] * (language != "c")
    source += f"void scale(const float* x, float* y, int n{', void* s' * len(stream)}) {{ BODY; }}"
    bench = Scaling(tmp_path, language, source.replace("BODY", "elsewhere()"), [X, Y, "n", *stream])
    assert "undefined reference to `elsewhere'" in bench.build()
    write_sweep(tmp_path, language, source.replace("BODY", ""), [X, Y, "n", *stream])
    assert bench.build() == "compiled"
    assert "elsewhere" not in output_of("nm", "-D", bench.paths[0])
    assert "elsewhere" not in output_of("nm", "-D", bench.release())
