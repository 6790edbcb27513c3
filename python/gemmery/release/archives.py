"""The archive and the wheel. Nothing in them depends on the time, the user or the folder."""

import base64
import gzip
import hashlib
import io
import re
import tarfile
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from gemmery.locations import PACKAGE
from gemmery.release.contents import LICENSES
from gemmery.release.identity import Identity
from gemmery.release.manylinux import WheelPlatform
from gemmery.release.rendering import render

_PARTS = (
    *("runtime/*", "calls/*", "pytorch/*", "models/*", "quantization/*"),
    *("library", "frameworks", "pickles"),
)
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
    """It carries its own copy of the runtime, so its users need no Gemmery."""
    package, info = release.name, f"{release.wheel_stem}.dist-info"
    members = {f"{package}/__init__.py": render("module.py", release=release).encode()}
    members[f"{package}/_gemmery/__init__.py"] = b""
    for source in sorted(path for part in _PARTS for path in PACKAGE.glob(f"{part}.py")):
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


def is_whole_wheel(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile, zlib.error), zipfile.ZipFile(path) as wheel:
        return wheel.testzip() is None
    return False


def own_wheels(release: Identity, dist: Path) -> list[Path]:
    """The whole wheels of this very release that no tool has rewritten, retagged or renamed."""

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
