"""A release's archive and wheel. Nothing in them depends on the time, the user or the folder."""

import base64
import gzip
import hashlib
import io
import json
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from gemmery import models
from gemmery.calls.kernels import read_kernels
from gemmery.locations import PACKAGE
from gemmery.release.contents import LICENSES, render
from gemmery.release.identity import Identity
from gemmery.release.manylinux import WheelPlatform

# The source that a wheel carries: always, for a model's layers, and for quantised kernels.
_CORE = ("library.py", "frameworks.py", "pickles.py", "runtime", "calls", "pytorch")
_MODELS = ("models",)
_QUANTIZATION = ("quantization", "models/checkpoints.py", "models/packer.py", "models/quantizer.py")
WHEEL_SOURCES = (*_CORE, *_MODELS, *_QUANTIZATION)
_EPOCH = 315532800  # 1980, the earliest date that a zip file holds


def make_archive(release: Identity, files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in sorted(files):
            member = tarfile.TarInfo(f"{release.stem}/{name}")
            member.size, member.mtime = len(files[name]), _EPOCH
            archive.addfile(member, io.BytesIO(files[name]))
    return gzip.compress(buffer.getvalue(), mtime=0)


def make_wheel(release: Identity, files: Mapping[str, bytes], platform: WheelPlatform) -> bytes:
    """A wheel of the release and the parts of Gemmery that call it, so users need no Gemmery."""
    package, info = release.name, f"{release.wheel_stem}.dist-info"
    members = {f"{package}/__init__.py": render("module.py", release=release).encode()}
    sources, left_out = _sources_for(files)
    members[f"{package}/_gemmery/__init__.py"] = render("parts.py", left_out=left_out).encode()
    for source in sources:
        members[f"{package}/_gemmery/{source.relative_to(PACKAGE)}"] = source.read_bytes()
    members |= {f"{package}/release/{name}": files[name] for name in sorted(files)}
    members |= {f"{package}/release/{name}": data for name, data in platform.carried.items()}
    members |= {f"{info}/licenses/{name}": files[name] for name in LICENSES}
    for name in ("METADATA", "WHEEL"):
        text = render(name, release=release, platform=platform, licenses=LICENSES)
        members[f"{info}/{name}"] = text.encode()
    record = [f"{name},sha256={_checksum(data)},{len(data)}\n" for name, data in members.items()]
    members[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        for name, data in members.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o100644 << 16
            wheel.writestr(member, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def source_files(parts: Iterable[str]) -> list[Path]:
    """The files of these modules and packages, without their subpackages."""
    patterns = (part if part.endswith(".py") else f"{part}/*.py" for part in parts)
    return sorted(path for pattern in patterns for path in PACKAGE.glob(pattern))


def _sources_for(files: Mapping[str, bytes]) -> tuple[list[Path], list[str]]:
    """The source files that the release's kernels need, and the modules that are left out."""
    manifests = (json.loads(files[name]) for name in files if Path(name).name == "manifest.json")
    kinds = {kernel.kind for each in manifests for kernel in read_kernels(each.get("kernels", {}))}
    left_out = [
        *(_MODELS if kinds.isdisjoint(models.KERNEL_KINDS) else ()),
        *(_QUANTIZATION if "quantized" not in kinds else ()),
    ]
    carried = set(source_files(WHEEL_SOURCES)) - set(source_files(left_out))
    return sorted(carried), [part.removesuffix(".py").replace("/", ".") for part in left_out]


def is_whole_wheel(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile, zlib.error), zipfile.ZipFile(path) as wheel:
        return wheel.testzip() is None
    return False


def own_wheels(release: Identity, dist: Path) -> list[Path]:
    """This release's intact wheels in `dist` that no tool has rewritten, retagged or renamed."""

    def is_own(path: Path) -> bool:
        with suppress(KeyError), zipfile.ZipFile(path) as wheel:
            last, about = wheel.infolist()[-1], wheel.read(f"{release.wheel_stem}.dist-info/WHEEL")
            tags = re.findall(r"Tag: py3-none-(\w+)", about.decode(errors="replace"))
            is_as_written = last.date_time[0] == 1980 and wheel.namelist()[0].endswith(
                "__init__.py"
            )
            return is_as_written and [release.wheel(tag) for tag in tags] == [path.name]
        return False

    return sorted(filter(is_own, filter(is_whole_wheel, dist.glob(release.wheel("*")))))


def _checksum(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
