"""Atomic writes, hashes and folder locks."""

import errno
import fcntl
import hashlib
import json
import os
import secrets
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from gemmery.errors import BuildError, Interrupted

LOCK_FILE = ".lock"
_DEVICE_LOCKS = Path("/tmp")  # not TMPDIR, since all users must find the same locks
_POLL_SECONDS = 0.1
_IDLE_POLLS = 30  # after these, a build that does not take its turn is passed, as after Ctrl-Z
_FLOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length and pid


def write_atomically(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def user_path(text: str) -> Path:
    """Expand `~` in a path. Unlike Path.expanduser, this leaves `~$shapes.csv` alone."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def digest(*parts: object) -> str:
    """Hash values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@contextmanager
def folder_lock(
    folder: Path,
    on_wait: Callable[[], None],
    stop: threading.Event,
    *,
    shared: bool = False,
    across_machines: bool = False,
) -> Iterator[None]:
    """Lock a folder, which needs only read access. The lock ends if the process dies.

    Those who wait get it in their order. On NFS a folder's lock is local to one machine, so
    `across_machines` also locks a file in it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as opened:
        descriptors = [os.open(folder, os.O_RDONLY)]
        opened.callback(os.close, descriptors[0])
        if across_machines:
            # NFS locks only files open for writing, which a read-only user cannot do.
            with suppress(OSError):
                descriptors.append(opened.enter_context((folder / LOCK_FILE).open("ab")).fileno())
        queue, arrival = descriptors[0], time.monotonic_ns()
        if _is_anyone_ahead(queue, arrival) or not all(_take(d, shared) for d in descriptors):
            with nullcontext() if shared else _ticket(queue, arrival):
                on_wait()
                _await_turn(queue, arrival, stop)
                while not all(_take(descriptor, shared) for descriptor in descriptors):
                    _pause(stop)
        yield


def _pause(stop: threading.Event) -> None:
    if stop.wait(_POLL_SECONDS):
        raise Interrupted


@contextmanager
def _ticket(queue: int, arrival: int) -> Iterator[None]:
    """Join a folder's queue, with a read lock on the byte whose offset is the time of arrival."""
    with suppress(OSError):  # Without byte locks there is no queue, and the lock still holds.
        fcntl.fcntl(queue, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, arrival, 1, 0))
    yield
    with suppress(OSError):
        fcntl.fcntl(queue, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, 0, arrival, 1, 0))


def _is_anyone_ahead(queue: int, arrival: int) -> bool:
    with suppress(OSError):
        found = fcntl.fcntl(queue, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, arrival, 0))
        return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)
    return False


def _await_turn(queue: int, arrival: int, stop: threading.Event) -> None:
    idle_polls = 0
    while _is_anyone_ahead(queue, arrival) and idle_polls < _IDLE_POLLS:
        idle_polls = idle_polls + 1 if _take(queue, shared=False) else 0
        with suppress(OSError):
            fcntl.flock(queue, fcntl.LOCK_UN)
        _pause(stop)


def _take(descriptor: int, shared: bool) -> bool:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno != errno.ENOLCK:  # ENOLCK means an NFS server with no lock service
            raise
    return True


def device_lock_folder(device_key: str) -> Path:
    """Create a device's lock folder, which every user of the machine can lock."""
    parent = Path(os.environ.get("GEMMERY_LOCKS") or _DEVICE_LOCKS)
    folder = parent / f"gemmery-{device_key}.lock"
    try:
        if not parent.exists():
            parent.mkdir(parents=True, exist_ok=True)
            parent.chmod(0o1777)
        folder.mkdir(exist_ok=True)
        found = folder.lstat()
        if found.st_uid == os.geteuid() and found.st_mode & 0o055 != 0o055:  # undo the umask
            folder.chmod(0o755)
        os.close(os.open(folder, os.O_RDONLY))
    except OSError as error:
        raise BuildError(
            f"cannot use {folder} as a device's lock: {error.strerror}; make it readable by all, "
            "or name another folder for the locks in GEMMERY_LOCKS"
        ) from None
    return folder
