"""Where the kernels, the sweeps and the SCons tool are: in the wheel, or in the checkout."""

import filecmp
import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
DATA = PACKAGE / "data" if (PACKAGE / "data").is_dir() else PACKAGE.parents[1]
VERIFIER_SOURCE = DATA / "kernels/common/gpu/verifier.cu"
# By name, since in a checkout a user's own families lie beside them.
SHIPPED_FAMILIES = (
    "cpu", "cpu_attention", "cpu_quantized", "elementwise", "hopper", "hopper_attention",
    "hopper_quantized", "hopper_quantized_gemv", "tile",
)  # fmt: skip


def is_shipped_family(folder: Path) -> bool:
    """An unchanged copy counts, as in a checkout that is built with an installed Gemmery."""
    shipped = DATA / "kernels" / folder.name
    names = [path.name for path in shipped.glob("*") if path.is_file()]
    _, *differing = filecmp.cmpfiles(shipped, folder, names, shallow=False)
    return folder.name in SHIPPED_FAMILIES and not any(differing)


def search_path(workspace: Path, folder: str) -> list[Path]:
    """A workspace's own `kernels` or `configs` come before the shipped ones."""
    candidates = dict.fromkeys([workspace.resolve() / folder, DATA / folder])
    return [path for path in candidates if path.is_dir()]


def rocm_roots() -> list[Path]:
    return [Path(root) for root in (os.environ.get("ROCM_PATH"), "/opt/rocm") if root]


def toolpath() -> list[str]:
    """The `toolpath` under which an SConstruct finds the `pipeline` tool."""
    return [str(DATA / "site_scons" / "site_tools")]
