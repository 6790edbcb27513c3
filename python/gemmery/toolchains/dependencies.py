"""Tracks the files that a compile read, and tells whether any has changed since.

A file has the name that the compiler knew: an absolute path, or one within its scratch folder.
"""

import functools
import hashlib
import json
import os
import posixpath
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from gemmery.toolchains.cache import id_of

HEADER_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_LIBRARY_PATHS = ("LIBRARY_PATH", "LD_LIBRARY_PATH")
UNREAD = ""  # replaces the hash of a file of which only the existence matters
OUTSIDE = re.compile(r"^outside/\d+/files")  # where a user's folder is mounted
_HAS_INCLUDE = re.compile(rb'__has_include(?:_next)?\s*\(\s*["<]([^">\n]+)')


class FileView:
    """Maps a compile's file names to real files. It caches listings, so it is a snapshot."""

    def __init__(self, mounts: Mapping[str, Sequence[Path]]) -> None:
        """If several folders are mounted under one name, the first that has a file wins."""
        self.mounts = mounts
        self._entries: dict[str, frozenset[str]] = {}
        self._located: dict[str, str | None] = {}

    def normalized(self, name: str) -> str:
        """Normalise a name, keeping any `..` that leads out of its mount."""
        mount = self._mount_of(name)
        if mount is None or name == mount:
            return posixpath.normpath(name)
        return f"{mount}/{posixpath.normpath(name[len(mount) + 1 :])}"

    def _mount_of(self, name: str) -> str | None:
        return next((mount for mount in self.mounts if f"{name}/".startswith(f"{mount}/")), None)

    def _paths(self, name: str) -> list[str]:
        if (mount := self._mount_of(name)) is None:
            return [name] if name.startswith("/") else []
        roots, names = self.mounts[mount], [name]
        if "/." in name:  # a `..` may lead from a folder of one root to a folder of another
            names = [self.normalized(name)] if len(roots) > 1 else [name, self.normalized(name)]
        return [f"{root}{spelling[len(mount) :]}" for spelling in names for root in roots]

    def entries(self, folder: str) -> frozenset[str]:
        if folder not in self._entries:
            found = [os.listdir(p) for p in self._paths(folder) if os.access(f"{p}/", os.R_OK)]  # noqa: PTH208
            self._entries[folder] = frozenset().union(*found)
        return self._entries[folder]

    def locate(self, name: str) -> str | None:
        if name not in self._located:
            self._located[name] = next(filter(os.path.isfile, self._paths(name)), None)
        return self._located[name]

    def has(self, name: str) -> bool:
        folder, _, last = name.rpartition("/")
        return last in self.entries(folder or "/") and self.locate(name) is not None

    def hash(self, name: str) -> str:
        return file_state(self.locate(name) or name).sha256


@dataclass(frozen=True)
class FileState:
    """One version of a file. Its age comes from ctime, which, unlike mtime, cannot be set."""

    stamp: tuple[int, ...]
    sha256: str
    probes: tuple[str, ...]  # the names that the file tests with __has_include
    may_name_assembler_files: bool
    changed: float  # ctime, plus a margin for the file system's coarse clock
    first_seen: float
    hashed: float
    replaces_another: bool

    def predates(self, moment: float) -> bool:
        """Whether this version existed at `moment`, even if a file server's clock runs ahead."""
        return self.first_seen < moment or (self.changed < moment and not self.replaces_another)


_file_states: dict[str, FileState] = {}


def file_state(path: str) -> FileState:
    status, known, now = os.stat(path), _file_states.get(path), time.time()  # noqa: PTH116
    stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    if known and known.stamp == stamp and known.changed < known.hashed:
        return known
    content = Path(path).read_bytes()
    sha256 = hashlib.sha256(content).hexdigest()
    same = known if known and (known.stamp, known.sha256) == (stamp, sha256) else None
    _file_states[path] = FileState(
        stamp,
        sha256,
        probes_in(content),
        b"incbin" in content or b".include" in content,
        changed=status.st_ctime + (0.02 if status.st_ctime % 1 else 2),
        first_seen=same.first_seen if same else now,
        hashed=now,
        replaces_another=same.replaces_another if same else known is not None,
    )
    return _file_states[path]


