"""A build's use of one device, on the Dask worker that has it."""

import io
import pickle
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from distributed import get_worker

from gemmery.bench.method import Candidate, Inputs
from gemmery.bench.supervisor import DeviceLost, Supervisor
from gemmery.cluster.services import Busy, raise_busy
from gemmery.contracts.cases import Case
from gemmery.contracts.device import DeviceInfo
from gemmery.contracts.operation import Operation
from gemmery.files import write_atomically
from gemmery.results.measurement import FAILURES, Measurement

VERIFIER = "verifier.so"
_BATCH_SECONDS = 1  # much longer than a round trip, yet little to redo if the worker dies


class Lease:
    """A task's result whose deletion frees the device. Dask deletes it however the build ends."""


class _Session:
    def __init__(self, device: DeviceInfo, timeout: float) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="gemmery-", dir=get_worker().local_directory))
        self.stop = threading.Event()
        self.supervisor = Supervisor(device, self.folder / VERIFIER, timeout, self.stop)
        self.thread = ThreadPoolExecutor(1)  # a supervisor must stay on one thread
        self.held = ExitStack()
        self.held.callback(shutil.rmtree, self.folder, ignore_errors=True)

    def claim(self) -> bool:
        try:
            self.held.enter_context(self.supervisor.claim(raise_busy, self.stop))
        except Busy:
            return False
        self.held.enter_context(self.supervisor)
        return True


_sessions: dict[str, _Session] = {}


def _session(name: str) -> _Session:
    if name not in _sessions:
        raise DeviceLost("its Dask worker was restarted, or has dropped this build")
    return _sessions[name]


def open_session(name: str, device: DeviceInfo, timeout: float) -> Lease:
    _sessions[name] = _Session(device, timeout)
    lease = Lease()
    weakref.finalize(lease, _end, name).atexit = False
    return lease


def _end(name: str) -> Future[None] | None:
    """Start closing a session without waiting, since Dask deletes a lease in its event loop."""
    session = _sessions.pop(name, None)
    if session is None:
        return None
    session.stop.set()
    ended = session.thread.submit(session.held.close)
    session.thread.shutdown(wait=False)
    return ended


def close_session(name: str) -> None:
    if ended := _end(name):
        ended.result()


def claim_device(name: str) -> bool:
    session = _session(name)
    return session.thread.submit(session.claim).result()


def measure(name: str, libraries: Mapping[str, bytes], message: bytes) -> Any:
    """Store the libraries sent, and run the pickled function(supervisor, *arguments)."""
    session = _session(name)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, library: str) -> Path:
            return session.folder / library

    for library, content in libraries.items():
        write_atomically(session.folder / library, content)
    function, arguments = Unpickler(io.BytesIO(message)).load()
    return session.thread.submit(function, session.supervisor, *arguments).result()


def call(
    supervisor: Supervisor,
    function: Callable[..., Any] | str,
    arguments: Sequence[Any],
    timeout: float,
) -> Any:
    return supervisor.call(function, *arguments, timeout=timeout)


def screen_some(
    supervisor: Supervisor,
    operation: Operation,
    case: Case,
    inputs: Inputs,
    candidates: Sequence[Candidate],
) -> list[Measurement]:
    """Screen candidates until one fails or the batch's time is up. At least one is screened."""
    results, deadline = [], time.monotonic() + _BATCH_SECONDS
    for result in supervisor.screen_each(operation, case, inputs, candidates):
        results.append(result)
        if result.status in FAILURES or time.monotonic() > deadline:
            break
    return results
