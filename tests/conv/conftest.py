import json

import pytest

import gemmery
from support import Project
from trial_projects import EITHER_ARCH

SPACES = (
    {"family": "cpu_conv", "block_m": 48, "block_n": 96},  # Small images cross these blocks.
    {
        "family": "hopper_conv",
        "tile_m": 128,
        "tile_n": 64,
        "cluster_m": 2,
        "grouped": [False, True],
    },
    {"family": "hopper_narrow_conv", "rows": 7},
    {"family": "tile_conv", "tile_n": 64},
)
# The layers of test_models.py. The release wins on a batch of 2, and loses on one of 16.
PROBLEMS = """batch,height,width,in_channels,out_channels,kernel,stride,padding,groups,bias
2,12,12,3,16,3,2,1,1,yes
16,12,12,3,16,3,2,1,1,yes
2,6,6,16,16,3,1,1,16,no
2,6,6,256,256,3,1,1,2,no
"""


@pytest.fixture(scope="session", params=EITHER_ARCH)
def built(request, tmp_path_factory):
    """A release, which has passed every trial."""
    project = Project(tmp_path_factory.mktemp("conv"), request.param)
    (project.folder / "configs/layers.csv").write_text(PROBLEMS)
    project.write_sweep(*SPACES, layout="r", problems="layers.csv")
    project.scons("package")
    path = project.path("s/release/manifest.json")
    manifest = json.loads(path.read_text())
    for choice in manifest["choices"]:
        assert choice["speedup"] > 0
        choice["speedup"] = 0.9 if choice["batch"] == 16 else 1.1
    path.write_text(json.dumps(manifest))
    project.device = "cpu" if request.param == "cpu" else "cuda"
    return project


@pytest.fixture
def library(built):
    return gemmery.load(built.path("s/release"))


def pytest_itemcollected(item):
    if "built" in item.fixturenames:  # Every file here shares it, so one worker takes them all.
        item.add_marker(pytest.mark.xdist_group("conv"))
