"""Loads the right copy of each library that another needs, where the loader alone would not."""

import ctypes
import importlib.util
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path

from .elf import SharedLibrary, read_library

# PyTorch for ROCm has its own HIP runtime, or takes one from AMD's wheel.
_PACKAGES_WITH_HIP = ("torch", "_rocm_sdk_core")


def preload(library: SharedLibrary, folder: Path) -> None:
    """The library is loaded from memory, so the loader cannot tell that its `$ORIGIN` is `folder`.

    What is still missing, the loader will name.
    """
    relative = (re.fullmatch(r"\$\{?ORIGIN\}?/?(.*)", entry) for entry in library.search_path)
    folders = [folder, *(folder / found[1] for found in relative if found)]
    for name in library.needed:
        if _opens(name, os.RTLD_NOLOAD):
            continue
        if name.startswith("libamdhip64."):
            _share_pytorchs_hip(name)
        # A wheel carries a spare copy of libgomp, for machines that have none. A repaired one
        # carries all that it needs.
        carried = next(filter(Path.is_file, (each / name for each in folders)), None)
        if carried and not _opens(name):
            _opens(str(carried.absolute()))


def _opens(name: str, flags: int = 0) -> bool:
    with suppress(OSError):
        ctypes.CDLL(name, os.RTLD_LOCAL | flags)
        return True
    return False


def _share_pytorchs_hip(soname: str) -> None:
    """PyTorch loads its own runtime even if the system's is loaded, and neither of the two would
    know the other's streams. So its copy is loaded first, whether or not it is ever imported.
    """
    copies = {read_library(path.read_bytes()).soname: path for path in _packaged_hip_runtimes()}
    if soname in copies:
        _opens(str(copies[soname]))
    elif copies:
        warnings.warn(
            f"this library needs {soname}, and PyTorch has {', '.join(copies)}, so it must not be "
            "given PyTorch's tensors; build it with the same major version of ROCm",
            RuntimeWarning,
            stacklevel=4,
        )


def _packaged_hip_runtimes() -> list[Path]:
    folders: list[str] = []
    for package in _PACKAGES_WITH_HIP:
        with suppress(ValueError):  # a module that is in sys.modules with no spec
            if spec := importlib.util.find_spec(package):
                folders += spec.submodule_search_locations or ()
    return [path for folder in folders for path in Path(folder).glob("lib/libamdhip64.so*")]
