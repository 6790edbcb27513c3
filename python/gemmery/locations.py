"""Where the kernels, the sweeps and the SCons tool are: in the wheel, or in the checkout."""

import filecmp
import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
DATA = PACKAGE / "data" if (PACKAGE / "data").is_dir() else PACKAGE.parents[1]
VERIFIER_SOURCE = DATA / "kernels/common/gpu/verifier.cu"


def is_shipped_family(folder: Path) -> bool:
    """Whether the folder is one of Gemmery's own families, or an unchanged copy of one.

    In a checkout, users' families lie beside them. So each has a file SHIPPED with its name in it.
    """
    shipped = DATA / "kernels" / folder.name
    names = [path.name for path in shipped.glob("*") if path.is_file()]
    _, *differing = filecmp.cmpfiles(shipped, folder, names, shallow=False)
    is_marked = "SHIPPED" in names and (shipped / "SHIPPED").read_text().strip() == folder.name
    return is_marked and not any(differing)


def is_workspace(folder: Path) -> bool:
    """Whether `scons sweep=NAME` runs a sweep in this folder."""
    file = folder / "SConstruct"
    text = file.read_bytes() if file.is_file() else b""
    return b".Pipeline(" in text and b"COMMAND_LINE_TARGETS" in text


def search_path(workspace: Path, folder: str) -> list[Path]:
    """A workspace's own `kernels` or `configs` come before the shipped ones."""
    candidates = dict.fromkeys([workspace.resolve() / folder, DATA / folder])
    return [path for path in candidates if path.is_dir()]


def rocm_roots() -> list[Path]:
    return [Path(root) for root in (os.environ.get("ROCM_PATH"), "/opt/rocm") if root]


def toolpath() -> list[str]:
    """The `toolpath` under which an SConstruct finds the `pipeline` tool."""
    return [str(DATA / "site_scons" / "site_tools")]
