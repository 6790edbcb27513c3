"""`gemmery export`: a release in the layout that another tool loads. It needs no device."""

import shutil
import tempfile
from pathlib import Path

from gemmery.errors import InputError
from gemmery.files import write_atomically
from gemmery.release.hub_layout import build_variants
from gemmery.release.reader import read_releases


def main(source: Path, output: Path, name: str) -> int:
    variants, build = build_variants(read_releases(source), name), output / "build"
    for folder in (build / variant for variant in variants):
        if folder.exists() and not (folder / "_gemmery").is_dir():
            raise InputError(f"{folder} exists, and no export made it; choose another --output")
    build.mkdir(parents=True, exist_ok=True)
    for variant, files in variants.items():
        with tempfile.TemporaryDirectory(prefix=".gemmery-", dir=output) as staging:
            for path, content in files.items():
                write_atomically(Path(staging, "new", path), content)
            if (build / variant).exists():
                shutil.move(build / variant, Path(staging, "old"))
            shutil.move(Path(staging, "new"), build / variant)
    print(f"Exported {' and '.join(variants)} to {build}, for kernels.get_local_kernel.")
    return 0
