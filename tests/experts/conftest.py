import pytest

import gemmery
from support import Project


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """Packaging puts each of its kernels through every trial."""
    project = Project(tmp_path_factory.mktemp("experts"))
    project.environment["OMP_NUM_THREADS"] = "1"  # Threads wait long for each other on a busy host.
    variants = [{"transposed": [False, True]}, {"weights": ["int4_g32", "mxfp4"]}]
    space = {"family": "cpu_experts", "block_m": 24}
    project.write_sweep(space, variant=variants, layout="r", problems="3x64x64x4x2")
    project.write_sweep(
        {"family": "cpu_quantized"}, name="t", variant={"weights": "int4_g32"}, problems="3x64x64"
    )
    project.scons("sweep=s,t", "package", "-j2")
    return gemmery.load(project.path("s+t/release"))
