"""The AMD kernels' own source, on the host model of waves and MFMA in amd_model/."""

import csv
import ctypes
import itertools
import json
import re
from collections import Counter

import pytest

from support import KINDS, ROOT, output_of, shared_file
from variant_sweeps import NARROW, TILE

ON_MODELLED_GPU = ROOT / "tests/kernels/on_modelled_gpu.py"
PIPELINES = [
    ("mem", "intrawave"),
    ("mem", "interwave"),
    ("compv3", "intrawave"),
    ("compv4", "intrawave"),
]
SHAPES = (
    {"tile_m": 64, "tile_n": 128, "tile_k": 32},
    {"tile_m": 96, "tile_n": 160, "tile_k": 48, **NARROW, "warp_tile_k": 16},
    {"tile_m": 128, "tile_n": 96, "tile_k": 24, "warp_m": 4, "warp_n": 1, "warp_tile_k": 8},
    {"tile_m": 48, "tile_n": 64, "tile_k": 96, "warp_m": 1, "warp_n": 4, **NARROW},
)


@pytest.fixture
def modelled(project, modelled_rocm):
    project.arch = "gfx942"
    project.use_rocm(modelled_rocm)
    return project


@pytest.mark.parametrize(
    "name", [f"{s}_{t}" for s in ("32x32x8", "16x16x16") for t in ("f16", "bf16")]
    + ["32x32x16_fp8_fp8", "16x16x32_fp8_fp8"],
)  # fmt: skip
def test_the_models_layout_is_that_of_amds_calculator(modelled_rocm, name):
    table = shared_file(f"amd/mfma_layouts/cdna3_v_mfma_f32_{name}.csv")
    place = ctypes.CDLL(str(modelled_rocm / "lib/libamdhip64.so")).model_place
    side, _, depth = map(int, re.findall(r"\d+", name)[:3])
    row, column, seen = ctypes.c_int(), ctypes.c_int(), Counter()
    for entry in csv.DictReader(table.read_text().splitlines()):
        matrix = entry["matrix"].replace("C", "D")
        arguments = side, side * depth // 64, int(entry["lane"]), int(entry["elem"])
        place(ord(matrix), *arguments, ctypes.byref(row), ctypes.byref(column))
        assert (row.value, column.value) == (int(entry["row"]), int(entry["col"]))
        seen[entry["matrix"]] += 1
    assert (seen["A"], seen["B"], seen["D"]) == (side * depth, side * depth, side * side)


