"""Reads a finished release from its folder, its archive or its wheel, and checks every file."""

import hashlib
import json
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from gemmery.archs import Arch, arch_named
from gemmery.errors import InputError
from gemmery.runtime.abi import ABI_VERSION
from gemmery.runtime.elf import read_library
from gemmery.runtime.fingerprints import is_only_rewritten
from gemmery.runtime.loader import RELEASE_FORMAT, release_folder

MANIFEST = "manifest.json"
_Read = Callable[[str], bytes]


@dataclass(frozen=True)
class Release:
    """The release for one arch."""

    source: Path
    name: str
    version: str
    arch: Arch
    library: str
    machine: str
    kernels: tuple[str, ...]
    files: Mapping[str, bytes]

    @property
    def target(self) -> str:
        return self.arch.isa or self.arch.name


def read_releases(source: Path) -> list[Release]:
    """Read a release, or each part of a merged one."""
    try:
        read = _reader(source)
        manifest = json.loads(read(MANIFEST))
        if "archs" not in manifest:
            return [_release(source, read, "")]
        _require_known("format", manifest["format"], RELEASE_FORMAT)
        identity = str(manifest["name"]), str(manifest["version"])
        return [_release(source, read, f"{target}/", identity) for target in manifest["archs"]]
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{source} is no whole archive or wheel: {cause}") from None
    except OSError as error:
        raise InputError(f"{source} is not a whole release: {error}") from None
    except (ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{source}: its {MANIFEST} is damaged: {cause}") from None


def is_merged(source: Path) -> bool:
    """Whether `gemmery merge` made this folder, archive or wheel."""
    unreadable = tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, OSError, InputError
    with suppress(*unreadable, ValueError, AttributeError):
        return bool({"archs", "gemmery"} <= json.loads(_reader(source)(MANIFEST)).keys())
    return False


def _reader(source: Path) -> _Read:
    if source.is_dir():
        return lambda name: (release_folder(source) / name).read_bytes()
    if source.suffix == ".whl":
        with zipfile.ZipFile(source) as wheel:
            members = {name: wheel.read(name) for name in wheel.namelist()}
    else:
        with tarfile.open(source) as archive:
            opened = ((each.name, archive.extractfile(each)) for each in archive if each.isfile())
            members = {name: file.read() for name, file in opened if file}
    manifests = (name for name in members if name.endswith(MANIFEST))
    root = min(manifests, key=len, default="").removesuffix(MANIFEST)

    def read(name: str) -> bytes:
        if root + name not in members:
            raise InputError(f"it lacks {name}")
        return members[root + name]

    return read


def _release(
    source: Path, read: _Read, folder: str, identity: tuple[str, str] | None = None
) -> Release:
    files = {MANIFEST: read(folder + MANIFEST)}
    manifest = json.loads(files[MANIFEST])
    _require_known("format", manifest["format"], RELEASE_FORMAT)
    _require_known("abi", manifest["abi"], ABI_VERSION)
    for name, checksum in dict(manifest["checksums"]).items():
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise InputError(f"its {MANIFEST} names {name}, which is outside the release")
        files[name] = read(folder + name)
        if hashlib.sha256(files[name]).hexdigest() != checksum:
            if is_only_rewritten(files[name], manifest.get("fingerprint", {})):
                raise InputError(
                    f"{folder}{name} was stripped or repaired after it was packaged; "
                    "merge the original releases, and then repair the merged wheel"
                )
            raise InputError(f"{folder}{name} is damaged; it does not match the manifest")
    arch, library = arch_named(manifest["arch"], manifest["isa"] or ""), files[manifest["library"]]
    key = "isa" if arch.isa else "arch"
    if f'"{key}": "{arch.isa or arch.name}"'.encode() not in library:  # in the kernels' traits JSON
        raise InputError(f"its library is not for {arch.isa or arch.name}, as its manifest says")
    name, version = identity or (str(manifest["name"]), str(manifest["version"]))
    machine, kernels = read_library(library).machine, tuple(manifest["kernels"])
    return Release(source, name, version, arch, manifest["library"], machine, kernels, files)


def _require_known(key: str, version: int, known: int) -> None:
    if version > known:
        raise InputError(
            f"its {key} is {version}, and this Gemmery reads up to {known}; upgrade it"
        )
