"""Runs SCons to bring a command's kernels up to date."""

import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from gemmery.errors import BuildError, InputError
from gemmery.locations import DATA, PACKAGE, is_workspace
from gemmery.pipeline.selection import select
from gemmery.pipeline.settings import read_settings
from gemmery.pipeline.steps import Steps
from gemmery.progress import Progress


def steps_for(variables: Mapping[str, str]) -> Steps:
    settings, progress = read_settings(variables), Progress()
    if not settings.sweep:
        raise InputError("name a sweep, as in sweep=bf16_rcr")
    if settings.dask:
        raise InputError("this command runs on this machine, so it takes no dask=")
    selection = select(settings, Path.cwd(), progress)
    return Steps(replace(settings, arch=selection.arch.name), selection, Path.cwd(), progress)


def scons_command(sconstruct: Path) -> list[str]:
    """Make a command that runs SCons with this copy of Gemmery, however that was imported."""
    program = "import sys; sys.path.insert(0, sys.argv.pop(1)); import SCons.Script as s; s.main()"
    return [sys.executable, "-P", "-c", program, str(PACKAGE.parent), "-Q", "-f", str(sconstruct)]


def build_kernels(variables: Mapping[str, str], steps: Steps) -> None:
    words = (
        f"{name}={value}" for name, value in {**variables, "arch": steps.settings.arch}.items()
    )
    sconstruct = Path("SConstruct") if is_workspace(Path()) else DATA / "SConstruct"
    command = [*scons_command(sconstruct), *words, "kernels"]
    if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
        raise BuildError("the kernels did not build")
