import importlib.util
import os
import shutil
from types import SimpleNamespace

import hypothesis
import pytest

from gemmery import DeviceError
from gemmery.archs import arch_named
from gemmery.bench.devices.discovery import device_for, open_device
from gemmery.toolchains.nvcc import nvcc_toolchain
from modelled_cuda import build_toolkit, real_headers
from modelled_rocm import build_rocm
from support import ROOT, Project, output_of

hypothesis.settings.register_profile(
    "seeded", derandomize=True, max_examples=60, deadline=None, database=None
)
hypothesis.settings.load_profile("seeded")
# A worker that a test starts itself imports the stand-in devices from here.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.getenv("PYTHONPATH"), f"{ROOT}/tests")))

HOPPER_SPACES = (
    {"family": "hopper", "tile_m": 128, "tile_n": 256, "cluster_m": 2},
    {
        "family": "hopper",
        "tile_m": 64,
        "tile_n": 128,
        "tile_k": 128,
        "cluster_m": 2,
        "cluster_n": 2,
        "swap": True,
    },
    {"family": "hopper", "tile_m": 128, "tile_n": 176, "cluster_n": 2, "ping_pong": True},
    {"family": "hopper", "tile_m": 256, "tile_n": 160, "cluster_n": 2},
    {"family": "hopper", "tile_m": 64, "tile_n": 48, "consumers": 1, "stages": 2},
    {
        "family": "hopper",
        "tile_m": 16,
        "tile_n": 64,
        "consumers": 1,
        "swap": True,
        "stages": "half",
    },
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Slow tests are exhaustive, and tests that share a slow fixture go to one worker."""
    for item in items:
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.exhaustive)
        shared = {"cpu_build", "cpu_release", "hopper_build"} & set(item.fixturenames)
        by_file = {"built", "swept", "machine", "cluster", "checkout", "tab"} & set(
            item.fixturenames
        )
        if (shared or by_file) and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group("libraries" if shared else item.path.stem))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            device_for(arch_named("sm_90a"))
        except DeviceError as error:
            pytest.skip(f"needs a Hopper GPU: {error}")
    for marker in item.iter_markers("needs"):
        require(*marker.args)


def require(*names):
    for name in names:
        if not (shutil.which(name) or (name.isidentifier() and importlib.util.find_spec(name))):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}")


@pytest.fixture(scope="session")
def modelled_rocm(tmp_path_factory):
    require("clang++-22", "hip")
    return build_rocm(tmp_path_factory.mktemp("model") / "rocm")


@pytest.fixture(scope="session")
def modelled_cuda(tmp_path_factory):
    require("nvcc")
    return build_toolkit(tmp_path_factory.mktemp("model") / "cuda")


@pytest.fixture(scope="session")
def stand_in_cudart(tmp_path_factory):
    """The `environment` that preloads it, and the `link_flags` that name the real one."""
    require("nvcc")
    library = tmp_path_factory.mktemp("cudart") / "stand_in.so"
    source = ROOT / "tests/kernels/stand_in_cudart.c"
    output_of("gcc", "-shared", "-fPIC", f"-I{real_headers()}", source, "-o", library)
    environment = {
        "LD_PRELOAD": str(library),
        "PYTHONPATH": f"{ROOT}/python",
        "CUDA_VISIBLE_DEVICES": "",
    }
    toolchain = nvcc_toolchain(arch_named("sm_80"), False)
    link_flags = toolchain.forward_to_link(toolchain.link_flags)
    return SimpleNamespace(environment=environment, link_flags=link_flags)


@pytest.fixture(scope="session", autouse=True)
def _remembered_compiles(tmp_path_factory, worker_id):
    base = tmp_path_factory.getbasetemp()
    os.environ["REMEMBERED"] = str((base if worker_id == "master" else base.parent) / "remembered")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture(scope="session")
def cpu_build(tmp_path_factory):
    """A cpu kernel for each dtype and layout, with blocks small enough for tests to cross them."""
    built = Project(tmp_path_factory.mktemp("cpu"))
    space = {"family": "cpu", "block_m": 48, "block_n": 96, "block_k": 64}
    built.write_sweep(space, dtype=["fp16", "bf16"], layout=["rcr", "rrr", "crr", "ccr"])
    built.scons("kernels", "export")
    return built


@pytest.fixture(scope="session")
def cpu_release(tmp_path_factory):
    built = Project(tmp_path_factory.mktemp("release"), shortcuts=False)
    built.write_sweep(
        {"family": "cpu", "micro_m": [1, 6]},
        problems="1x512x512,192x192x192",
        release_name="demo",
        release_version="1.2",
    )
    built.write_sweep({"family": "cpu"}, name="t", dtype="fp16", layout="rrr")
    built.scons("sweep=s,t", "package")
    return built


@pytest.fixture(scope="session")
def hopper_build(tmp_path_factory):
    built = Project(tmp_path_factory.mktemp("hopper"), "sm_90a")
    built.write_sweep(*HOPPER_SPACES, dtype=["fp16", "bf16"], layout=["rcr", "rrr", "crr", "ccr"])
    built.scons("kernels")
    return built


@pytest.fixture(scope="session")
def hopper_release(hopper_build):
    options = {"pdl": True, "split_k": [1, 4], "reduction": ["two_stage", "atomic", "stream_k"]}
    spaces = (HOPPER_SPACES[0] | options, HOPPER_SPACES[-1] | options)
    hopper_build.write_sweep(*spaces, name="t", problems="16x1024x8192,2048x2048x512")
    hopper_build.scons("sweep=t", "dtype=bf16,fp16", "package")
    return hopper_build.path("t/release")


@pytest.fixture(scope="session")
def gpu(hopper_build):
    return open_device(device_for(arch_named("sm_90a")), hopper_build.path("verifier.so"))


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def launches(monkeypatch):
    """The operation of each kernel that is launched."""
    from gemmery.runtime.abi import PlannedCall

    seen, launch = [], PlannedCall.launch

    def noted(call, *arguments):
        seen.append(call._call.operation.decode())
        return launch(call, *arguments)

    monkeypatch.setattr(PlannedCall, "launch", noted)
    return seen
