"""Families and forks written for commit 337f583, built and loaded by today's code.

These tests run that commit, so they need the git history. tests/stored/ has the ones that do not.
"""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from gemmery.toolchains.trailer import read_intact
from real_toolchains import toolchain
from support import ROOT, Run

pytestmark = pytest.mark.exhaustive
RELEASED = "337f583"
# A fork of a shipped family, and a user's own GEMM and own operation, each with its sweep.
SWEEPS = {
    "fork": ("sweep=bf16_rcr", "max_kernels=2", "problems=64x64x64,8x128x64"),
    "mine": ("sweep=mine", "max_kernels=2", "problems=32x32x32"),
    "soft": ("sweep=soft", "max_kernels=2", "problems=8x64"),
}
USE_RELEASES = """
import sys, ml_dtypes, numpy as np, gemmery
a = np.arange(64 * 64).reshape(64, 64).astype(np.float32) % 3
for name in ("bf16_rcr", "mine"):
    x = a.astype(ml_dtypes.bfloat16)
    product = gemmery.load(f"{sys.argv[1]}/{name}/release").gemm(x, x.T)
    assert np.array_equal(product, (a @ a.T).astype(x.dtype))
soft = gemmery.load("stored/soft/release")
x, y = np.zeros((8, 64), ml_dtypes.bfloat16), np.zeros((8, 64), ml_dtypes.bfloat16)
soft.run("soft", x, y)
assert (y == 1 / 64).all()
"""


@dataclass
class Installation:
    code: Path
    workspace: Path

    def run(self, *arguments, **environment):
        variables = {
            "PYTHONPATH": str(self.code / "python"),
            "GEMMERY_LOCKS": str(self.workspace.parent),
        }
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.workspace,
            env=os.environ | variables | environment,
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return Run(result.returncode, result.stdout, result.stderr)

    def scons(self, *arguments):
        return self.run("-m", "SCons", "arch=cpu", *arguments)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """It has built and packaged each sweep, and `stored` is a copy of what it made."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(
        ["git", "archive", RELEASED], cwd=ROOT, capture_output=True, check=False
    )
    if archive.returncode:
        pytest.skip(f"needs a clone that has commit {RELEASED}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "code", filter="data")
    old = Installation(folder / "code", folder / "workspace")
    old.workspace.mkdir()
    old.run("-m", "gemmery", "init", ".")
    old.run("-m", "gemmery", "new", "mine")
    old.run("-m", "gemmery", "new", "soft", "--like", "softmax")
    for family in ("cpu", "hopper", "tile"):
        shutil.copytree(old.code / "kernels" / family, old.workspace / "kernels" / family)
    for arguments in SWEEPS.values():
        old.scons(*arguments, "bench", "package")
    shutil.copytree(old.workspace / "build/cpu", old.workspace / "stored")
    return old


@pytest.fixture
def today(released):
    return Installation(ROOT, released.workspace)


def test_its_workspace_builds_on_in_place_and_its_loader_refuses_the_new_releases(released, today):
    # The softmax is an operation written as a class. Its release loads, but it needs an upgrade.
    with pytest.raises(AssertionError, match="An operation as a class"):
        today.scons(*SWEEPS["soft"])
    for arguments in (SWEEPS["fork"], SWEEPS["mine"]):
        name = arguments[0].removeprefix("sweep=")
        against = (f"against=stored/{name}/results.csv", "threshold=100000")
        did = today.scons(*arguments, *against, "compare", "package").did
        assert did["compiled"] == 2
        assert "failed" not in did
        assert today.scons(*arguments, *against, "compare", "package").did == {}
        old, new = (
            [
                (row["kernel"], row["sizes"], row["status"])
                for row in csv.DictReader(io.StringIO(text))
            ]
            for text in (
                (today.workspace / folder / name / "results.csv").read_text()
                for folder in ("stored", "build/cpu")
            )
        )
        assert new == old
        manifest = today.workspace / "build/cpu" / name / "release/manifest.json"
        assert json.loads(manifest.read_text())["linked_library_checked"]
    today.run("-c", USE_RELEASES, "stored")
    today.run("-c", USE_RELEASES, "build/cpu")
    with pytest.raises(AssertionError, match="has version 2, and this Gemmery reads up to 1"):
        released.run("-c", USE_RELEASES, "build/cpu")


@pytest.mark.needs("nvcc")
@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_its_forks_of_the_gpu_families_compile(today, arch):
    run = today.run("-m", "SCons", f"arch={arch}", "sweep=bf16_rcr", "max_kernels=1", "kernels")
    assert run.did == {"compiled": 1}


def test_serialised_wgmma_is_said_once_and_kept(today):
    """With CUDA 12.6, ptxas serialises the wgmma instructions of that commit's Hopper family."""
    nvcc = str(toolchain("cuda-12.6") / "bin/nvcc")
    arguments = ("arch=sm_90a", "sweep=bf16_rcr", "max_kernels=2", "build=older", "kernels")
    run = today.run("-m", "SCons", *arguments, NVCC=nvcc)
    assert run.stderr.count("wgmma") == 1
    libraries = (today.workspace / "older/sm_90a/kernels").glob("*.so")
    notes = [read_intact(path).resources.compiler_note for path in libraries]
    assert notes == ["ptxas serialised its wgmma instructions (C7515)"] * 2
