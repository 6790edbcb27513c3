"""Records which files, folders and environment variables a user's Python code reads.

A read has a name, such as `file:gain.json`, and a state, which is a hash of what was there.
"""

import functools
import hashlib
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path
from types import FrameType
from typing import Any

from gemmery.files import digest
from gemmery.locations import PACKAGE

Reads = Mapping[str, str]  # from a read's name to its state
FILE, FOLDER, VARIABLE = "file:", "folder:", "variable:"
_ALL_VARIABLES = VARIABLE + "="  # stands for iterating over the whole environment
ABSENT = "absent"
_NOT_DATA = ("/proc/", "/sys/", "/dev/")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# These packages read only their own caches of compiled code.
_COMPILERS = {"_inductor", "_dynamo", "triton", "numba", "cupy"}
pipeline_modules: set[str] = set()  # modules outside Gemmery that count as TOOLING


class Origin(Enum):
    """Where a piece of code comes from."""

    USER = auto()
    STANDARD = auto()
    INSTALLED = auto()
    TOOLING = auto()  # the import system, a JIT compiler or the pipeline, whose reads are ignored


@functools.cache
def origin_of(file: str) -> Origin:
    path = Path(file)
    if file.startswith("<"):
        return Origin.TOOLING if "importlib._" in file else Origin.STANDARD
    if path.is_relative_to(PACKAGE):
        return Origin.INSTALLED if path.is_relative_to(PACKAGE / "runtime") else Origin.TOOLING
    if not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
        return Origin.INSTALLED if _COMPILERS.isdisjoint(path.parts) else Origin.TOOLING
    return Origin.STANDARD if path.is_relative_to(_STANDARD_LIBRARY) else Origin.USER


def file_of(frame: FrameType) -> str:
    """Return a frame's source file. For code pickled by value, only its module has the name."""
    own = frame.f_code.co_filename
    return str(frame.f_globals.get("__file__", own)) if own == "<dynamic-code>" else own


def origin_of_frame(frame: FrameType) -> Origin:
    module = str(frame.f_globals.get("__name__"))
    if module in pipeline_modules:
        return Origin.TOOLING
    return Origin.USER if module.startswith("gemmery_plugin_") else origin_of(file_of(frame))


def state_of(name: str) -> str:
    kind, _, subject = name.partition(":")
    if name == _ALL_VARIABLES:
        return digest(sorted(os.environ))[:16]
    if f"{kind}:" == VARIABLE:
        return digest(os.environ.get(subject))[:16]
    with suppress(OSError, ValueError):
        if f"{kind}:" == FOLDER:
            names = {path.name for path in Path(subject).iterdir()}
            return digest(sorted(names - {"__pycache__"}))[:16]
        if Path(subject).is_file():
            with Path(subject).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return ABSENT


_state_at_first_look = functools.cache(state_of)
_trusted: set[tuple[str, str]] = set()


def trust(reads: Reads) -> None:
    """Treat these reads as current until the run ends, since its own workers made them."""
    _trusted.update(reads.items())


def are_current(reads: Reads) -> bool:
    return all(
        (name, state) in _trusted or _state_at_first_look(name) == state
        for name, state in reads.items()
    )


def with_own_variables(reads: Reads) -> dict[str, str]:
    """Restate a worker's reads with this process's environment, which the next run will have."""
    return {name: state_of(name) if name.startswith(VARIABLE) else x for name, x in reads.items()}


class _Recorder:
    def __init__(self) -> None:
        self.reads: dict[str, str] | None = None
        self.on_read: Callable[[Reads], None] = lambda reads: None
        self.written: set[str] = set()


_recorder = _Recorder()


def record_into(reads: dict[str, str], on_read: Callable[[Reads], None]) -> None:
    """Start recording into `reads`, and call `on_read` with them after each new one."""
    _install()
    _recorder.reads, _recorder.on_read = reads, on_read


@contextmanager
def recorded() -> Iterator[Reads]:
    before = _recorder.reads, _recorder.on_read
    reads: dict[str, str] = {}
    record_into(reads, lambda reads: None)
    try:
        yield reads
    finally:
        _recorder.reads, _recorder.on_read = before


def note(name: str, state: str | None = None) -> None:
    if _recorder.reads is not None and name not in _recorder.reads:
        _recorder.reads[name] = state or state_of(name)
        _recorder.on_read(_recorder.reads)


def note_path(kind: str, path: str | bytes | os.PathLike[Any]) -> None:
    """Record a read of a path. Within the workspace it is relative, so the workspace can move."""
    whole = Path(os.fsdecode(path)).absolute()
    if not str(whole).startswith(_NOT_DATA) and str(whole) not in _recorder.written:
        here = Path.cwd()
        note(f"{kind}{whole.relative_to(here) if whole.is_relative_to(here) else whole}")


def _is_for_user(frame: FrameType | None, *through: Origin) -> bool:
    while frame is not None and origin_of_frame(frame) in through:
        frame = frame.f_back
    return frame is not None and origin_of_frame(frame) == Origin.USER


_EVENTS = {
    "open": FILE, "sqlite3.connect": FILE, "ctypes.dlopen": FILE, "subprocess.Popen": FILE,
    "os.listdir": FOLDER, "os.scandir": FOLDER,
}  # fmt: skip


def _audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or _recorder.reads is None:
        return
    if not _is_for_user(sys._getframe().f_back, Origin.STANDARD, Origin.INSTALLED):
        return
    named = arguments[1] if event == "subprocess.Popen" else arguments[:1]
    for path in (each for each in named if isinstance(each, str | bytes | os.PathLike)):
        if event == "open" and arguments[2] & (os.O_TRUNC | os.O_EXCL | os.O_APPEND):
            _recorder.written.add(str(Path(os.fsdecode(path)).absolute()))
        else:
            note_path(_EVENTS[event], path)


_stat = os.stat


def _watched_stat(path: Any, **options: Any) -> os.stat_result:
    """Replace os.stat, to record the files that a user's code looked for and did not find."""
    try:
        return _stat(path, **options)
    except FileNotFoundError:
        if _recorder.reads is not None and _is_for_user(sys._getframe().f_back, Origin.STANDARD):
            note_path(FILE, path)
        raise


@functools.cache
def _install() -> None:
    """Install the hooks. Python audits `open`, but `stat` and the environment need patching."""
    sys.addaudithook(_audit_hook)
    for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        functions.update({_watched_stat} if _stat in functions else ())
    os.stat = _watched_stat
    environment: Any = type(os.environ)
    get, iterate = environment.__getitem__, environment.__iter__

    def watched_get(self: object, key: str | bytes) -> Any:
        # Libraries read dozens of variables that only tune them, so those do not count.
        if _recorder.reads is not None and _is_for_user(sys._getframe().f_back, Origin.STANDARD):
            note(VARIABLE + os.fsdecode(key))
        return get(self, key)

    def watched_iterate(self: object) -> Any:
        if _recorder.reads is not None and _is_for_user(sys._getframe().f_back, Origin.STANDARD):
            note(_ALL_VARIABLES)
        return iterate(self)

    environment.__getitem__, environment.__iter__ = watched_get, watched_iterate
