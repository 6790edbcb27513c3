"""A folder of finished compiles, which builds share without a lock.

The files that a compile reads are known only afterwards. So an entry lies at KEY/ID, where KEY is a
hash of the source and the commands, and ID of the dependency list, which the entry holds.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

from gemmery.files import write_atomically


def id_of(dependencies: bytes) -> str:
    return hashlib.sha256(dependencies).hexdigest()


@dataclass(frozen=True)
class CacheEntry:
    dependencies: bytes
    object_file: bytes
    library: bytes


@dataclass(frozen=True)
class Cache:
    folder: Path

    def _path(self, key: str, dependencies_id: str = "") -> Path:
        return self.folder / key[:2] / key / dependencies_id

    def ids(self, key: str) -> list[str]:
        with suppress(OSError):
            return sorted(path.name for path in self._path(key).iterdir() if path.name[0] != ".")
        return []

    def read(self, key: str, dependencies_id: str) -> CacheEntry | None:
        """Return an entry, or None if it is missing or damaged."""
        try:
            checksum, _, body = self._path(key, dependencies_id).read_bytes().partition(b"\n")
        except OSError:
            return None
        if hashlib.sha256(body).hexdigest().encode() != checksum:
            return None
        sizes, _, parts = body.partition(b"\n")
        return CacheEntry(*(parts[a:b] for a, b in pairwise([0, *accumulate(json.loads(sizes))])))

    def write(self, key: str, entry: CacheEntry) -> None:
        parts = entry.dependencies, entry.object_file, entry.library
        body = b"".join([json.dumps([len(part) for part in parts]).encode(), b"\n", *parts])
        checksum = hashlib.sha256(body).hexdigest().encode()
        write_atomically(self._path(key, id_of(entry.dependencies)), checksum + b"\n" + body)
