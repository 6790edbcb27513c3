"""`gemmery merge`: one release and one wheel for several archs. It needs no device."""

from collections.abc import Sequence
from pathlib import Path

from gemmery.errors import InputError
from gemmery.release.archives import make_archive, make_wheel
from gemmery.release.folders import write_release
from gemmery.release.merge import merge
from gemmery.release.reader import is_merged, read_releases


def main(sources: Sequence[Path], output: Path, name: str, version: str) -> int:
    merged = merge([each for source in sources for each in read_releases(source)], name, version)
    identity, platform = merged.identity, merged.platform
    archives = {
        identity.archive: make_archive(identity, merged.files),
        identity.wheel(platform.tag): make_wheel(identity, merged.files, platform),
    }
    paths = [output / "dist" / name for name in archives]
    for path in (output / "release", *paths):
        if path.exists() and not is_merged(path):
            raise InputError(f"{path} exists, and no merge made it; choose another --output")
    write_release(output, identity, merged.files, archives)
    if platform.obstacle:
        print(f"The wheel has no manylinux tag, because {platform.obstacle}.")
    print(f"Merged {identity.name} {identity.version}. See:", output / "release", *paths, sep="\n")
    return 0
