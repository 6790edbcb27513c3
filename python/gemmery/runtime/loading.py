"""Checks a release or a kernel's library before the dynamic loader sees it.

The loader maps a truncated file and dies on touching it, and a processor dies of an instruction
that it lacks, so both are ruled out first.
"""

import hashlib
import json
import os
import platform
import re
import struct
from pathlib import Path

from . import processor
from .abi import ABI_VERSION, Binary
from .errors import DeviceError, LoadError
from .library import Library

RELEASE_FORMAT = 1
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
_ELF_HEADER = struct.Struct("<4s14xH20xQ10xHH")
_by_checksum: dict[str, Binary] = {}


def load(path: str | os.PathLike[str]) -> Library:
    """Loads a release's folder, or one kernel's `.so`."""
    file, expected = _read_manifest(Path(path)) if Path(path).is_dir() else (Path(path), None)
    try:
        content = file.read_bytes()
        checksum = hashlib.sha256(content).hexdigest()
        if expected not in (None, checksum):
            raise LoadError(f"checksum: {file} is damaged; it does not match the manifest")
        if checksum not in _by_checksum:
            _check_loadable(file, content)
            # From a copy in memory: the loader knows a library by its path, so it would hand back
            # the old one after a rebuild, and a file overwritten in place would kill the process.
            descriptor = os.memfd_create(file.name[:200])
            with os.fdopen(descriptor, "wb", closefd=False) as copy:
                copy.write(content)
            _by_checksum[checksum] = Binary(f"/proc/{os.getpid()}/fd/{descriptor}")
    except OSError as error:
        raise LoadError(f"load: cannot read {file}: {error.strerror}") from None
    return Library(_by_checksum[checksum])


def _read_manifest(folder: Path) -> tuple[Path, str]:
    file = folder / "manifest.json"
    try:
        manifest = json.loads(file.read_bytes())
        for key, known in (("format", RELEASE_FORMAT), ("abi", ABI_VERSION)):
            if manifest[key] > known:
                raise LoadError(
                    f"{key}: {folder} has version {manifest[key]}, and this Gemmery reads up to "
                    f"{known}; upgrade it"
                )
        return folder / manifest["library"], str(manifest["checksums"][manifest["library"]])
    except OSError as error:
        raise LoadError(f"load: {folder} is not a release: {file}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise LoadError(f"manifest: {file} is damaged ({error!r})") from None


def _check_loadable(file: Path, content: bytes) -> None:
    header = content[: _ELF_HEADER.size].ljust(_ELF_HEADER.size, b"\xff")
    magic, machine, sections, section_bytes, section_count = _ELF_HEADER.unpack(header)
    if magic != b"\x7fELF":
        raise LoadError(f"load: {file} is not a shared library")
    if sections + section_bytes * section_count > len(content):
        raise LoadError(f"load: {file} is truncated")
    if (built_for := _ELF_MACHINES.get(machine, machine)) != platform.machine():
        raise DeviceError(f"isa: {file} is for {built_for}, and this is {platform.machine()}")
    supported = processor.supported_instruction_sets()
    for isa in re.findall(rb'"isa": "([\w.-]+)"', content):
        if isa.decode() not in supported:
            raise DeviceError(
                f"isa: {file} needs {isa.decode()}, and this processor stops at {supported[-1]}"
            )
