"""What a library needs of the machine that loads it, and which of that is missing."""

import ctypes
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .elf import SharedLibrary
from .errors import DeviceError, LoadError

# The first driver for each major version of CUDA, which runs every minor version's machine code.
_FIRST_DRIVERS = {12: 525, 13: 580}
_GLIBC_FEATURES = {"GLIBC_ABI_DT_RELR": "GLIBC_2.36"}
_REMEDIES = {
    "libgomp": "GCC's OpenMP runtime",
    "libomp": "LLVM's OpenMP runtime",
    "libstdc++": "GCC's C++ runtime",
    "libamdhip64": "ROCm's HIP runtime",
    "libcudart": "the CUDA runtime",
    "libcuda": "NVIDIA's driver",
    **dict.fromkeys(("libc10_cuda", "libtorch_cuda"), "from PyTorch's build for CUDA"),
    **dict.fromkeys(("libc10_hip", "libtorch_hip"), "from PyTorch's build for ROCm"),
}


def numbers_of(version: str) -> tuple[int, ...]:
    """A version as numbers. Both GLIBC_2.34 and 2.34 give (2, 34)."""
    return tuple(map(int, re.findall(r"\d+", version.rpartition("_")[2])))


def newest_version(library: SharedLibrary, family: str) -> tuple[int, ...]:
    """The newest symbol version that the library needs of a family such as GLIBC, or ()."""
    versions = (_GLIBC_FEATURES.get(v, v) for each in library.needed.values() for v in each)
    matching = (version for version in versions if re.fullmatch(rf"{family}_[\d.]+", version))
    return max(map(numbers_of, matching), default=())


@dataclass(frozen=True)
class Requirements:
    """The manifest's `requires`."""

    glibc: str
    libraries: dict[str, list[str]]
    cuda: str | None = None  # the version of the runtime that is linked into it
    driver: str | None = None

    @classmethod
    def of(cls, library: SharedLibrary, cuda: str | None = None) -> "Requirements":
        driver = None
        if cuda:
            major = numbers_of(cuda)[0]
            first = f" ({_FIRST_DRIVERS[major]} or later)" if major in _FIRST_DRIVERS else ""
            driver = f"an NVIDIA driver for CUDA {major}{first}"
        elif any(name.startswith("libamdhip64.") for name in library.needed):
            driver = "the amdgpu driver"
        return cls(
            ".".join(map(str, newest_version(library, "GLIBC") or (2, 0))),
            {name: sorted(library.needed[name]) for name in sorted(library.needed)},
            cuda,
            driver,
        )

    @classmethod
    def from_manifest(cls, fields: Mapping[str, Any]) -> "Requirements":
        cuda = fields["cuda"] and str(fields["cuda"])
        return cls(str(fields["glibc"]), dict(fields["libraries"]), cuda, fields["driver"])

    def check(self, file: Path) -> None:
        """Raises if glibc or the driver is too old. A missing driver is reported by a call."""
        glibc = _installed_glibc()
        if not glibc or numbers_of(glibc) < numbers_of(self.glibc):
            raise LoadError(
                f"glibc: {file} needs glibc {self.glibc}, and this machine has {glibc or 'none'}; "
                "build it on a machine that is no newer than this one"
            )
        if (
            self.cuda
            and (runs := _cuda_version_of_driver())
            and runs[:1] < numbers_of(self.cuda)[:1]
        ):
            raise DeviceError(
                f"driver: {file} was built with CUDA {self.cuda} and needs {self.driver}, and this "
                f"machine's stops at CUDA {runs[0]}.{runs[1]}"
            )

    def explain(self, file: Path, complaint: str) -> str:
        """The dynamic loader's complaint, with the requirement that it is about."""
        words = set(re.findall(r"[\w.+-]+", complaint))
        for name, versions in self.libraries.items():
            if name in words:
                remedy = _REMEDIES.get(name.partition(".so")[0])
                what = f"{name} ({remedy})" if remedy else name
                if lacking := ", ".join(sorted(words.intersection(versions))):
                    return f"library: {file} needs a newer {what}, one that has {lacking}"
                return f"library: {file} needs {what}, which cannot be loaded: {complaint}"
        return f"load: {file}: {complaint}"


def _installed_glibc() -> str | None:
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2]
    except (ValueError, OSError):  # another C library, such as musl
        return None


def _cuda_version_of_driver() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs. Asking does not start CUDA, so a fork stays safe."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed or not version.value else divmod(version.value // 10, 100)
