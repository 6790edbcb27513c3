import pytest

import gemmery
from support import Project

FORMATS = [
    "int4_g128",
    "int4_g64",
    "int4_g32",
    "int8",
    "fp8",
    "fp8_g128",
    "fp8_g32",
    "mxfp4",
    "nvfp4",
]


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("quantized"))
    project.devices = "stand_ins:untried_device"
    space = {"family": "cpu_quantized", "block_m": 10, "block_k": 256}
    variants = [{"weights": FORMATS}, {"weights": ["int4_g32", "fp8_g128"], "layer": "gated"}]
    project.write_sweep(space, variant=variants, problems="3x64x128")
    project.write_sweep(space, name="t", dtype="fp16", problems="3x64x128")
    project.scons("sweep=s,t", "package", "-j2")
    return gemmery.load(project.path("s+t/release"))