@pytest.mark.exhaustive
def test_every_pipeline_scheduler_epilogue_layout_and_dtype(modelled):
    """Each pipeline meets both epilogues, and both ways of loading each operand."""
    traits = itertools.product(("cshuffle", "default"), PIPELINES)
    kinds = KINDS[:4] + KINDS[:3:-1]
    for index, (epilogue, (pipeline, scheduler)) in enumerate(traits):
        space = (
            TILE
            | SHAPES[(index + index // 4) % 4]
            | {"persistent": index % 3 == 0, "split_k": 1 + index % 2}
        )
        space |= {"pipeline": pipeline, "scheduler": scheduler, "epilogue": epilogue}
        dtype, layout = kinds[index]
        modelled.write_sweep(space, name=f"s{index}", dtype=dtype, layout=layout)
    assert len(modelled.selftest(",".join(f"s{index}" for index in range(8)))) == 8
    assert modelled.python(ON_MODELLED_GPU, "edges") == "8 libraries\n"


@pytest.mark.exhaustive
def test_the_deeper_instructions_of_gfx950_and_a_kernel_that_pads_nothing(modelled):
    modelled.arch, modelled.environment["MODEL_GFX"] = "gfx950", "gfx950"
    modelled.write_sweep({"family": "tile", "tile_m": 64, "tile_n": 64, "tile_k": 64}, layout="crr")
    modelled.write_sweep(TILE | NARROW | {"tile_k": 128, "warp_tile_k": 128}, name="t", dtype="fp8")
    modelled.write_sweep(TILE | NARROW | {"pipeline": "compv4"}, name="u", layout="rrr")
    modelled.write_sweep(TILE | {"tile_k": 48, "warp_tile_k": 8}, name="v")
    assert len(modelled.selftest("s,t,u,v")) == 4
    modelled.scons("sweep=t", "bench")
    [best] = modelled.rows("t/best.csv")
    assert (best["kernel"][:8], best["baseline"], best["detail"]) == ("gemm_fp8", "", "")


@pytest.mark.parametrize(
    ("barriers", "pipelines"),
    [
        (r"(the step|this step is read, and the next) is written", ["mem", "compv3", "compv4"]),
        ("the step is read", ["mem", "compv3"]),
    ],
)
@pytest.mark.slow
def test_a_kernel_without_a_barrier_fails(modelled, barriers, pipelines):
    mainloop = modelled.folder / "kernels/common/gpu/tile_gemm/mainloop.hpp"
    mainloop.write_text(re.sub(rf"__syncthreads\(\); +// {barriers}", "//", mainloop.read_text()))
    modelled.write_sweep(TILE | {"pipeline": pipelines})
    run = modelled.gemmery("selftest", "sweep=s", "arch=gfx942", succeeds=False)
    assert len(re.findall("FAILED .*: wrong on", run.stdout)) == len(pipelines)


def bank_check(folder, *flags):
    source = ROOT / "tests/kernels/bank_check.cpp"
    output_of("g++", "-std=c++17", f"-I{ROOT}/kernels", *flags, source, "-o", folder / "check")
    return folder / "check"


@pytest.mark.exhaustive
def test_the_layouts_for_32_banks_have_conflicts_only_with_64(tmp_path):
    check = bank_check(tmp_path)
    assert output_of(check, "32") == ""
    conflicts = {line.split(",")[0] for line in output_of(check, "64").splitlines()}
    assert conflicts == {"8-byte read", "16-byte read", "transposed read"}


@pytest.mark.exhaustive
def test_the_layouts_of_gfx950_have_no_conflicts_in_its_64_banks(tmp_path):
    assert output_of(bank_check(tmp_path, "-D__gfx950__"), "64") == ""


@pytest.mark.slow
def test_the_hip_worker_from_sweep_to_release(modelled):
    """On the stand-in runtime, whose "times" count launches."""
    log = modelled.folder / "pinned.log"
    modelled.environment |= {
        "MODEL_GFX": "gfx90a,gfx942,gfx942",
        "HIP_VISIBLE_DEVICES": "2",
        "MODEL_LOG": str(log),
    }
    unpadded = {"family": "tile", "tile_m": 64, "tile_n": 64, "tile_k": 32}
    modelled.write_sweep(unpadded, dtype="fp16", problems="40x64x64,40x72x33")
    modelled.arch = ""
    run = modelled.scons("report", "package")
    modelled.arch = "gfx942"
    assert "Found Modelled gfx942 (gfx942), so arch=gfx942" in run.stderr
    assert "_True_True_True_False_64x64x32_2x2x1_32x32x16 is added" in run.stderr
    assert [(r["status"], r["detail"][:6]) for r in modelled.rows()] == [
        ("ok", ""), ("ok", ""), ("unsupported", "pad_n:"), ("ok", ""),
    ]  # fmt: skip
    assert [row["baseline"] for row in modelled.rows("s/best.csv")] == ["hipBLASLt"] * 2
    assert set(log.read_text().split()) == {"2"}
    assert json.loads(modelled.path("s/release/manifest.json").read_text())[
        "linked_library_checked"
    ]
    assert modelled.python(ON_MODELLED_GPU, "baseline") == "4 layouts\n"

    modelled.environment["HIP_VISIBLE_DEVICES"] = "0"
    assert "is gfx90a, and cannot run gfx942" in modelled.scons("bench", succeeds=False).stderr


def test_streamed_input_with_a_producer_thread(modelled):
    modelled.write_sweep(TILE | {"pipeline": "compv4"}, variant={"streamed": True})
    modelled.scons("kernels")
    output = modelled.python(ON_MODELLED_GPU, "streamed")
    assert output.splitlines() == ["right, status 0", "status 3", "status 1"]


@pytest.mark.slow
def test_a_streamed_tile_of_any_height_can_be_verified(modelled):
    modelled.write_sweep(TILE | NARROW | {"tile_m": 96}, variant={"streamed": True})
    modelled.scons("bench")
    assert [row["status"] for row in modelled.rows()] == ["ok"]
