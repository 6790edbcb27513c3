"""Starts a worker, watches it, and replaces it when it dies or hangs."""

import io
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import cloudpickle

from gemmery.bench.method import Candidate, Inputs
from gemmery.bench.sanitizers import NeedsRestart
from gemmery.bench.verification.session import Running
from gemmery.bench.verification.trials import Scope
from gemmery.bench.worker_process import WorkerProcess
from gemmery.contracts.cases import Case
from gemmery.contracts.checker import OperationError
from gemmery.contracts.device import DeviceInfo
from gemmery.contracts.operation import Operation
from gemmery.errors import BuildError, Interrupted
from gemmery.files import device_lock_folder, folder_lock
from gemmery.plugins import imports, reads
from gemmery.results.measurement import Measurement, Status

SETUP_SECONDS = 1800  # the limit for Gemmery's own work, which timeout= does not cover
_MOST_LIBRARIES = 2000  # a process never unloads one, and has a limit on its mappings


class WorkerFailure(Exception):
    def __init__(self, status: Status, detail: str, running: Running | None) -> None:
        super().__init__(status, detail, running)  # passing all three keeps it picklable
        self.measurement = Measurement(status, detail)
        self.running = running  # the last candidate that the worker announced

    def __str__(self) -> str:
        return self.measurement.detail


class SetupFailure(BuildError):
    """The device failed before any kernel ran."""


class DeviceLost(BuildError):
    """The device cannot be used again in this run."""


def pickled(message: object, stand_in: Callable[[object], str | None] = lambda part: None) -> bytes:
    """Pickle a message with cloudpickle, since a worker cannot import a user's family.py.

    Any object for which `stand_in` returns a name is sent as that name.
    """

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        persistent_id = staticmethod(stand_in)

    buffer = io.BytesIO()
    try:
        Pickler(buffer).dump(message)
    except (pickle.PicklingError, TypeError, ValueError) as error:
        raise BuildError(f"an operation holds something that cannot be sent: {error}") from None
    return buffer.getvalue()


class Assistant(NamedTuple):
    """A further worker on a supervisor's device, under the same claim, for untimed checks."""

    supervisor: "Supervisor"
    thread: ThreadPoolExecutor