def was_seen(path: str) -> bool:
    return path in _file_states


def probes_in(content: bytes) -> tuple[str, ...]:
    """List the names that a source tests with __has_include."""
    return tuple(map(os.fsdecode, _HAS_INCLUDE.findall(content)))


@dataclass(frozen=True)
class Dependencies:
    """The inputs of one compile.

    `files` has a hash for each file that was read, and UNREAD for each other file that an #include
    could have meant. So a new header that shadows an old one counts as a change.
    """

    files: Mapping[str, str]
    folders: tuple[str, ...]  # the search path, besides the folders of the files that were read
    probes: tuple[str, ...]  # names whose existence matters, as in __has_include
    also_here: tuple[str, ...] = ()  # the user's absolute paths, which a Dask worker must match
    loader: tuple[str, ...] = ()  # the dynamic loader's variables, if the user links a library

    @functools.cached_property
    def text(self) -> bytes:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return json.dumps(values, indent=0, sort_keys=True).encode()

    @functools.cached_property
    def id(self) -> str:
        return id_of(self.text)

    @classmethod
    def parse(cls, text: bytes) -> "Dependencies":
        values = json.loads(text)
        return cls(values.pop("files"), **{name: tuple(items) for name, items in values.items()})

    def rescan(
        self, view: FileView, hash_of: Callable[[str], str], *, absolute: bool
    ) -> dict[str, str]:
        """Compute `files` as it would be now, for either the absolute or the relative names."""
        read = [name for name, sha256 in self.files.items() if sha256 != UNREAD]
        spellings = defaultdict(set)  # possible #include names, by their first component
        for name in (*read, *self.probes):
            parts = OUTSIDE.sub("", name).split("/")
            for start, first in enumerate(parts):
                spellings[first].add("/".join(parts[start:]))
        found: dict[str, str] = {}
        for folder in {*self.folders, *map(posixpath.dirname, read)}:
            if folder.startswith("/") == absolute:
                for first in spellings.keys() & {"..", *view.entries(folder)}:
                    names = (f"{folder}/{spelling}" for spelling in spellings[first])
                    found |= dict.fromkeys(filter(view.has, names), UNREAD)
        wanted = (name for name in read if name.startswith("/") == absolute)
        return found | {name: hash_of(name) for name in wanted if view.locate(name)}

    def changes(self, view: FileView, *, absolute: bool) -> list[str]:
        """List the files that were edited, added or removed since the compile."""
        now = self.rescan(view, view.hash, absolute=absolute)
        before = {n: sha256 for n, sha256 in self.files.items() if n.startswith("/") == absolute}
        settings = set(loader_settings()) - set(self.loader) if absolute and self.loader else ()
        return sorted({name for name, _ in now.items() ^ before.items()}.union(settings))

    def changes_here(self, view: FileView) -> list[str]:
        """List the changes to the build's own files, wherever the compiler runs."""
        read = [name for name in self.also_here if self.files[name] != UNREAD]
        differing = [n for n in read if not view.locate(n) or view.hash(n) != self.files[n]]
        return self.changes(view, absolute=False) + differing


def system_changes(dependencies: Dependencies) -> list[str]:
    """List the changes to files that this machine's compiler reads by absolute path."""
    return dependencies.changes(FileView({}), absolute=True)


def loader_settings() -> tuple[str, ...]:
    return tuple(f"{name}={os.getenv(name, '')}" for name in ("LD_LIBRARY_PATH", "LD_PRELOAD"))


def folders_from_environment(with_libraries: bool) -> list[str]:
    variables = (*HEADER_PATHS, *_LIBRARY_PATHS * with_libraries)
    listed = [folder for name in variables for folder in os.getenv(name, "").split(":")]
    usual = ["/usr/local/include", *["/usr/local/lib"] * with_libraries]
    return [folder for folder in (*listed, *usual) if folder[:1] == "/"]


def names_in_rule(rule: str) -> Iterable[str]:
    """Parse the prerequisites of a make rule, as -MD writes it."""
    words = re.findall(r"(?:\\[ \t]|\S)+", rule.partition(":")[2].replace("\\\n", " "))
    return (re.sub(r"\\([ \t#:])|\$(\$)", r"\1\2", word) for word in words)
