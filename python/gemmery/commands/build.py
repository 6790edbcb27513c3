"""Runs SCons to bring a command's kernels up to date."""

import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from gemmery.commands.workspace import require_workspace
from gemmery.errors import BuildError, InputError
from gemmery.pipeline.selection import select
from gemmery.pipeline.settings import read_settings
from gemmery.pipeline.steps import Steps
from gemmery.progress import Progress


def steps_for(variables: Mapping[str, str]) -> Steps:
    require_workspace(Path())
    settings, progress = read_settings(variables), Progress()
    if not settings.sweep:
        raise InputError("name a sweep, as in sweep=bf16_rcr")
    if settings.dask:
        raise InputError("this command runs on this machine, so it takes no dask=")
    selection = select(settings, Path.cwd(), progress)
    return Steps(replace(settings, arch=selection.arch.name), selection, Path.cwd(), progress)


def build_kernels(variables: Mapping[str, str], steps: Steps) -> None:
    words = (
        f"{name}={value}" for name, value in {**variables, "arch": steps.settings.arch}.items()
    )
    command = [sys.executable, "-m", "SCons", *words, "kernels"]
    if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
        raise BuildError("the kernels did not build")
