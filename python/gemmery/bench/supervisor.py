"""Starts a worker, watches it, and replaces it when it dies or hangs."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any, Self

from gemmery.bench.devices.cpu import worker_environment
from gemmery.bench.devices.device import DeviceInfo
from gemmery.bench.method import Candidate, Inputs, Measurement, Status
from gemmery.bench.worker import Bench
from gemmery.errors import BuildError, Interrupted
from gemmery.locations import PACKAGE
from gemmery.operations.operation import Case, Operation

SETUP_SECONDS = 1800  # for our own work, which `timeout=` does not bound
_MOST_LIBRARIES = 2000  # a process never unloads one, and has a limit on its mappings


class WorkerFailure(Exception):
    def __init__(self, status: Status, detail: str, running: int | None) -> None:
        super().__init__(detail)
        self.measurement = Measurement(status, detail)
        self.running = running  # the last contender that it announced


class _Process:
    def __init__(self, kind: str) -> None:
        self.connection, theirs = Pipe()
        self.output = tempfile.TemporaryFile()  # noqa: SIM115 (closed by end)
        environment = os.environ | (worker_environment() if kind == "cpu" else {})
        paths = (str(PACKAGE.parent), environment.get("PYTHONPATH"))
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        program = "from gemmery.bench.worker import main; main()"
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", program, str(theirs.fileno()), str(os.getpid())],
            pass_fds=[theirs.fileno()],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=self.output,
            start_new_session=True,  # Ctrl-C must not look like a kernel's crash
        )
        theirs.close()

    def cause_of_death(self) -> str:
        code = self.process.wait()
        self.output.seek(max(self.output.seek(0, os.SEEK_END) - 1000, 0))
        last_words = self.output.read().decode(errors="replace").strip().splitlines()[-1:]
        cause = (
            f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        )
        return ": ".join([cause, *last_words])

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()
        self.output.close()


class Supervisor:
    """Use it from one thread: the kernel kills a worker when the thread that started it ends."""

    def __init__(
        self, device: DeviceInfo, verifier: Path, timeout: float, stop: threading.Event
    ) -> None:
        self.device = device
        self._verifier, self._timeout, self._stop = verifier, timeout, stop
        self._worker: _Process | None = None
        self._prepared: tuple[Operation, Case, Inputs] | None = None
        self._refusal: Measurement | None = None
        self._loaded: set[Path] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._dismiss()

    def prepare(self, operation: Operation, case: Case, inputs: Inputs) -> Measurement | None:
        """Makes a problem current. Gives the refusal, if it does not fit on the device."""
        if len(self._loaded) > _MOST_LIBRARIES:
            self._dismiss()
        if self._prepared != (operation, case, inputs):
            try:
                self._refusal = self.call(Bench.prepare, operation, case, inputs)
            except WorkerFailure as failure:
                raise BuildError(
                    f"could not set up {case} on the {self.device.model}: {failure}"
                ) from None
            self._prepared = (operation, case, inputs)
        return self._refusal

    def screen(self, candidate: Candidate) -> Measurement:
        self._loaded.add(candidate.library)
        try:
            reply: tuple[Measurement, bool] = self.call(
                Bench.screen, candidate, timeout=self._timeout
            )
        except WorkerFailure as failure:
            return failure.measurement
        measurement, fit = reply
        if not fit:
            self._dismiss()
        return measurement

    def final_round(self, finalists: Sequence[Candidate], with_baseline: bool) -> list[Measurement]:
        """Raises WorkerFailure, which names the contender that was running."""
        return list(self.call(Bench.final_round, finalists, with_baseline, timeout=self._timeout))

    def call(
        self, function: Callable[..., Any], *arguments: object, timeout: float = SETUP_SECONDS
    ) -> Any:
        """Runs function(bench, *arguments) in the worker."""
        if self._worker is None:
            self._worker = _Process(self.device.kind)
            self._exchange(self._worker, (self.device, self._verifier), SETUP_SECONDS)
        return self._exchange(self._worker, (function, arguments), timeout)

    def _exchange(self, worker: _Process, message: object, timeout: float) -> Any:
        running = None
        deadline = time.monotonic() + timeout
        status, detail = Status.TIMEOUT, f"no result within {timeout:g} s"
        try:
            worker.connection.send(message)
            while time.monotonic() < deadline:
                if self._stop.is_set():
                    raise Interrupted
                if not worker.connection.poll(0.1):
                    continue
                kind, value = worker.connection.recv()
                if kind == "result":
                    return value
                if kind == "error":
                    status, detail = Status.CRASHED, value
                    break
                running, deadline = value, time.monotonic() + timeout
        except (EOFError, ConnectionError):
            status, detail = Status.CRASHED, worker.cause_of_death()
        self._dismiss()
        raise WorkerFailure(status, detail, running)

    def _dismiss(self) -> None:
        if self._worker is not None:
            self._worker.end()
        self._worker = self._prepared = None
        self._loaded.clear()
