"""Writes <commit>.tar.xz: what a released commit stores when it runs in `workspace/`.

    python tests/stored/write_samples.py 337f583 28eeb96

This needs the git history and an x86-64-v3 processor. The archives stand for users' files, so do
not write one again to make a test pass. A release that adds a stored format adds an archive.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
FIRST = "337f583"
CPU = ("arch=cpu", "isa=x86-64")  # Every x86-64 processor runs this instruction set.
SWEEPS = ("plain", "batches", "groups", "variants", "pointwise")
LATER_SWEEPS = ("recorded", "packed", "heads", "axpy")


@dataclass
class Commit:
    code: Path
    workspace: Path

    def run(self, *arguments):
        variables = {"PYTHONPATH": str(self.code / "python"), "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=self.workspace,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout

    def scons(self, sweeps, *arguments):
        return self.run("-m", "SCons", "-Q", f"sweep={','.join(sweeps)}", *arguments)

    def keep(self, source, name):
        (self.workspace / source).rename(self.workspace / name)


def own(*names):
    return [f"configs/own/{name}.yaml" for name in names]


def check_out(name, folder):
    archive = subprocess.check_output(["git", "archive", name], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / "code", filter="data")
    commit = Commit(folder / "code", folder / "workspace")
    commit.workspace.mkdir()
    commit.run("-m", "gemmery", "init", ".")
    shutil.copytree(HERE / "workspace", commit.workspace, dirs_exist_ok=True)
    shutil.copy(commit.code / "examples/c/multiply.c", commit.workspace)
    return commit


def write_listings(commit, sweeps):
    """Notes the kernels to which these sweeps expand, and those that `gemmery init` wrote."""
    shipped = sorted(commit.workspace.glob("configs/*.yaml"))
    shipped = [f"configs/{path.name}" for path in shipped if "search" not in path.name]
    groups = [([*sweeps, "configs/fp16_ccr.yaml"], CPU), (shipped, ("arch=sm_90a",))]
    listings = [
        {"sweeps": names, "target": target, "kernels": commit.scons(names, *target, "list").split()}
        for names, target in groups
    ]
    (commit.workspace / "listings.json").write_text(json.dumps(listings, indent=1))


def write_releases(commit, sweeps, merges):
    commit.scons(sweeps, *CPU, "release_name=samples", "release_version=1.0", "bench", "package")
    joined = "+".join(Path(sweep).stem for sweep in sweeps)
    commit.keep(f"build/cpu/{joined}/release", "release")
    commit.keep(f"build/cpu/{joined}/results.csv", "results.csv")
    commit.scons(own("plain"), *CPU, "bench", "package")
    if merges:
        commit.scons(own("plain"), "arch=cpu", "isa=x86-64-v3", "build=v3", "package")
        parts = ("build/cpu/plain/release", "v3/cpu/plain/release")
        commit.run("-m", "gemmery", "merge", *parts, "--output", "both")
        commit.keep("both/release", "merged")


def write_archive(workspace, path):
    patterns = (
        *("SConstruct", "*.json", "*.c", "networks.py", "configs", "release", "merged", "models"),
        *("results.csv", "build/cpu/journal.sqlite", "build/cpu/plain/*.csv"),
        *("build/cpu/plain/run.json", "build/cpu/plain/release"),
    )

    def without_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    (workspace / "compile_commands.json").unlink(missing_ok=True)
    with tarfile.open(path, "w:xz", preset=9) as archive:
        for kept in (each for pattern in patterns for each in sorted(workspace.glob(pattern))):
            archive.add(kept, kept.relative_to(workspace), filter=without_owner)


def write_samples(name):
    # A saved model holds the path of its release, so the folder's name says nothing of the machine.
    with tempfile.TemporaryDirectory(prefix="samples-", dir="/tmp") as folder:
        commit, has_models = check_out(name, Path(folder)), name != FIRST
        sweeps = own(*SWEEPS, *(LATER_SWEEPS if has_models else ()))
        if has_models:
            commit.run("save_models.py", "record")
        write_listings(commit, sweeps)
        write_releases(commit, sweeps, merges=has_models)
        if has_models:
            commit.run("save_models.py", "save")
        write_archive(commit.workspace, HERE / f"{name}.tar.xz")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        write_samples(argument)
