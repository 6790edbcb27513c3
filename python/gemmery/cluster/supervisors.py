"""The build's proxies for the supervisors that run on Dask workers."""

import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gemmery.bench.method import Candidate, Inputs
from gemmery.bench.pool import Job, Pool
from gemmery.bench.supervisor import SETUP_SECONDS, DeviceLost, Supervisor, WorkerFailure, pickled
from gemmery.cluster import sessions
from gemmery.cluster.scheduler import POLL_SECONDS, Scheduler, WorkerGone
from gemmery.cluster.version import Refused
from gemmery.contracts.cases import Case
from gemmery.contracts.device import DeviceInfo
from gemmery.contracts.operation import Operation
from gemmery.errors import Interrupted
from gemmery.results.measurement import Measurement
from gemmery.runtime import GemmeryError


def resource_for(kind: str) -> str:
    return "CPU" if kind == "cpu" else "GPU"


class RemoteSupervisor(Supervisor):
    """A proxy for one remote device, usable under `claim`. Each library is sent once."""

    most_workers = 1

    def __init__(
        self,
        device: DeviceInfo,
        verifier: Path,
        timeout: float,
        scheduler: Scheduler,
        worker: str,
        in_flight: threading.Semaphore,
    ) -> None:
        super().__init__(device, verifier, timeout, scheduler.stop)
        self.name = f"device {device.ordinal} of worker {worker}"
        self._scheduler, self._address, self._in_flight = scheduler, worker, in_flight
        self._session = uuid.uuid4().hex
        self._sent: dict[Path, str] = {}

    @contextmanager
    def claim(self, on_wait: Callable[[], None], give_up: threading.Event) -> Iterator[None]:
        lease = self._scheduler.start(
            [self._address], None, sessions.open_session, self._session, self.device, self.timeout
        )
        try:
            with _as_loss():
                lease.result()
            if not self._ask(None, sessions.claim_device):
                on_wait()
                while not self._ask(None, sessions.claim_device):
                    if give_up.wait(2 * POLL_SECONDS):
                        raise Interrupted
            yield
        finally:
            with suppress(GemmeryError):  # releasing the lease closes it too, but later
                self._ask(None, sessions.close_session)
            lease.release()

    def _ask(self, resource: str | None, function: Callable[..., Any], *arguments: object) -> Any:
        with self._in_flight, _as_loss():
            return self._scheduler.start(
                [self._address], resource, function, self._session, *arguments
            ).take()

    def _remotely(self, function: Callable[..., Any], *arguments: object) -> Any:
        libraries = {}
        if not self._sent and self._verifier.exists():
            self._sent[self._verifier] = sessions.VERIFIER
            libraries[sessions.VERIFIER] = self._verifier.read_bytes()

        def name_library(part: object) -> str | None:
            if not isinstance(part, Path) or part.suffix != ".so":
                return None
            if part not in self._sent:
                name = self._sent[part] = f"{len(self._sent)}/{part.name}"
                libraries[name] = part.read_bytes()
            return self._sent[part]

        call = pickled((function, arguments), name_library)
        return self._ask(resource_for(self.device.kind), sessions.measure, libraries, call)

    def prepare(self, operation: Operation, case: Case, inputs: Inputs) -> Measurement | None:
        refusal: Measurement | None = self._remotely(Supervisor.prepare, operation, case, inputs)
        return refusal

    def screen_each(
        self, operation: Operation, case: Case, inputs: Inputs, candidates: Sequence[Candidate]
    ) -> Iterator[Measurement]:
        while candidates:
            results = self._remotely(sessions.screen_some, operation, case, inputs, candidates)
            candidates = candidates[len(results) :]
            yield from results

    def call(
        self, function: Callable[..., Any] | str, *arguments: object, timeout: float = SETUP_SECONDS
    ) -> Any:
        return self._remotely(sessions.call, function, arguments, timeout)


@contextmanager
def _as_loss() -> Iterator[None]:
    """Turn a worker's failure, such as its full disk, into DeviceLost."""
    try:
        yield
    except (WorkerGone, Refused, OSError) as error:
        raise DeviceLost(str(error)) from None


class AnyDeviceSupervisor(Supervisor):
    """Runs each call on any claimed device, and retries elsewhere if that worker dies."""

    most_workers = 1

    def __init__(
        self,
        device: DeviceInfo,
        verifier: Path,
        timeout: float,
        stop: threading.Event,
        claimed: Callable[[], Pool],
    ) -> None:
        super().__init__(device, verifier, timeout, stop)
        self._claimed = claimed

    def call(
        self, function: Callable[..., Any] | str, *arguments: object, timeout: float = SETUP_SECONDS
    ) -> Any:
        result: Future[Any] = Future()

        def run(supervisor: Supervisor) -> None:
            try:
                result.set_result(supervisor.call(function, *arguments, timeout=timeout))
            except WorkerFailure as failure:  # A kernel's failure must not close the pool.
                result.set_exception(failure)

        self._claimed().run([Job("call", run)])
        return result.result()
