"""Reading a sweep's `kernel` block."""

import pytest

from gemmery.archs import arch_named
from gemmery.codegen.headers import render_header
from gemmery.errors import InputError
from gemmery.sweep.expansion import expand

Y = {"name": "y", "dtype": "fp32", "shape": ["n"], "role": "inout"}
X = {"name": "x", "dtype": "fp32", "shape": ["n"]}
A = {"name": "a", "dtype": "fp32", "value": 2.5}
SAXPY = {
    "source": "saxpy.cu",
    "entry": "saxpy",
    "sizes": ["n"],
    "arguments": [Y, X, A, {"name": "n", "dtype": "int32", "value": "n"}],
    "block": ["BLOCK"],
    "grid": ["ceil_div(n, BLOCK)"],
    "reference": "saxpy.py:reference",
}
ARCH = arch_named("sm_90a")


@pytest.fixture
def saxpy(read):
    def saxpy(changes=(), arch="sm_90a", **keys):
        kernel = {key: x for key, x in (SAXPY | dict(changes)).items() if x is not None}
        return read(arch, **{"kernel": kernel, "parameters": {"BLOCK": [128, 256]}} | keys)

    return saxpy


def test_parameters_keep_their_case_and_may_be_zero_negative_or_words(saxpy):
    parameters = {"BLOCK": 64, "block": {"min": -1, "max": 0}, "layout": ["Fast", "0.5f"]}
    sweep = saxpy(parameters=parameters, restrictions=["layout == Fast or block == 0"])
    kernels = list(expand([sweep], ARCH).kernels.values())
    assert [tuple(k.parameters.values()) for k in kernels] == [
        (64, -1, "Fast"), (64, 0, "Fast"), (64, 0, "0.5f"),
    ]  # fmt: skip
    assert kernels[1].name == "saxpy_fp32_r_BLOCK_64_block_0_layout_Fast"
    header = render_header(kernels[2], ARCH)
    for line in ("#define BLOCK 64\n", "#define block 0\n", "#define layout 0.5f\n"):
        assert header.index(line) < header.index('#include "saxpy.cu"')


def test_only_what_bears_on_the_result_verifies_again(saxpy, tmp_path):
    def digest(*changes, **keys):
        return saxpy(*changes, **keys).operations[0].source_digest

    first = digest()
    assert digest(parameters={"BLOCK": 32}) == digest({"grid": "n"}) == first
    assert first not in (digest({"tolerance": 0.1}), digest(restrictions="n > 1"))
    (tmp_path / "saxpy.py").write_text("def reference(y, x, a):\n    return a * x - y\n")
    assert digest() != first


def test_shapes_of_numbers_alone_need_no_sizes_and_no_problems(saxpy):
    arguments = [Y | {"shape": [8, 4]}, X | {"shape": [8, 4]}, A]
    sweep = saxpy({"sizes": None, "arguments": arguments, "grid": 1})
    assert [problem.extents for problem in sweep.problems] == [(8,)]
    assert {case.extents for case in sweep.operations[0].checker.edge_cases("fp32", "r")} <= {(8,)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": "none.cu"}, "kernel.source: there is no file"),
        ({"source": {"cpu": "saxpy.c"}}, "kernel.source: none is for arch=sm_90a"),
        ({"entry": None}, "kernel: the key 'entry' is missing"),
        ({"entry": "f(); g"}, "kernel.entry: 'f(); g' is not a function"),
        ({"gird": 1}, "kernel: unknown key 'gird'. Did you mean 'grid'?"),
        ({"grid": [1, 1, 1, 1]}, "kernel.grid: it has 4 extents"),
        ({"grid": ["ceil_div(m, 2)"]}, "kernel.grid[0]: unknown name 'm'"),
        ({"grid": ["ceil_div(n", "2)"]}, "kernel.grid[0]: 'ceil_div(n' is not an expression; in a"),
        ({"block": None}, "kernel: the key 'block' is missing"),
        ({"block": None, "grid": None}, "kernel: a __global__ function needs 'grid' and 'block'"),
        ({"reference": None}, "kernel: the key 'reference' is missing"),
        ({"reference": "saxpy.py:referee"}, "kernel.reference: in saxpy.py, unknown function"),
        ({"arguments": [Y, X]}, "kernel.reference: reference takes an unknown argument 'a'"),
        ({"arguments": [Y, X | {"dtype": "fp33"}]}, "kernel.arguments[1].dtype: unknown dtype"),
        ({"arguments": [Y | {"role": "output"}]}, "kernel.arguments[0].role: unknown role"),
        ({"arguments": [Y, {"name": "x"}]}, "kernel.arguments[1]: x needs a 'shape'"),
        ({"arguments": [Y | {"shape": ["BLOCK"]}]}, "kernel.arguments[0].shape[0]: a parameter"),
        ({"arguments": [Y, X, A | {"dtype": "int32"}]}, "kernel.arguments[2].value: expected a"),
        ({"arguments": [Y, X, A | {"dtype": "int8", "value": 128}]}, "128 is no int8, which has"),
        ({"success": "one"}, "kernel.success: unknown value 'one'"),
        ({"arguments": [Y, X, A, X]}, "kernel.arguments[3]: the name 'x' is taken"),
        ({"arguments": [Y | {"role": "in"}, X, A]}, "kernel.arguments: none is a tensor with"),
        ({"tolerance": "tight"}, "kernel.tolerance: expected a number"),
        ({"alignment": 24}, "kernel.alignment: 24 is no power of two"),
        ({"baseline": "cublas"}, "kernel.baseline: BLAS needs"),
        ({"operation": "gemm"}, "the operation gemm has its own"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(saxpy, changes, message):
    with pytest.raises(InputError, match=r"s\.yaml: kernel") as error:
        saxpy(changes)
    assert message in str(error.value)


def test_other_mistakes(saxpy, read):
    with pytest.raises(InputError, match=r"saxpy\.cu is not for arch=cpu; it is for: sm_90a"):
        saxpy(arch="cpu")
    with pytest.raises(InputError, match=r"s\.yaml: parameters\.BLOCK: '1,2' is neither"):
        saxpy(parameters={"BLOCK": "1,2"})
    with pytest.raises(InputError, match="include_dirs: no Python package 'nowhere' is installed"):
        saxpy(include_dirs="package:nowhere/include")
    with pytest.raises(InputError, match="parameters: they are a `kernel`'s"):
        read(spaces={"family": "cpu"}, parameters={"A": 1})
