"""Locks between users, and between the clients of a file server."""

import errno
import fcntl
import os
import stat
import threading

import pytest

from gemmery.errors import BuildError, Interrupted
from gemmery.files import device_lock_folder, folder_lock


def take_at_once(folder, **options):
    give_up = threading.Event()
    return folder_lock(folder, give_up.set, give_up, **options)


@pytest.fixture
def locks(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMERY_LOCKS", str(tmp_path / "locks"))
    before = os.umask(0o077)
    yield tmp_path / "locks"
    os.umask(before)


def test_a_private_umask_does_not_keep_other_users_from_a_device(locks):
    assert device_lock_folder("cpu") == locks / "gemmery-cpu.lock"
    assert stat.S_IMODE(locks.stat().st_mode) == 0o1777
    (locks / "gemmery-old.lock").mkdir()  # as an earlier version left it
    for device in ("cpu", "old"):
        assert stat.S_IMODE(device_lock_folder(device).stat().st_mode) == 0o755


def test_a_folder_that_cannot_hold_locks_is_named(locks):
    locks.touch()
    with pytest.raises(BuildError, match=r"gemmery-cpu\.lock.*Not a directory.*GEMMERY_LOCKS"):
        device_lock_folder("cpu")


def test_two_clients_of_nfs_take_turns(tmp_path, monkeypatch):
    flock = fcntl.flock

    def as_between_clients(descriptor, operation):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", as_between_clients)
    first, second, third = (take_at_once(tmp_path, across_machines=True) for _ in range(3))
    with first, pytest.raises(Interrupted):
        second.__enter__()
    with third:
        pass


def test_without_a_lock_service_one_machines_builds_still_take_turns(tmp_path, monkeypatch):
    flock = fcntl.flock

    def only_folders(descriptor, operation):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", only_folders)
    with take_at_once(tmp_path, across_machines=True), pytest.raises(Interrupted):
        take_at_once(tmp_path, across_machines=True).__enter__()


def test_builds_get_a_lock_in_the_order_that_they_asked(tmp_path):
    served, never = [], threading.Event()

    def ask(name, is_waiting):
        with folder_lock(tmp_path, is_waiting.set, never):
            served.append(name)

    with folder_lock(tmp_path, print, never):
        threads = []
        for name in range(5):
            threads.append(threading.Thread(target=ask, args=(name, waiting := threading.Event())))
            threads[-1].start()
            assert waiting.wait(60)
    ask("a newcomer", threading.Event())
    for thread in threads:
        thread.join()
    assert served == [*range(5), "a newcomer"]


def test_a_suspended_build_loses_its_turn(tmp_path, monkeypatch):
    monkeypatch.setattr("gemmery.files._IDLE_POLLS", 2)
    served, never, waiting, resumed = [], *(threading.Event() for _ in range(3))

    def suspended():
        with folder_lock(tmp_path, lambda: (waiting.set(), resumed.wait()), never):
            served.append("suspended")

    with folder_lock(tmp_path, print, never):
        (thread := threading.Thread(target=suspended)).start()
        assert waiting.wait(60)
    with folder_lock(tmp_path, lambda: served.append("queued"), never):
        served.append("later")
    resumed.set()
    thread.join()
    assert served == ["queued", "later", "suspended"]
