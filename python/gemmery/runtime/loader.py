"""Loads a release or a kernel's library, after checking it.

A truncated file, or an instruction that the processor lacks, would kill the process with a signal.
So both are ruled out first.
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

from . import processor
from .abi import ABI_VERSION, Binary
from .dependencies import missing_sanitizer, preload
from .elf import SharedLibrary, read_library
from .errors import DeviceError, GemmeryError, LoadError
from .fingerprints import is_only_rewritten
from .libtorch import load_pytorch, pytorch_requirement
from .merged import MergedRelease, Part
from .release import Origin, Release
from .requirements import Requirements

RELEASE_FORMAT = 2  # In format 1 the kernels' traits have no `description`.
_MFD_CLOEXEC = 1
_by_checksum: dict[str, Binary] = {}


def load_release(path: Path) -> Release:
    """Loads a release's folder, or one kernel's `.so`."""
    if not path.is_dir():
        content = _read(path)
        return Release(_binary(path, content, None), _origin(path, content), {})
    folder = release_folder(path)
    with _manifest_of(folder) as manifest:
        if "archs" in manifest:
            parts = [_part(folder / target, entry) for target, entry in manifest["archs"].items()]
            origin = _origin(folder, json.dumps(manifest).encode())
            return MergedRelease(parts, origin, str(manifest.get("name", "")))
    return _release(folder, *_library_in(folder))


def _origin(path: Path, content: bytes) -> Origin:
    return Origin(str(path.absolute()), hashlib.sha256(content).hexdigest())


def _release(folder: Path, file: Path, content: bytes, recorded: Requirements | None) -> Release:
    binary = _binary(file, content, recorded)
    with _manifest_of(folder) as manifest:
        return Release(binary, _origin(folder, json.dumps(manifest).encode()), manifest)


def release_folder(folder: Path) -> Path:
    """The release in a sweep's folder or in `gemmery merge`'s, or else the folder itself."""
    inner = folder / "release"
    return inner if inner.is_dir() and not (folder / "manifest.json").exists() else folder


def _part(folder: Path, entry: Mapping[str, Any]) -> Part:
    """Loads a part. Damage raises at once, and an unmet requirement only when a call needs it."""
    span, library = entry["capabilities"], _library_in(folder)
    devices = range(span[0], span[1] + 1) if span else (str(entry["arch"]),)
    try:
        return Part(folder.name, devices, tuple(entry["kernels"]), _release(folder, *library))
    except (DeviceError, LoadError) as error:
        return Part(folder.name, devices, tuple(entry["kernels"]), None, str(error))


def _library_in(folder: Path) -> tuple[Path, bytes, Requirements | None]:
    """The path, the verified bytes and the requirements of a release's shared library."""
    with _manifest_of(folder) as manifest:
        name, requires = manifest["library"], manifest.get("requires")  # absent in old manifests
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
    """Reads the manifest. A lookup that fails inside the `with` block is reported as damage."""
    file = folder / "manifest.json"
    try:
        manifest = json.loads(file.read_bytes())
        for key, known in (("format", RELEASE_FORMAT), ("abi", ABI_VERSION)):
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
    if runtime := missing_sanitizer(library):
        raise LoadError(
            f"sanitizer: {file} was built with -fsanitize, so Python must start with "
            f"{runtime} in LD_PRELOAD"
        )
    requirements = recorded or Requirements.of(library)
    requirements.check(file)
    if pytorch := pytorch_requirement(library, content):
        load_pytorch(file, pytorch)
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
    """Copies a library to an in-memory file, and returns that file's path.

    The dynamic loader knows a library by its path, so it would return the old one after a rebuild.
    A mapped file that is overwritten in place would also kill the process.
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
