"""Atomic writes, hashes and folder locks."""

import errno
import fcntl
import hashlib
import json
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gemmery.errors import BuildError, Interrupted

LOCK_FILE = ".lock"
_DEVICE_LOCKS = Path("/tmp")  # not TMPDIR, since all users must find the same locks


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

    On NFS a folder's lock is local to one machine, so `across_machines` also locks a file in it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as opened:
        descriptors = [os.open(folder, os.O_RDONLY)]
        opened.callback(os.close, descriptors[0])
        if across_machines:
            # NFS locks only files open for writing, which a read-only user cannot do.
            with suppress(OSError):
                descriptors.append(opened.enter_context((folder / LOCK_FILE).open("ab")).fileno())
        if not all(_take(descriptor, shared) for descriptor in descriptors):
            on_wait()
            while not all(_take(descriptor, shared) for descriptor in descriptors):
                if stop.wait(0.1):
                    raise Interrupted
        yield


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
