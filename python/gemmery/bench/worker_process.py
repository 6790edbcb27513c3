"""A worker's process, and one that starts early so that it is ready when the compilers are."""

import importlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from typing import Any

from gemmery.bench.placement import pinned_environment
from gemmery.bench.sanitizers import summary_of
from gemmery.contracts.device import DeviceInfo
from gemmery.errors import BuildError, Interrupted
from gemmery.files import device_lock_folder, folder_lock
from gemmery.locations import PACKAGE
from gemmery.results.measurement import Measurement

_LONGEST_REPORT = 1 << 18  # the bytes of a dead worker's output that are read
_WARM_UP_SECONDS = 30


class WorkerProcess:
    def __init__(self, device: DeviceInfo, variables: dict[str, str]) -> None:
        self.connection, theirs = Pipe()
        self.reads: dict[str, str] = {}  # what the current operation's code has read
        self.output = tempfile.TemporaryFile()  # noqa: SIM115 (closed by end)
        environment = os.environ | pinned_environment(device, os.environ) | variables
        paths = (str(PACKAGE.parent), environment.get("PYTHONPATH"))
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        program = "from gemmery.bench.worker import main; main()"
        arguments = str(theirs.fileno()), str(os.getpid())
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", program, *arguments],
            pass_fds=[theirs.fileno()],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=self.output,
            start_new_session=True,  # Ctrl-C must not look like a kernel's crash
        )
        theirs.close()
        with suppress(OSError):  # The first call finds a dead worker, and says why it died.
            self.connection.send(replace(device, ordinal=0))  # The worker sees only this device.

    def with_reads(self, result: Any) -> Any:
        """Attach the worker's reads to a measurement, or to each in a list."""
        if isinstance(result, list):
            return list(map(self.with_reads, result))
        return replace(result, reads=self.reads) if isinstance(result, Measurement) else result

    def cause_of_death(self) -> str:
        code = self.process.wait()
        self.output.seek(max(self.output.seek(0, os.SEEK_END) - _LONGEST_REPORT, 0))
        output = self.output.read().decode(errors="replace")
        if report := summary_of(output):
            return report
        last_line = output[-1000:].strip().splitlines()[-1:]
        cause = (
            f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        )
        return ": ".join([cause, *last_line])

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()
        self.output.close()


class EarlyWorker:
    """Starts a worker in the background, unless another build is timing on the device.

    This process imports `modules` meanwhile, and not later, when that would disturb a cpu's times.
    The worker runs one of `warm_ups` after another, until it is needed.
    """

    def __init__(
        self, device: DeviceInfo, modules: Sequence[str], warm_ups: Sequence[Callable[[], object]]
    ) -> None:
        self._device, self._modules, self._warm_ups = device, modules, warm_ups
        self._process: WorkerProcess | None = None
        self._needed, self._settled = threading.Event(), threading.Event()
        threading.Thread(target=self._keep, daemon=True).start()

    def _keep(self) -> None:
        is_busy = threading.Event()
        try:
            with suppress(BuildError, EOFError, Interrupted, OSError):
                lock = device_lock_folder(self._device.lock_key)
                with folder_lock(lock, is_busy.set, is_busy, shared=True):
                    self._process = WorkerProcess(self._device, {})
                    for module in self._modules:
                        importlib.import_module(module)
                    self._warm_up(self._process.connection)
        finally:
            self._settled.set()
        threading.Event().wait()  # A worker dies with the thread that started it.

    def _warm_up(self, connection: Connection) -> None:
        """The worker announces that it is idle, once it has started and after each warm-up."""
        left = list(reversed(self._warm_ups))
        while connection.poll(_WARM_UP_SECONDS) and left and not self._needed.is_set():
            connection.recv()
            connection.send(left.pop())

    def take(self) -> WorkerProcess | None:
        """Wait until it is idle, and hand it over, once."""
        self._needed.set()
        self._settled.wait()
        process, self._process = self._process, None
        return process
