"""The verification of experts: its routes, its reading of packed weights, and faults it catches."""

import re
from pathlib import Path

import numpy as np
import pytest

from gemmery.authoring import EXPERTS
from gemmery.operations.experts.inputs import experts_in_use, routes
from gemmery.operations.quantized.samples import Sample
from gemmery.quantization.formats import FORMATS
from gemmery.quantization.packing import pack
from gemmery.quantization.unpacking import unpacked
from gemmery.quantization.weights import source_of
from support import output_of

HOPPER = {"family": "hopper_experts", "tile_m": 32, "stages": 3}


@pytest.mark.parametrize("format", FORMATS)
def test_unpacking_gives_a_checkpoints_weights(format):
    sample = Sample(format, "bf16", 70, 256, 0, False)
    source = source_of(sample.tensors, "compressed-tensors", {})
    assert source.format == format
    found = unpacked(np, pack(source), format, 70, 256)
    np.testing.assert_allclose(found, sample.weights(slice(None)), rtol=1e-6)


def test_skew_favours_some_experts():
    even, skewed = (routes(np.random.default_rng(0), (4096, 4), 32, skew) for skew in (0, 100))
    assert all(len(set(row)) == 4 for row in skewed)
    assert np.bincount(even.ravel()).max() < 600
    assert np.bincount(skewed.ravel()).max() > 2000


def test_only_the_experts_in_use_count_as_bytes():
    operation = EXPERTS.variant({"weights": "dense", "transposed": False}, None, {})
    case = operation.signature.case("bf16", "r", 1, 2048, 768, 128, 8, 0)
    assert operation.bytes_moved(case) == 8 * 6 * 2048 * 768 + 4 * 2048


def test_every_timed_route_uses_as_many_experts_as_are_counted():
    drawn = [routes(np.random.default_rng(seed), (16, 4), 32, 0) for seed in range(20)]
    assert {len(np.unique(each)) for each in drawn} == {experts_in_use(16, 32, 4, 0)}
    assert len({frozenset(each.flat) for each in drawn}) > 10


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        (
            "cpu_experts/experts.hpp",
            "call_.expert(token, choice);",
            "larger(call_.expert(token, choice), 0);",
        ),
        ("common/experts.hpp", "ups[i] < -limit ? -limit : ups[i]", "ups[i]"),
        ("cpu_experts/experts.hpp", "call_.down_bias, expert,", "call_.down_bias, 0,"),
    ],
    ids=["no slot is skipped", "the up has no lower limit", "one expert's bias serves all"],
)
def test_a_wrong_kernel_fails(project, file, right, wrong):
    project.environment["OMP_NUM_THREADS"] = "1"
    project.edit(f"kernels/{file}", right, wrong)
    project.write_sweep({"family": "cpu_experts"}, layout="r", problems="3x64x64x4x2")
    run = project.gemmery("selftest", "sweep=s", "arch=cpu", succeeds=False)
    assert re.search("FAILED .*out of tolerance", run.stdout), run.output


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", [{}, {"transposed": True}, {"weights": "mxfp4"}], ids=str)
def test_hopper_on_the_host_model(project, modelled_cuda, variant):
    project.use_modelled_hopper(modelled_cuda)
    project.environment["OMP_NUM_THREADS"] = "1"
    space = HOPPER | {
        "order": 2,
        "tile_m": 32 if variant else 112,
        "copy_tokens": bool(variant.get("transposed")),
    }
    project.write_sweep(space, variant=variant, layout="r", problems="70x136x64x3x2")
    assert len(project.selftest("s")) == 1


C_PROGRAM = r"""
#include <gemmery_experts.h>
#include <stdio.h>
enum { ONE = 0x3f80, TWO = 0x4000, THREE = 0x4040 };
int main(void) {
  uint16_t x[] = {TWO}, gate_up[] = {0, 0, ONE, THREE}, down[] = {0, TWO}, out[1];
  int32_t ids[] = {1, -1};
  float weights[] = {0.5f, 9};
  const gemmery_tensor operands[] = {
      {x, GEMMERY_BF16, 2, {1, 1}, {1, 1}},
      {gate_up, GEMMERY_BF16, 3, {2, 2, 1}, {2, 1, 1}},
      {down, GEMMERY_BF16, 3, {2, 1, 1}, {1, 1, 1}},
      {ids, GEMMERY_INT32, 2, {1, 2}, {2, 1}},
      {weights, GEMMERY_FP32, 2, {1, 2}, {2, 1}},
      {out, GEMMERY_BF16, 2, {1, 1}, {1, 1}}};
  const gemmery_experts_args args = {.size = sizeof args, .activation = GEMMERY_RELU, .alpha = 1};
  const gemmery_call call = {.size = sizeof call, .operand_count = 6, .operands = operands,
                             .operation = "experts", .args = &args};
  if (gemmery_run_host(&call)) return puts(gemmery_last_error());
  printf("%#x", out[0]);
}
"""


@pytest.mark.exhaustive
@pytest.mark.xdist_group("experts")
def test_a_release_is_callable_from_c(library, tmp_path):
    release = Path(library._origin.path)
    (tmp_path / "call.c").write_text(C_PROGRAM)
    [shared] = release.glob("lib/*.so")
    flags = f"-I{release}/include", shared, f"-Wl,-rpath,{shared.parent}"
    output_of("gcc", tmp_path / "call.c", *flags, "-o", tmp_path / "call")
    assert output_of(tmp_path / "call") == "0x4140"  # relu(2) x 6 x 2 x 0.5 is 12.
