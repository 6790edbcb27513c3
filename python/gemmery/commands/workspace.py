"""`gemmery init` and `gemmery new`."""

import os
import re
import shutil
from pathlib import Path

from gemmery.commands.forks import fork_files
from gemmery.errors import InputError
from gemmery.files import write_atomically
from gemmery.locations import DATA, search_path

EXAMPLES = ("gemm", "softmax", "rms_norm")


def init_workspace(folder: Path) -> None:
    taken = [
        name for name in ("SConstruct", "configs", "site_scons") if os.path.lexists(folder / name)
    ]
    if taken:
        raise InputError(f"{folder} already has {' and '.join(taken)}; nothing was changed")
    shutil.copytree(DATA / "configs", folder / "configs")
    (folder / "site_scons").mkdir()
    for name in ("SConstruct", "site_scons/site_init.py"):
        shutil.copyfile(DATA / name, folder / name)
    (folder / "kernels").mkdir(exist_ok=True)
    if not os.path.lexists(folder / ".gitignore"):
        (folder / ".gitignore").write_text("/build/\n")


def require_workspace(folder: Path) -> None:
    if not (folder / "SConstruct").is_file():
        raise InputError("this folder has no SConstruct; `gemmery init DIR` makes a workspace")


def add_family(workspace: Path, name: str, like: str) -> None:
    """Copy an example or a shipped family into the workspace, under a new name."""
    require_workspace(workspace)
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name) or name == "gemm":
        raise InputError(
            f"{name!r} cannot name a family: it goes into C++ and file names, so it must be up to "
            "40 lower-case letters, digits and underscores, start with a letter, and not be 'gemm'"
        )
    families = (root / name for root in search_path(workspace, "kernels"))
    sweeps = (path for root in search_path(workspace, "configs") for path in root.glob(f"{name}.*"))
    if taken := [path for path in (*families, *sweeps) if os.path.lexists(path)]:
        raise InputError(f"{taken[0]} already has that name; nothing was changed")
    files = _example_files(name, like) if like in EXAMPLES else fork_files(workspace, name, like)
    for path, text in files.items():
        write_atomically(workspace / path, text)


def _example_files(name: str, example: str) -> dict[str, str]:
    return {
        f"configs/{name}.yaml" if source.suffix == ".yaml" else f"kernels/{name}/{source.name}": (
            source.read_text().replace(f"my_{example}", name)
        )
        for source in (DATA / "examples" / "families" / f"my_{example}").glob("*.*")
    }
