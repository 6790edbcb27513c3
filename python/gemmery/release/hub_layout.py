"""Lays a release out as a repository for Hugging Face's `kernels` package."""

import base64
import hashlib
import json
from collections.abc import Sequence

from gemmery.files import digest
from gemmery.release.archives import package_files
from gemmery.release.merge import merge
from gemmery.release.reader import Release

_BACKENDS = {"cpu": "cpu", "nvidia": "cuda", "amd": "rocm"}


def build_variants(releases: Sequence[Release], name: str) -> dict[str, dict[str, bytes]]:
    """The files of each folder under `build/`.

    One folder for each backend serves every PyTorch; an extension checks the version itself. A
    GPU's also has the cpu's kernels, since `kernels` picks one folder for all of a process's
    tensors.
    """
    variants = {}
    for kind in sorted({each.arch.kind for each in releases}):
        parts = [each for each in releases if each.arch.kind in (kind, "cpu")]
        merged = merge(parts, name or releases[0].name)
        identity, backend = merged.identity, _BACKENDS[kind]
        files = package_files(identity, merged.files, merged.platform)
        hashes = {
            path: base64.b64encode(hashlib.sha256(content).digest()).decode()
            for path, content in sorted(files.items())
        }
        metadata = {
            "name": identity.name.replace("_", "-"),
            "id": f"_{identity.name}_{backend}_{digest(hashes)[:12]}",  # the module's name
            "version": 1,
            "license": "other",
            "python-depends": [],
            "backend": {"type": backend},
            "digest": {"algorithm": "sha256", "files": hashes},
        }
        files["metadata.json"] = (json.dumps(metadata, indent=1) + "\n").encode()
        variants[f"torch-{backend}"] = files
    return variants
