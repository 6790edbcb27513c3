"""Optional tensors, ranks above 4 and more than eight sizes, from a sweep to its release."""

import json
import re

import numpy as np
import pytest

import gemmery
from gemmery.authoring import Tensor, declare_operation
from gemmery.plugins import load_module
from gemmery.runtime.plans import plans
from support import ROOT, output_of
from trial_projects import EITHER_ARCH, first_failure, project_with, supervisor_for

BLEND = load_module(ROOT / "tests/blend/family.py")[0]
OPERATION = BLEND.FAMILY.operation
CASE = OPERATION.signature.case("fp32", "r", 2, 3, 2, 2, 3, 5, 2, 2, 3)

C_CALLER = r"""
#include <stdio.h>
#include "gemmery_blend.h"

int main(void) {
  float x[8] = {1, 2, 3, -1, 4, 5, 6, -1}, y[6], unread = 0, bias[3] = {10, 20, 30};
  for (int count = 4; count <= 6; count += 2) {
    gemmery_tensor operands[12] = {
        {x, GEMMERY_FP32, 6, {1, 1, 1, 1}, {0}},
        {0},
        {&unread, GEMMERY_FP32, 3, {1, 1, 1}, {1, 1, 1}},
        {y, GEMMERY_FP32, 6, {1, 1, 1, 1}, {0}},
        {0},
        {bias, GEMMERY_FP32, 1, {3}, {1}}};
    operands[count] = (gemmery_tensor){.extent = {2, 3}, .stride = {4, 1}};
    operands[count + 3] = (gemmery_tensor){.extent = {2, 3}, .stride = {3, 1}};
    gemmery_call call = {sizeof call, count, operands, "blend"};
    if (gemmery_run_host(&call)) puts(gemmery_last_error());
    for (int i = 0; i < 6; ++i) printf("%g ", y[i]);
  }
}
"""


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=EITHER_ARCH)
def built(request, tmp_path_factory):
    project = project_with("blend", tmp_path_factory.mktemp("blend"), request.param)
    sweep = {"dtype": "fp32", "spaces": {"family": "blend"}, "problems": CASE.sizes}
    (project.folder / "configs/s.json").write_text(json.dumps(sweep))
    project.scons("package", "release_name=own")
    [project.library] = project.libraries("blend_*")
    project.release = gemmery.load(project.path("s/release"))
    with supervisor_for(project) as project.supervisor:
        yield project


def inputs():
    """Neither x nor the gain is dense in any axis but the last."""
    draw = np.random.default_rng(0).integers
    x = draw(-9, 9, (3, 4, 3, 4, 5, 7)).astype("f4")[1:, 1:, 1:, ::2, 1:, :6]
    gain = draw(-9, 9, (2, 4, 3, 3, 5)).astype("f4")[:, 1:, 1:, 1:, 1:]
    return x, gain, np.zeros((1, 2, 3), "f4"), draw(-9, 9, 6).astype("f4")


@pytest.mark.parametrize("has_gain", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_release_takes_each_optional_input_or_none(built, has_gain, has_bias):
    x, gain, unread, bias = inputs()
    gain, bias = gain if has_gain else None, bias if has_bias else None
    found = built.release.run("blend", x, gain, unread, *[None, None, bias] * has_bias)
    assert all(map(np.array_equal, found, BLEND.blend(x, gain, bias, 1)))


def test_a_changed_scalar_needs_no_new_plan(built):
    x, gain, unread, _ = inputs()
    y, copy = built.release.run("blend", x, gain, unread, scale=1.0)
    built.release.run("blend", x, gain, unread, y, copy, scale=1.0)
    before = len(plans.by_key)
    for scale in (2.0, 0.25):
        built.release.run("blend", x, gain, unread, y, copy, scale=scale)
        assert np.array_equal(y, BLEND.blend(x, gain, None, scale)[0])
    assert len(plans.by_key) == before


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x, gain, z: (x, gain, None), "operands: blend also needs unread"),
        (lambda x, gain, z: (x, gain[..., 1:], z), "shape: axis 4 of gain has the extent 3"),
        (lambda x, gain, z: (x, np.array(1, "f4"), z, x.copy(), x.copy()), "gain has rank 0"),
        (lambda x, gain, z: (x[..., ::2], None, z), "strides: axis 5 of x has the stride 2"),
        (lambda x, gain, z: (x[..., :2, :], None, z, x[..., 1:3, :]), "y overlaps x"),
        (lambda x, gain, z: (x[None], None, z), "rank: x has rank 7, not 6"),
    ],
)
def test_a_bad_call_is_named(built, change, words):
    with pytest.raises(gemmery.GemmeryError, match=re.escape(words)):
        built.release.run("blend", *change(*inputs()[:3]))


def test_c_gives_the_further_axes_after_the_list_and_zeros_for_an_absent_tensor(built, tmp_path):
    (tmp_path / "call.c").write_text(C_CALLER)
    release = built.path("s/release")
    [library] = {path.resolve() for path in release.rglob("libown.so*")}
    flags = f"-I{release}/include", f"-Wl,-rpath,{library.parent}", "-o", tmp_path / "call"
    output_of("gcc", "-std=c99", tmp_path / "call.c", library, *flags)
    assert output_of(tmp_path / "call").strip() == "1 2 3 4 5 6 11 22 33 14 25 36"


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("ignores_axis_4", "leading dimensions padded"),
        ("drops_the_bias", "elements of y"),
        ("needs_the_gain", " no_gain"),
        ("needs_the_copy", " no_copy"),
    ],
)
def test_a_kernel_is_verified_with_each_tensor_present_and_absent(built, fault, words):
    _, result = first_failure(built.supervisor, OPERATION, CASE, built.library, fault)
    assert result.status == "wrong"
    assert words in result.detail


@pytest.mark.exhaustive
@pytest.mark.needs("torch")
def test_pytorch_compiles_a_call_with_an_absent_input(built):
    import torch

    def blend(x, unread, bias):
        return built.release.run("blend", x, None, unread, None, None, bias)[0]

    x, _, unread, bias = inputs()
    device = "cpu" if built.arch == "cpu" else "cuda"
    tensors = [torch.tensor(each, device=device) for each in (x, unread, bias)]
    for function in (blend, torch.compile(blend, fullgraph=True, backend="aot_eager")):
        assert np.array_equal(function(*tensors).cpu(), x + bias)


def test_sixteen_sizes_get_edge_cases_in_which_each_is_long():
    sizes = [f"n{i}" for i in range(16)]
    tensors = Tensor("x", sizes[:6]), Tensor("y", sizes[6:11]), Tensor("z", sizes[11:], "out")
    operation = declare_operation(
        name="f", dtypes=("fp32",), sizes=sizes, tensors=tensors, reference=lambda x: x
    )
    extents = np.array([case.extents for case in operation.checker.edge_cases("fp32", "r")])
    assert (extents.max(axis=0) > 1000).all()
