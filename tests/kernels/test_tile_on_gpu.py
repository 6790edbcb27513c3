"""The tile family as sm_80 code, which a Hopper runs from its PTX."""

from collections import Counter

import pytest

from sanitizing import assert_clean
from support import Project

pytestmark = pytest.mark.gpu
SPACE = {
    "family": "tile", "tile_m": 64, "tile_n": 64, "tile_k": 64,
    "pipeline": ["compv3", "compv4", "mem"], "scheduler": ["intrawave", "interwave"],
    "epilogue": ["cshuffle", "default"], "persistent": [False, True],
}  # fmt: skip
PADS = {"pad_m": True, "pad_n": True, "pad_k": True}
EVERY_KIND = ("dtype=fp16,bf16", "layout=rcr,rrr,crr,ccr")


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """The points of Composable Kernel's CI config, which test_tile_engine.py compares."""
    project = Project(tmp_path_factory.mktemp("tile"), "sm_80")
    project.write_sweep(
        SPACE,
        problems=[{"m": 1920, "n": 2048, "k": 704}, {"m": 256, "n": 128, "k": 512, "split_k": 3}],
    )
    project.scons(*EVERY_KIND, "bench")
    return project


def test_every_kernel_verifies(swept):
    assert Counter(row["status"] for row in swept.rows()) == {"ok": 16 * 8 * 2}
    assert all(row["baseline"].startswith("cuBLAS") for row in swept.rows("s/best.csv"))


def test_partial_tiles_odd_sizes_and_async_copies(swept):
    odd = {"tile_m": 96, "tile_n": 160, "tile_k": 48, "warp_tile_m": 16, "warp_tile_n": 16}
    spaces = (
        {"family": "tile", "pipeline": p, "split_k": [1, 2], **odd, **PADS}
        for p in ("compv4", "comp_async")
    )
    swept.write_sweep(*spaces, name="t", layout=["rcr", "rrr", "crr", "ccr"])
    assert len(swept.selftest("t")) == 8


@pytest.mark.needs("compute-sanitizer")
@pytest.mark.parametrize("tool", ["racecheck", "memcheck"])
def test_sanitizer(swept, tool):
    assert_clean(tool, "kernels/whole_tiles.py", swept.libraries())