class Supervisor:
    """Runs calls in a worker process. Use it from one thread, since the worker dies with that."""

    def __init__(
        self,
        device: DeviceInfo,
        verifier: Path,
        timeout: float,
        stop: threading.Event,
        started: WorkerProcess | None = None,
    ) -> None:
        self.device = device
        self.name = f"device {device.ordinal} ({device.model})"
        self.timeout = timeout  # the seconds that one launch of a kernel may take
        self.assistants: list[Assistant] = []
        self._verifier, self._stop = verifier, stop
        self._worker: WorkerProcess | None = None
        self._started = started  # a process to use as the first worker
        self._prepared: tuple[str, str, Case, Inputs] | None = None
        self._refusal: Measurement | None = None
        self._loaded: set[Path] = set()
        self._variables: dict[str, str] = {}  # what a sanitizer needs in a worker's environment
        self._last_problem: tuple[Operation, Case, Inputs]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.dismiss_assistants()
        self._stop_worker()

    @property
    def most_workers(self) -> int:
        return self.device.most_workers

    def add_assistant(self) -> None:
        other = Supervisor(self.device, self._verifier, self.timeout, self._stop)
        self.assistants.append(Assistant(other, ThreadPoolExecutor(1)))

    def dismiss_assistants(self) -> None:
        """Wait for their work, and end their processes, which frees the device's memory."""
        while self.assistants:
            other, thread = self.assistants.pop()
            thread.submit(other._stop_worker)
            thread.shutdown()

    def claim(
        self, on_wait: Callable[[], None], give_up: threading.Event
    ) -> AbstractContextManager[None]:
        """Lock the device against other builds."""
        return folder_lock(device_lock_folder(self.device.lock_key), on_wait, give_up)

    def prepare(self, operation: Operation, case: Case, inputs: Inputs) -> Measurement | None:
        """Set up a problem. Return a refusal if it does not fit on the device."""
        self.dismiss_assistants()
        if len(self._loaded) > _MOST_LIBRARIES:
            self._stop_worker()
        problem = (operation.name, operation.source_digest, case, inputs)
        if self._prepared != problem:
            try:
                self._refusal = self.call("prepare", operation, case, inputs)
            except WorkerFailure as failure:
                raise SetupFailure(
                    f"could not set up {case} on the {self.device.model}: {failure}"
                ) from None
            self._prepared, self._last_problem = problem, (operation, case, inputs)
        return self._refusal

    def screen(self, candidate: Candidate) -> Measurement:
        self._loaded.add(candidate.library)
        try:
            measurement: Measurement = self.call("screen", candidate, timeout=self.timeout)
        except WorkerFailure as failure:
            return failure.measurement
        return measurement

    def screen_each(
        self, operation: Operation, case: Case, inputs: Inputs, candidates: Sequence[Candidate]
    ) -> Iterator[Measurement]:
        for candidate in candidates:
            yield self.prepare(operation, case, inputs) or self.screen(candidate)

    def final_round(self, finalists: Sequence[Candidate], with_baseline: bool) -> list[Measurement]:
        """Time the finalists. A crash raises WorkerFailure, which names the running finalist."""
        return list(self.call("final_round", finalists, with_baseline, timeout=self.timeout))

    def run_trials(
        self, operation: Operation, scope: Scope, candidates: Sequence[Candidate]
    ) -> list[Measurement]:
        """Run trials. A stray access crashes in guarded memory, so two crashes count as wrong."""
        verdicts: dict[Candidate, Measurement] = {}
        crashed_once: set[Candidate] = set()
        while left := [candidate for candidate in candidates if candidate not in verdicts]:
            try:
                found = self.call("run_trials", operation, scope, left, timeout=self.timeout)
                verdicts |= zip(left, found, strict=True)
            except WorkerFailure as failure:
                if failure.running is None:
                    raise SetupFailure(
                        f"could not set up the trials of {scope}: {failure}"
                    ) from None
                candidate, status = left[failure.running.index], failure.measurement.status
                detail = f"on {failure.running.trial}: {failure}"
                if status == Status.TIMEOUT or candidate in crashed_once:
                    status = Status.WRONG if status == Status.CRASHED else status
                    verdicts[candidate] = replace(
                        failure.measurement, status=status, detail=detail, in_trials=True
                    )
                crashed_once.add(candidate)
        return [verdicts[candidate] for candidate in candidates]

    def call(
        self, function: Callable[..., Any] | str, *arguments: object, timeout: float = SETUP_SECONDS
    ) -> Any:
        """Run function(bench, *arguments) in the worker, or the Bench method of that name."""
        if function not in ("screen", "final_round"):  # other calls may free the problem
            self._prepared = None
        if self._worker is None:
            self._worker = self._started or WorkerProcess(self.device, self._variables)
            self._started = None
            self._exchange(self._worker, (self._verifier, imports.search_path), SETUP_SECONDS)
        try:
            return self._exchange(self._worker, (function, arguments), timeout)
        except NeedsRestart as need:
            was_prepared = self._prepared
            self._stop_worker()
            if need.environment.keys() <= self._variables.keys():
                raise SetupFailure(str(need)) from None
            self._variables |= need.environment
        if was_prepared:
            self.prepare(*self._last_problem)
        return self.call(function, *arguments, timeout=timeout)

    def _exchange(self, worker: WorkerProcess, message: object, timeout: float) -> Any:
        running = None
        deadline = time.monotonic() + timeout
        status, detail = Status.TIMEOUT, f"no result within {timeout:g} s"
        try:
            worker.connection.send_bytes(pickled(message))
            while time.monotonic() < deadline:
                if self._stop.is_set():
                    raise Interrupted
                if not worker.connection.poll(0.1):
                    continue
                kind, value = worker.connection.recv()
                if kind == "result":
                    return worker.with_reads(value)
                if kind == "reads":
                    worker.reads = reads.with_own_variables(value)
                    continue
                if kind == "restart":
                    raise NeedsRestart(value)
                if kind == "mistake":
                    self._stop_worker()
                    raise OperationError(value)
                if kind == "error":
                    status, detail = Status.CRASHED, value
                    break
                running, deadline = value, time.monotonic() + (timeout if value else SETUP_SECONDS)
        except (EOFError, ConnectionError):
            status, detail = Status.CRASHED, worker.cause_of_death()
        self._stop_worker()
        failure = WorkerFailure(status, detail, running)
        failure.measurement = worker.with_reads(failure.measurement)
        raise failure

    def _stop_worker(self) -> None:
        if worker := self._worker or self._started:
            worker.end()
        self._worker = self._started = self._prepared = None
        self._loaded.clear()
