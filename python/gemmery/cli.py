"""The `gemmery` command."""

import argparse
import shutil
import sys
from pathlib import Path

from gemmery import __version__
from gemmery.errors import InputError
from gemmery.locations import DATA
from gemmery.runtime import GemmeryError


def init_workspace(folder: Path) -> None:
    taken = [name for name in ("SConstruct", "configs", "site_scons") if (folder / name).exists()]
    if taken:
        raise InputError(f"{folder} already has {' and '.join(taken)}; nothing was changed")
    shutil.copytree(DATA / "configs", folder / "configs")
    (folder / "site_scons").mkdir()
    for name in ("SConstruct", "site_scons/site_init.py"):
        shutil.copyfile(DATA / name, folder / name)
    (folder / "kernels").mkdir(exist_ok=True)
    if not (folder / ".gitignore").exists():
        (folder / ".gitignore").write_text("/build/\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="gemmery", description="Sweeps run through `scons`.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("init", help="make a workspace").add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    try:
        init_workspace(folder)
    except (GemmeryError, OSError) as error:
        sys.exit(f"gemmery: {error}")
    print(f"Made a workspace. In {folder}, run: scons sweep=bf16_rcr -j64")
