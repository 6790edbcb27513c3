"""A user's own family, operation and op, and the commands of the edit loop."""

import re
import shlex

import numpy as np
import pytest

import gemmery
from support import Project, faulty, integers, product
from variant_sweeps import CPU

EITHER = pytest.mark.parametrize("arch", ["cpu", pytest.param("sm_90a", marks=pytest.mark.gpu)])


@EITHER
@pytest.mark.slow
def test_a_new_gemm_passes_and_ships(tmp_path, arch):
    project = Project(tmp_path / "project", arch)
    project.gemmery("new", "mine")
    run = project.scons("sweep=mine", "only=*4x4", "package")
    assert run.did == {"compiled": 1, "measured": 2, "finals": 2}
    a = integers((9, 20))
    assert np.array_equal(gemmery.load(project.path("mine/release")).gemm(a, a.T), product(a, a.T))
    for name, words in (
        ("mine", "already has that name"),
        ("tile", "already"),
        ("My-Own", "cannot name"),
    ):
        assert words in project.gemmery("new", name, succeeds=False).stderr


@EITHER
def test_a_new_operation_from_sweep_to_release(tmp_path, arch):
    project = Project(tmp_path / "project", arch)
    project.gemmery("new", "rows", "--like", "softmax")
    selection = ("sweep=rows", "only=*w64", "problems=33x77")
    assert "GB/s" in project.scons(*selection, "report", "package").stdout
    x = integers((5, 300))
    found = gemmery.load(project.path("rows/release")).run("rows", x, np.empty_like(x))
    powers = np.exp(x.astype(np.float64))
    assert np.allclose(found.astype(np.float64), powers / powers.sum(1, keepdims=True), 2**-8, 0)

    project.edit("kernels/rows/family.py", "powers / powers.sum", "1.02 * powers / powers.sum")
    assert project.scons(*selection, "bench", succeeds=False).did == {"measured": 1, "failed": 1}


def test_a_parameter_may_be_called_tile(project):
    project.gemmery("new", "rows", "--like", "softmax")
    for file in ("kernels/rows/family.py", "kernels/rows/kernel.hpp.j2", "configs/rows.yaml"):
        path = project.folder / file
        path.write_text(path.read_text().replace("workers", "tile"))
    project.scons("sweep=rows", "only=*w64", "problems=3x7", "bench")
    assert [row["status"] for row in project.rows("rows/results.csv")] == ["ok"]


@pytest.mark.needs("nvcc")
@pytest.mark.slow
def test_the_examples_compile_for_cuda(project):
    project.arch = "sm_90a"
    project.gemmery("new", "mine")
    project.gemmery("new", "rows", "--like", "softmax")
    project.gemmery("new", "norm", "--like", "rms_norm")
    run = project.scons("sweep=mine,rows,norm", "only=*4x4,*w64", "kernels")
    assert run.did == {"compiled": 3}
    assert "warning" not in run.output


@pytest.mark.exhaustive
def test_an_op_is_one_functor_and_its_reference(project):
    ops = project.folder / "kernels/ops"
    (ops / "mine.hpp").write_text(
        '#pragma once\n#include "common/kernel.hpp"\nnamespace gemmery::ops { struct Floor {\n'
        "GEMMERY_DEVICE float operator()(float x, float d) const { return x < d ? d : x; } }; }\n"
    )
    (ops / "mine.py").write_text(
        "import numpy as np\nfrom gemmery.authoring import Op\n"
        'OPS = [Op("Floor", lambda x, d: np.maximum(x, d))]\n'
    )
    project.write_sweep(CPU, variant={"op": "Floor"})
    project.write_sweep(
        CPU, name="t", variant={"batching": "grouped"}, problems="3x8x8+0x8x8+9x8x8"
    )
    project.write_sweep(
        {"family": "elementwise"}, name="u", layout="rrr", variant={"op": "add", "output": "fp32"},
        problems="9x77",
    )  # fmt: skip
    project.scons("sweep=s,t,u", "package")
    library, a = gemmery.load(project.path("s+t+u/release")), integers((8, 8))
    assert np.array_equal(library.fused_gemm(a, a.T, a), np.maximum(product(a, a.T), a))
    assert np.array_equal(library.grouped_gemm([a], [a.T])[0], product(a, a.T))
    assert np.array_equal(library.elementwise("add", a, a, out_dtype=np.float32), 2 * a)
    with pytest.raises(gemmery.UnsupportedError, match="operation: this release has no gemm"):
        library.gemm(a, a.T)

    project.edit("kernels/ops/mine.py", "maximum", "minimum")
    assert project.scons("bench", succeeds=False).did == {"measured": 1, "failed": 1}
    assert "groups need the variant" in project.scons("problems=3x8x8+9x8x8", succeeds=False).stderr


def test_a_wrong_rows_command_shows_it_again_and_dumps_the_operands(project):
    project.write_sweep(faulty("writes_half"), problems="200x70x16")
    project.scons("bench", "seed=3", succeeds=False)
    [row] = project.rows()
    assert re.fullmatch(
        r"7000 of 14000 elements differ in the exact check; the first is at \(100, 0\): nan, not "
        r"\S+; \(100, 1\).*\. 6 of 8 tiles of 64x64 are affected: \(1, 0\) \(1, 1\) \(2, 0\) .*",
        row["detail"],
    )
    run = project.gemmery(*shlex.split(row["reproduce"])[1:], "dump=out", succeeds=False)
    assert row["detail"] in run.stdout
    dump = np.load(project.folder / "out/inputs.npz")
    assert np.allclose(dump["A"] @ dump["B"], dump["reference"], atol=1e-4)
    assert np.isnan(dump["output"]).sum() == 7000


def test_run_and_inspect_take_one_kernel(project):
    project.write_sweep(CPU | {"micro_m": [2, 4]}, problems="8x8x8,9x9x9")
    common = ("sweep=s", "arch=cpu")
    assert "2 kernels are selected" in project.gemmery("run", *common, succeeds=False).stderr
    assert "2 problems" in project.gemmery("run", *common, "only=*2x2", succeeds=False).stderr
    assert (
        "ok on the inputs" in project.gemmery("run", *common, "only=*2x2", "problems=9x9x9").stdout
    )
    listing = project.gemmery("inspect", *common, "only=*2x2").stdout
    assert re.match(r"gemm_\w+_2x2\nlibrary_bytes \d+\n", listing)
    assert re.search(r"\n\w+\.hpp:\d+: .*\n +\w+:\t", listing)
    assert "<gemmery_abi_version" not in listing
    assert (
        "<gemmery_abi_version" in project.gemmery("inspect", *common, "only=*2x2", "all=1").stdout
    )


@pytest.mark.parametrize(
    ("words", "answer", "valid"),
    [
        (
            "family=hopper arch=sm_90a tile_m=128 tile_n=100",
            "by hopper.wgmma_shape: tile_n=100",
            False,
        ),
        (
            "family=hopper arch=sm_90a tile_m=128 tile_n=256 pdl=1",
            "fp16_rcr_hopper_128x256x64_s4",
            True,
        ),
        (
            "family=tile arch=gfx942 tile_m=64 tile_n=64 tile_k=64 streamed=1",
            "needs a persistent",
            False,
        ),
        ("family=cpu arch=gfx942", "cpu is for cpu", False),
        ("family=hopper arch=sm_90a tile_m=128", "tile_n is missing", False),
    ],
)
def test_why(project, words, answer, valid):
    assert answer in project.gemmery("why", *words.split(), succeeds=valid).output
