"""Appends a trailer, with the resource use and a checksum, to each built library.

The dynamic loader ignores the trailer. One file is then the whole result of a compile, and damage
shows in the build folder and in a cache alike.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from gemmery.toolchains.toolchain import Resources

_MARK = b"\ngemmery "
_CHECKSUM_BYTES = 64


@dataclass(frozen=True)
class IntactLibrary:
    content: bytes
    resources: Resources

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


def with_trailer(library: bytes, resources: Resources, linked: Iterable[str | None] = ()) -> bytes:
    """Append the trailer. It covers `linked`, the hashes of the user's shared libraries."""
    hashes = "".join(filter(None, linked)).encode()
    body = library + hashes + _MARK + json.dumps(asdict(resources)).encode()
    return body + hashlib.sha256(body).hexdigest().encode()


def read_intact(path: Path) -> IntactLibrary | None:
    """Read a library, or return None if it is missing or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    body, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    if hashlib.sha256(body).hexdigest().encode() != checksum:
        return None
    return IntactLibrary(content, Resources(**json.loads(body.rpartition(_MARK)[2])))
