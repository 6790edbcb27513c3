"""What an operation cannot state is refused when it loads."""

import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemmery.authoring import Indices, Scalar, Tensor, declare_operation
from gemmery.calls.expressions import as_cpp, evaluate
from gemmery.codegen.dtype_list import HEADER, with_current_list
from gemmery.errors import InputError
from gemmery.plugins import load_module
from support import ROOT, output_of

X, Y = Tensor("x", ("n",)), Tensor("y", ("n",), "out")
SOUND = {
    "name": "f",
    "dtypes": ("fp32",),
    "sizes": ("n",),
    "tensors": (X, Y),
    "reference": lambda x: x,
}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"name": "my op"}, "must be letters, digits"),
        ({"name": "gemm"}, "that name is taken"),
        ({"dtypes": "fp32"}, "dtypes must be a tuple"),
        ({"dtypes": ("fp33",)}, "Did you mean 'fp32'"),
        ({"dtypes": ("int4",)}, "declare the packed tensor as uint8"),
        ({"sizes": ("n", "m")}, "no tensor has an extent that is 'm' alone"),
        ({"sizes": ("n", "N")}, "in any letter case"),
        ({"sizes": ("n", "class")}, "the name 'class' is taken"),
        ({"tensors": (X,)}, "no tensor has the role 'out'"),
        ({"tensors": (X, X, Y)}, "the name 'x' is taken"),
        ({"tensors": (replace(X, shape=("n",) * 7), Y)}, "a tuple of 1 to 6 extents"),
        ({"tensors": (replace(X, shape="n"), Y)}, "a tuple of 1 to 6 extents"),
        ({"tensors": (replace(X, shape=("m",)), Y)}, "x: unknown size 'm'"),
        ({"tensors": (replace(X, shape=("n / 2",)), Y)}, "'n / 2' is not allowed"),
        ({"tensors": (replace(X, role="input"), Y)}, "Did you mean 'inout'"),
        ({"tensors": (replace(X, fill=Indices("rows")), Y)}, "unknown size 'rows'"),
        ({"tensors": (replace(X, fill=lambda rng: 0), Y)}, "unknown argument 'rng'"),
        ({"tensors": (X, replace(Y, fill=Indices(3)))}, "an output has no fill"),
        ({"tensors": (replace(X, optional=True), Y)}, "the first tensor cannot be optional"),
        ({"tensors": (X, replace(Y, role="inout", optional=True))}, "'inout' cannot be optional"),
        (
            {"sizes": ("n", "m"), "tensors": (X, Tensor("z", ("m",), optional=True), Y)},
            "no required tensor has an extent that is 'm' alone",
        ),
        ({"sizes": tuple(f"n{i}" for i in range(17))}, "1 to 16 sizes"),
        ({"scalars": (Scalar("a", 0.5, "int32"),)}, "a: 0.5 is no finite int32"),
        ({"scalars": (Scalar("a", 1, "fp16"),)}, "a: unknown dtype 'fp16'"),
        ({"restrictions": ("__import__('os')",)}, "is not allowed"),
        ({"reference": lambda y: y}, "its reference takes an unknown argument 'y'"),
        ({"tolerance": {"z": None}}, "unknown output 'z'"),
        ({"tolerance": 1e-3}, "its tolerance must be a function"),
        ({"extremes": ("huge",)}, "unknown extreme 'huge'"),
        ({"edge_cases": ({"m": 1},)}, "must give a whole number for each of ['n']"),
    ],
)
def test_a_mistake_is_named(change, words):
    assert declare_operation(**SOUND).name == "f"
    with pytest.raises(InputError, match=re.escape(words)):
        declare_operation(**SOUND | change)


def test_edge_cases_keep_to_the_restrictions_and_take_the_operations_own():
    operation = declare_operation(**SOUND, restrictions=("n % 8 == 0",), edge_cases=({"n": 40},))
    sizes = [case.n for case in operation.checker.edge_cases("fp32", "r")]
    assert all(n % 8 == 0 for n in sizes)
    assert (len(sizes) > 3, sizes[-1]) == (True, 40)


@pytest.mark.parametrize("name", ["Operation", "Case", "Operand"])
def test_the_class_route_points_to_its_upgrade_step(name, tmp_path):
    (tmp_path / "family.py").write_text(f"from gemmery.authoring import Family, {name}")
    with pytest.raises(InputError, match=f"no longer has {name}.*declare_operation.*CHANGELOG"):
        load_module(tmp_path / "family.py")


def test_the_c_list_of_dtypes_is_the_tables():
    assert with_current_list(HEADER.read_text()) == HEADER.read_text()
    assert with_current_list("#define GEMMERY_DTYPES(X)").count("X(GEMMERY_") == 19


EXPRESSIONS = (
    "a // b", "a % b", "ceil_div(a, b)", "-a * b - 3", "min(a, b) + max(a, 2)", "0 < a <= b",
    "not a or b and a != 3",
)  # fmt: skip


@given(st.integers(-50, 50), st.integers(-9, 9).filter(bool))
def test_expressions_mean_what_they_do_in_python(a, b):
    expected = a // b, a % b, -(-a // b), -a * b - 3, min(a, b) + max(a, 2), 0 < a <= b
    assert [evaluate(text, {"a": a, "b": b}) for text in EXPRESSIONS[:6]] == list(expected)


def test_expressions_mean_the_same_in_cpp(tmp_path):
    checks = [
        f"{{ constexpr int64_t a = {a}, b = {b}; "
        f"static_assert({as_cpp(text)} == {evaluate(text, {'a': a, 'b': b})}); }}"
        for text in EXPRESSIONS
        for a in (-7, 0, 3, 8)
        for b in (-2, 0, 4)
    ]
    (tmp_path / "c.cpp").write_text(
        '#include "common/tensors.hpp"\nvoid f() {' + "\n".join(checks) + "}"
    )
    assert (
        output_of("g++", "-std=c++17", "-fsyntax-only", f"-I{ROOT}/kernels", tmp_path / "c.cpp")
        == ""
    )
