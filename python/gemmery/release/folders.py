"""Writes a release's folder and archives, and preserves the user's files among them."""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from gemmery.errors import InputError
from gemmery.files import write_atomically
from gemmery.release.archives import is_whole_wheel, own_wheels
from gemmery.release.identity import Identity
from gemmery.release.reader import MANIFEST


def own_files(release: Path) -> set[Path]:
    """List the files that a release's manifest names. Any other in its folder is the user's."""
    try:
        manifest = json.loads((release / MANIFEST).read_bytes())
        parts, names = list(manifest.get("archs", ())), list(manifest.get("checksums", ()))
        names += [MANIFEST, *["LICENSE", "NOTICE"] * bool(parts)] if "gemmery" in manifest else []
    except (OSError, ValueError, TypeError, AttributeError):
        return set()
    own = {release / name for name in names if _is_inside(name)}
    return own.union(*(own_files(release / part) for part in parts if _is_inside(part)))


def _is_inside(name: object) -> bool:
    path = PurePosixPath(str(name))
    return (
        isinstance(name, str)
        and bool(path.parts)
        and path.parts[0] != "/"
        and ".." not in path.parts
    )


def write_release(
    folder: Path,
    identity: Identity,
    files: Mapping[str, bytes],
    archives: Mapping[str, bytes],
    check: Callable[[Path], None] = lambda release: None,
) -> None:
    """Build and check the release in a staging folder, so that a failure keeps the last one."""
    release, dist = (folder / "release").resolve(), folder / "dist"
    staging = release.with_name(f".{release.name}.gemmery")
    new, old = staging / "new", staging / "old"
    if old.exists() and not release.exists():  # a build was killed between the two renames
        old.rename(release)
    shutil.rmtree(staging, ignore_errors=True)
    superseded = own_wheels(identity, dist)
    for name, content in archives.items():
        is_foreign = name.endswith(".whl") and dist / name not in superseded
        if is_foreign and _is_whole_and_differs(dist / name, content):
            raise InputError(
                f"{dist / name} has been changed since Gemmery wrote it, or is not Gemmery's; "
                "move it away, or give the release another version"
            )
    try:
        for name, content in files.items():
            write_atomically(new / name, content)
        check(new)
        _link_users_files(release, new)
        for name, content in archives.items():
            write_atomically(dist / name, content)
        if release.exists():
            release.rename(old)
        new.rename(release)
    finally:
        if release.exists() or not old.exists():
            shutil.rmtree(staging, ignore_errors=True)
    for wheel in superseded:
        if wheel.name not in archives:  # its tag differs, so pip might prefer it to the new one
            wheel.unlink()


def _is_whole_and_differs(wheel: Path, content: bytes) -> bool:
    return is_whole_wheel(wheel) and wheel.read_bytes() != content


def _link_users_files(release: Path, new: Path) -> None:
    own = own_files(release)
    own_folders = {parent for path in own for parent in path.parents}
    for path in release.rglob("*"):
        copy = new / path.relative_to(release)
        if path in own or path in own_folders or (copy.exists() and (path.is_dir() or not own)):
            continue  # Without a manifest, a file that the new release also has counts as ours.
        if copy.exists():
            raise InputError(f"{path} is not Gemmery's, and the release needs that name; move it")
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() and not path.is_symlink():
            copy.mkdir()
            continue
        with suppress(OSError):
            os.link(path, copy, follow_symlinks=False)
        if not os.path.lexists(copy):
            shutil.copy2(path, copy, follow_symlinks=False)
