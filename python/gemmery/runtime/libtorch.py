"""The PyTorch that a library needs, if it was built from a PyTorch extension."""

import importlib
import re
from pathlib import Path

from .elf import SharedLibrary
from .errors import LoadError

LIBRARY_PREFIXES = ("libc10", "libtorch")
VERSION_MARK = "gemmery pytorch: "  # precedes the version that the library was compiled with
_CPP_SYMBOL = re.compile(rb"\0_Z[A-Z]*(2at|3c10|5torch|6caffe2)\d")


def pytorch_requirement(library: SharedLibrary, content: bytes) -> str | None:
    """A requirement such as `torch==2.13.0`. Code that keeps to the stable ABI takes later ones."""
    built = re.search(VERSION_MARK.encode() + rb"([\w.]+)\S* for (0x[\da-fA-F]+)?", content)
    if not (built and any(name.startswith(LIBRARY_PREFIXES) for name in library.needed)):
        return None
    if _CPP_SYMBOL.search(content):
        return f"torch=={built[1].decode()}"
    if target := int(built[2] or b"0", 16):  # TORCH_TARGET_VERSION, with a byte for each number
        return f"torch>={target >> 56}.{target >> 48 & 255}"
    return f"torch>={built[1].decode()}"


def load_pytorch(file: Path, requirement: str) -> None:
    """Imports PyTorch, which loads its libraries. Another version could crash the process."""
    try:
        found = str(importlib.import_module("torch").__version__).partition("+")[0]
    except ImportError as error:
        raise LoadError(f"pytorch: {file} needs {requirement}: {error}") from None
    sign, built = requirement[5:7], requirement[7:]
    if found != built and (sign == "==" or _numbers(found) < _numbers(built)):
        raise LoadError(
            f"pytorch: {file} needs {requirement}, and this is {found}; install that version, or "
            "build the release again"
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
