"""Checks a release or a kernel's library before the dynamic loader sees it.

The loader maps a truncated file and dies on touching it, and a processor dies of an instruction
that it lacks, so both are ruled out first.
"""

import ctypes
import hashlib
import json
import os
import platform
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..library import Library
from . import origins, processor
from .abi import ABI_VERSION, Binary
from .dependencies import preload
from .elf import SharedLibrary, read_library
from .errors import DeviceError, GemmeryError, LoadError
from .fingerprints import is_only_rewritten
from .merged import MergedLibrary, Part
from .origins import Origin
from .requirements import Requirements

RELEASE_FORMAT = 1
MERGED_FORMAT = 2  # so that a Gemmery from before merging asks to be upgraded
_MFD_CLOEXEC = 1
_by_checksum: dict[str, Binary] = {}


def load(path: str | os.PathLike[str]) -> Library:
    """Loads a release's folder, or one kernel's `.so`."""
    if not Path(path).is_dir():
        content = _read(Path(path))
        return _known(Library(_binary(Path(path), content, None), _origin(Path(path), content)))
    folder = release_folder(Path(path))
    with _manifest_of(folder) as manifest:
        if "archs" in manifest:
            parts = [_part(folder / target, entry) for target, entry in manifest["archs"].items()]
            return _known(MergedLibrary(parts, _origin(folder, json.dumps(manifest).encode())))
    return _release(folder, *_library_in(folder))


origins.load = load


def _origin(path: Path, content: bytes) -> Origin:
    return Origin(str(path.absolute()), hashlib.sha256(content).hexdigest())


def _known(library: Library) -> Library:
    origins.by_checksum[library._origin.checksum] = library
    return library


def _release(folder: Path, file: Path, content: bytes, recorded: Requirements | None) -> Library:
    binary = _binary(file, content, recorded)
    with _manifest_of(folder) as manifest:
        origin = _origin(folder, json.dumps(manifest).encode())
        return _known(Library(binary, origin, manifest))


def release_folder(folder: Path) -> Path:
    """The folder that `gemmery merge` wrote, or a sweep's, stands for the release in it."""
    inner = folder / "release"
    return inner if inner.is_dir() and not (folder / "manifest.json").exists() else folder


def _part(folder: Path, entry: Mapping[str, Any]) -> Part:
    """Damage is an error at once. What this machine lacks matters only to a call that needs it."""
    span, library = entry["capabilities"], _library_in(folder)
    devices = range(span[0], span[1] + 1) if span else (str(entry["arch"]),)
    try:
        return Part(folder.name, devices, tuple(entry["kernels"]), _release(folder, *library))
    except (DeviceError, LoadError) as error:
        return Part(folder.name, devices, tuple(entry["kernels"]), None, str(error))


def _library_in(folder: Path) -> tuple[Path, bytes, Requirements | None]:
    with _manifest_of(folder) as manifest:
        name, requires = manifest["library"], manifest.get("requires")  # the first had none
        recorded = Requirements.from_manifest(requires) if requires else None
        file, expected = folder / name, str(manifest["checksums"][name])
        content = _read(file)
        if hashlib.sha256(content).hexdigest() == expected:
            return file, content, recorded
        if not is_only_rewritten(content, manifest.get("fingerprint", {})):
            raise LoadError(f"checksum: {file} is damaged; it does not match the manifest")
    return (
        file,
        content,
        Requirements.of(read_library(content), recorded.cuda if recorded else None),
    )


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise LoadError(f"load: cannot read {file}: {error.strerror}") from None


def _binary(file: Path, content: bytes, recorded: Requirements | None) -> Binary:
    checksum = hashlib.sha256(content).hexdigest()
    if checksum not in _by_checksum:
        _by_checksum[checksum] = _open(file, content, recorded)
    return _by_checksum[checksum]


@contextmanager
def _manifest_of(folder: Path) -> Iterator[Any]:
    """A key that the block misses is reported as damage."""
    file = folder / "manifest.json"
    try:
        manifest = json.loads(file.read_bytes())
        newest = MERGED_FORMAT if "archs" in manifest else RELEASE_FORMAT
        for key, known in (("format", newest), ("abi", ABI_VERSION)):
            if manifest[key] > known:
                raise LoadError(
                    f"{key}: {folder} has version {manifest[key]}, and this Gemmery reads up to "
                    f"{known}; upgrade it"
                )
        yield manifest
    except GemmeryError:
        raise
    except OSError as error:
        raise LoadError(f"load: {folder} is not a release: {file}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LoadError(f"manifest: {file} is damaged ({error!r})") from None


def _open(file: Path, content: bytes, recorded: Requirements | None) -> Binary:
    try:
        library = read_library(content)
    except ValueError as error:
        raise LoadError(f"load: {file} {error}") from None
    _check_processor(file, content, library)
    requirements = recorded or Requirements.of(library)
    requirements.check(file)
    preload(library, file.parent)
    copy = _copy_in_memory(file, content)
    try:
        ctypes.CDLL(copy)
    except OSError as error:
        raise LoadError(requirements.explain(file, str(error).replace(copy, file.name))) from None
    return Binary(copy)


def _check_processor(file: Path, content: bytes, library: SharedLibrary) -> None:
    if library.machine != platform.machine():
        raise DeviceError(f"isa: {file} is for {library.machine}, and this is {platform.machine()}")
    supported = processor.supported_instruction_sets()
    for isa in re.findall(rb'"isa": "([\w.-]+)"', content):
        if isa.decode() not in supported:
            raise DeviceError(
                f"isa: {file} needs {isa.decode()}, and this processor stops at {supported[-1]}"
            )


def _copy_in_memory(file: Path, content: bytes) -> str:
    """Gives its path. The loader knows a library by its path, so it would hand back the old one
    after a rebuild, and a file overwritten in place would kill the process.
    """
    # Through libc, because conda-forge's Python is built without os.memfd_create.
    libc = ctypes.CDLL(None, use_errno=True)
    try:
        if (descriptor := libc.memfd_create(os.fsencode(file.name)[:200], _MFD_CLOEXEC)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        with os.fdopen(descriptor, "wb", closefd=False) as copy:
            copy.write(content)
    except OSError as error:
        raise LoadError(f"load: cannot copy {file} into memory: {error.strerror}") from None
    return f"/proc/{os.getpid()}/fd/{descriptor}"
