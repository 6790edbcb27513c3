"""The files that a compile read, and whether the same compile would read the same today.

A file goes by the name that the compiler knew: an absolute path, or one in its scratch folder.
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
UNREAD = ""  # in place of a hash: the file only has to be there
OUTSIDE = re.compile(r"^outside/\d+/files")  # how the name of a user's own folder starts
_HAS_INCLUDE = re.compile(rb'__has_include(?:_next)?\s*\(\s*["<]([^">\n]+)')


class FileView:
    """Finds the real file behind a name. It lists each folder once, so it is for one moment."""

    def __init__(self, mounts: Mapping[str, Sequence[Path]]) -> None:
        """Where several folders are mounted under one name, the first that has a file gives it."""
        self.mounts = mounts
        self._entries: dict[str, frozenset[str]] = {}
        self._located: dict[str, str | None] = {}

    def normalized(self, name: str) -> str:
        """It keeps a `..` only where that leads out of its mount."""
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
    """One state of a file. Unlike the time of modification, that of a change cannot be set."""

    stamp: tuple[int, ...]
    sha256: str
    probes: tuple[str, ...]
    may_name_assembler_files: bool
    changed: float  # at the latest, allowing for the file system's coarse clock
    first_seen: float
    hashed: float
    replaces_another: bool

    def predates(self, moment: float) -> bool:
        """Having seen it earlier settles that too, where a file server's clock runs ahead."""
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
    """The names that it asks after with __has_include."""
    return tuple(map(os.fsdecode, _HAS_INCLUDE.findall(content)))


@dataclass(frozen=True)
class Dependencies:
    """`files` has a hash for each file that was read. It also has, as UNREAD, each other file that
    an #include might have meant. So a new header that hides an old one is a change too.
    """

    files: Mapping[str, str]
    folders: tuple[str, ...]  # those searched, besides the ones that hold a file that was read
    probes: tuple[str, ...]
    also_here: tuple[str, ...] = ()  # the user's, by absolute path, which a Dask worker must match
    loader: tuple[str, ...] = ()  # its settings, where they choose among the user's libraries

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
        """What `files` would be now, for the absolute names or for the others."""
        read = [name for name, sha256 in self.files.items() if sha256 != UNREAD]
        spellings = defaultdict(set)  # by their first part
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
        """The files that were edited, added or removed since."""
        now = self.rescan(view, view.hash, absolute=absolute)
        before = {n: sha256 for n, sha256 in self.files.items() if n.startswith("/") == absolute}
        settings = set(loader_settings()) - set(self.loader) if absolute and self.loader else ()
        return sorted({name for name, _ in now.items() ^ before.items()}.union(settings))

    def changes_here(self, view: FileView) -> list[str]:
        """Among the files that are the build's own to check, wherever the compiler runs."""
        read = [name for name in self.also_here if self.files[name] != UNREAD]
        differing = [n for n in read if not view.locate(n) or view.hash(n) != self.files[n]]
        return self.changes(view, absolute=False) + differing


def system_changes(dependencies: Dependencies) -> list[str]:
    """Among the files that a compiler on this machine reads in place."""
    return dependencies.changes(FileView({}), absolute=True)


def loader_settings() -> tuple[str, ...]:
    return tuple(f"{name}={os.getenv(name, '')}" for name in ("LD_LIBRARY_PATH", "LD_PRELOAD"))


def folders_from_environment(with_libraries: bool) -> list[str]:
    variables = (*HEADER_PATHS, *_LIBRARY_PATHS * with_libraries)
    listed = [folder for name in variables for folder in os.getenv(name, "").split(":")]
    usual = ["/usr/local/include", *["/usr/local/lib"] * with_libraries]
    return [folder for folder in (*listed, *usual) if folder[:1] == "/"]


def names_in_rule(rule: str) -> Iterable[str]:
    """The prerequisites of a rule for make, as -MD writes it."""
    words = re.findall(r"(?:\\[ \t]|\S)+", rule.partition(":")[2].replace("\\\n", " "))
    return (re.sub(r"\\([ \t#:])|\$(\$)", r"\1\2", word) for word in words)
