"""Merges the releases of several archs into one, in which each keeps its own folder."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gemmery import __version__
from gemmery.errors import InputError
from gemmery.release.contents import render
from gemmery.release.identity import Identity
from gemmery.release.manylinux import WheelPlatform, wheel_platform
from gemmery.release.reader import MANIFEST, Release
from gemmery.runtime.abi import ABI_VERSION
from gemmery.runtime.loader import RELEASE_FORMAT
from gemmery.runtime.processor import INSTRUCTION_SETS
from gemmery.runtime.requirements import numbers_of


@dataclass(frozen=True)
class Merged:
    identity: Identity
    files: dict[str, bytes]
    platform: WheelPlatform


def merge(releases: Sequence[Release], name: str = "", version: str = "") -> Merged:
    """Merge releases. The result does not depend on their order."""
    parts = sorted(_one_for_each_target(releases), key=_preference)
    _common_value("machine", [(part.machine, part) for part in parts], "a wheel is for only one")
    version = version or _common_value("version", [(p.version, p) for p in parts], "pass --version")
    identity = Identity.of(name or _shared_name(parts), version, parts[0].arch)
    identity = replace(identity, target="-".join(part.target for part in parts))
    manifest = {
        "format": RELEASE_FORMAT,
        "abi": ABI_VERSION,
        "name": identity.name,
        "version": identity.version,
        "gemmery": __version__,
        "archs": {part.target: _entry(part) for part in parts},
    }
    files = {f"{p.target}/{path}": content for p in parts for path, content in p.files.items()}
    files[MANIFEST] = (json.dumps(manifest, indent=1) + "\n").encode()
    files["LICENSE"] = Path(__file__).with_name("LICENSE").read_bytes()
    platform = _platform(parts)
    cuda = any(part.arch.kind == "nvidia" for part in parts)
    libraries = [Path(path).name for path in platform.carried]
    notice = render("NOTICE", release=identity, cuda=cuda, libraries=libraries, merged=True)
    return Merged(identity, files | {"NOTICE": notice.encode()}, platform)


def _one_for_each_target(releases: Sequence[Release]) -> list[Release]:
    by_target: dict[str, Release] = {}
    for release in releases:
        if (first := by_target.setdefault(release.target, release)) is not release:
            raise InputError(
                f"{first.source} and {release.source} are both for {release.target}; to put "
                "several sweeps in one release, package them together, as in sweep=a,b"
            )
    return list(by_target.values())


def _preference(part: Release) -> tuple[int, int, str]:
    """Sort the releases for newer devices first, since the loader takes the first that runs."""
    level = INSTRUCTION_SETS.index(part.arch.isa) if part.arch.isa else len(INSTRUCTION_SETS)
    return -part.arch.capabilities.start, -level, part.target


def _entry(part: Release) -> dict[str, object]:
    span = part.arch.capabilities
    return {
        "arch": part.arch.name,
        "capabilities": [span[0], span[-1]] if span else None,
        "library": f"{part.target}/{part.library}",
        "kernels": part.kernels,
    }


def _common_value(what: str, values: Sequence[tuple[str, Release]], remedy: str) -> str:
    value, first = values[0]
    for other, part in values:
        if other != value:
            raise InputError(
                f"the {what} of {first.source} is {value}, and that of {part.source} is {other}; "
                + remedy
            )
    return value


def _shared_name(parts: Sequence[Release]) -> str:
    """Return the name that the releases share, without the arch that ends a default name."""
    names = [(part.name.removesuffix(f"_{part.arch.name}"), part) for part in parts]
    distinct = {name for name, _ in names}
    if len(distinct) > 1 and all(name.startswith("gemmery_") for name in distinct):
        return "gemmery_kernels"  # these are default names, made from the sweeps' names
    return _common_value("name", names, "pass --name")


def _platform(parts: Sequence[Release]) -> WheelPlatform:
    """Return the most demanding platform among the parts."""
    compiler = os.environ.get("CXX") or "g++"
    each = {part.target: wheel_platform(part.files[part.library], compiler) for part in parts}
    for target, platform in each.items():
        if platform.obstacle:
            return replace(platform, obstacle=f"for {target} {platform.obstacle}")
    tags = (platform.tag for platform in each.values())
    return WheelPlatform(
        max(tags, key=lambda tag: numbers_of(".".join(tag.split("_")[1:3]))),
        {f"{t}/{path}": data for t, own in each.items() for path, data in own.carried.items()},
    )
