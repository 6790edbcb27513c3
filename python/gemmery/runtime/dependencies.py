"""Loads those dependencies of a library that the dynamic loader would miss or get wrong."""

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


def missing_sanitizer(library: SharedLibrary) -> str | None:
    """The sanitizer's runtime that a library needs and this process lacks.

    Loading such a library would end the process, since the runtime must be there from the start.
    """
    names = (name for name in library.needed if re.match(r"lib(clang_rt\.)?[at]san\b", name))
    return next((name for name in names if not _opens(name, os.RTLD_NOLOAD)), None)


def preload(library: SharedLibrary, folder: Path) -> None:
    """Loads the dependencies that lie in `folder`, or on the library's search path from there.

    The library itself is loaded from memory, so the dynamic loader does not know its `$ORIGIN`.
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
    """Loads PyTorch's copy of the HIP runtime, whether or not PyTorch is ever imported.

    PyTorch would load its copy beside the system's, and neither would know the other's streams.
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
