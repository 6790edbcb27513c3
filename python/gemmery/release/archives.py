"""A release's archive and wheel. Nothing in them depends on the time, the user or the folder."""

import base64
import gzip
import hashlib
import inspect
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
from gemmery.calls.declarations import (
    Declaration,
    function_source,
    read_declarations,
    with_functions,
)
from gemmery.calls.kernels import Kernel, read_kernels
from gemmery.library import Library
from gemmery.locations import PACKAGE
from gemmery.quantization.formats import FORMATS
from gemmery.release.contents import LICENSES, render
from gemmery.release.identity import Identity
from gemmery.release.manylinux import WheelPlatform
from gemmery.runtime.elf import read_library
from gemmery.runtime.libtorch import pytorch_requirement

# The source that a wheel carries: always, for a model's layers, and for quantised kernels.
_CORE = ("library.py", "frameworks.py", "pickles.py", "runtime", "calls", "pytorch")
_MODELS = ("models",)
_QUANTIZATION = (
    "quantization", "models/checkpoints.py", "models/packer.py", "models/quantizer.py",
    "models/experts_packed.py", "models/experts_checkpoints.py",
)  # fmt: skip
WHEEL_SOURCES = (*_CORE, *_MODELS, *_QUANTIZATION)
# An operation with one of these names is called through `run`, since the module needs the name.
_MODULES_OWN = ("library", "path", "kernels", "run", "load", "accelerate", "Library")
_EPOCH = 315532800  # 1980, the earliest date that a zip file holds


def make_archive(release: Identity, files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in sorted(files):
            member = tarfile.TarInfo(f"{release.stem}/{name}")
            member.size, member.mtime = len(files[name]), _EPOCH
            archive.addfile(member, io.BytesIO(files[name]))
    return gzip.compress(buffer.getvalue(), mtime=0)


def package_files(
    release: Identity, files: Mapping[str, bytes], platform: WheelPlatform
) -> dict[str, bytes]:
    """A Python package of the release and the parts of Gemmery that call it."""
    manifests = [json.loads(files[name]) for name in files if Path(name).name == "manifest.json"]
    kernels = [kernel for each in manifests for kernel in read_kernels(each.get("kernels", {}))]
    notes = {name: x for each in manifests for name, x in each.get("operations", {}).items()}
    members = {"__init__.py": _module(release, read_declarations(kernels, notes)), "py.typed": b""}
    sources, left_out = _sources_for(kernels)
    members["_gemmery/__init__.py"] = render("parts.py", left_out=left_out).encode()
    members |= {f"_gemmery/{path.relative_to(PACKAGE)}": path.read_bytes() for path in sources}
    members |= {f"release/{name}": files[name] for name in sorted(files)}
    return members | {f"release/{name}": data for name, data in platform.carried.items()}


def _module(release: Identity, declarations: Mapping[str, Declaration]) -> bytes:
    own = {
        each.name: function_source(each)
        for each in with_functions(declarations)
        if each.name not in _MODULES_OWN
    }
    methods = (name for name, _ in inspect.getmembers(Library, inspect.isfunction))
    others = [name for name in methods if name[0] != "_" and name not in own]
    return render("module.py", release=release, methods=others, functions=own.values()).encode()


def make_wheel(release: Identity, files: Mapping[str, bytes], platform: WheelPlatform) -> bytes:
    """A wheel of that package, so that users need no Gemmery."""
    info, package = f"{release.wheel_stem}.dist-info", package_files(release, files, platform)
    members = {f"{release.name}/{name}": content for name, content in package.items()}
    members |= {f"{info}/licenses/{name}": files[name] for name in LICENSES}
    libraries = (files[name] for name in files if name.endswith(".so"))
    needs = sorted({need for x in libraries if (need := pytorch_requirement(read_library(x), x))})
    for name in ("METADATA", "WHEEL"):
        text = render(name, release=release, platform=platform, licenses=LICENSES, needs=needs)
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


def _sources_for(kernels: list[Kernel]) -> tuple[list[Path], list[str]]:
    """The source files that these kernels need, and the modules that are left out."""
    kinds = {kernel.kind for kernel in kernels}
    packs = "quantized" in kinds or any(each.variant.get("weights") in FORMATS for each in kernels)
    left_out = [
        *(_MODELS if kinds.isdisjoint(models.KERNEL_KINDS) else ()),
        *(() if packs else _QUANTIZATION),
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
