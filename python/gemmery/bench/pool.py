"""A queue of jobs, served by one thread for each device."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from gemmery.bench.supervisor import DeviceLost, SetupFailure, Supervisor
from gemmery.errors import BuildError, Interrupted
from gemmery.progress import Progress

_SETUP_TRIES = 3


@dataclass(frozen=True)
class Job:
    """A unit of work. If its device fails, the job restarts, perhaps on another device."""

    problem: str  # a device stays on one problem while it can, since set-up is slow
    run: Callable[[Supervisor], None]
    is_pinned: bool = False  # runs on one device only, and is dropped if that is retired


def _run_with_retries(job: Job, supervisor: Supervisor) -> None:
    for _ in range(_SETUP_TRIES):
        try:
            return job.run(supervisor)
        except SetupFailure as failure:
            cause = str(failure)
    raise DeviceLost(cause)


@dataclass
class _DeviceState:
    supervisor: Supervisor
    pinned_jobs: deque[Job] = field(default_factory=deque)
    problem: str | None = None
    busy: bool = False
    retired: bool = False


class Pool:
    """Runs jobs on devices. Devices are claimed on the first job, and busy ones join when free."""

    def __init__(
        self,
        find_devices: Callable[[], Sequence[Supervisor]],
        progress: Progress,
        stop: threading.Event,
        grace_seconds: float = 0,  # how long to wait for a new device when none is left
    ) -> None:
        self.retired: list[Supervisor] = []
        self._find_devices, self._progress = find_devices, progress
        self._stop, self._grace_seconds = stop, grace_seconds
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._devices: dict[str, _DeviceState] = {}
        self._threads: list[threading.Thread] = []
        self._queue: dict[str, deque[Job]] = {}
        self._on_retirement: Callable[[Supervisor], None] = lambda supervisor: None
        self._error: Exception | None = None
        self._last_cause = "no device is left"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._closing.set()
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def width(self) -> int:
        return max(len(self._find_devices()), 1)

    def run(
        self,
        jobs: Iterable[Job],
        on_retirement: Callable[[Supervisor], None] = lambda supervisor: None,
    ) -> None:
        """Run the jobs, and wait for all of them."""
        with self._changed:
            self._on_retirement = on_retirement
            for job in jobs:
                self._queue.setdefault(job.problem, deque()).append(job)
            self._changed.notify_all()
        self._wait()

    def run_on(self, supervisors: Iterable[Supervisor], run: Callable[[Supervisor], None]) -> None:
        """Run a function once on each of these devices that is not retired."""
        with self._changed:
            for supervisor in supervisors:
                self._devices[supervisor.name].pinned_jobs.append(Job("", run, is_pinned=True))
            self._changed.notify_all()
        self._wait()

    def has_another(self, supervisor: Supervisor) -> bool:
        with self._changed:
            return any(device.supervisor.name != supervisor.name for device in self._working())

    def retire_unless_last(self, supervisor: Supervisor, cause: str) -> None:
        """Retire the device if another remains, raising DeviceLost to end its current job."""
        with self._changed:
            if self.has_another(supervisor):
                self._devices[supervisor.name].retired = True
                raise DeviceLost(cause)

    def _working(self) -> list[_DeviceState]:
        return [device for device in self._devices.values() if not device.retired]

    def _is_done(self) -> bool:
        devices = self._devices.values()
        return not self._queue and not any(
            device.busy or (device.pinned_jobs and not device.retired) for device in devices
        )

    def _wait(self) -> None:
        last_had_device = time.monotonic()
        while True:
            with self._changed:
                if self._stop.is_set():
                    raise Interrupted
                if self._error is not None:
                    raise self._error
                if self._is_done():
                    return
            found = self._find_devices()
            with self._changed:
                for supervisor in found:
                    self._adopt(supervisor)
                if self._working() or any(device.busy for device in self._devices.values()):
                    last_had_device = time.monotonic()
                elif time.monotonic() - last_had_device >= self._grace_seconds:
                    raise self._error or BuildError(self._last_cause)
                self._changed.wait_for(self._is_done, 0.2)

    def _adopt(self, supervisor: Supervisor) -> None:
        if supervisor.name not in self._devices:
            device = self._devices[supervisor.name] = _DeviceState(supervisor)
            self._threads.append(threading.Thread(target=self._serve, args=(device,)))
            self._threads[-1].start()

    def _serve(self, device: _DeviceState) -> None:
        supervisor = device.supervisor

        def on_wait() -> None:
            self._progress.note(f"Waiting for another build to finish with {supervisor.name}")

        try:
            try:
                with supervisor.claim(on_wait, self._closing), supervisor:
                    self._work(device)
            except DeviceLost as loss:
                self._retire(device, str(loss))
        except Exception as error:  # raised again by the thread that waits
            self._error = self._error or error
        finally:
            with self._changed:
                device.busy, device.retired = False, True
                self._changed.notify_all()

    def _work(self, device: _DeviceState) -> None:
        while job := self._take(device):
            try:
                _run_with_retries(job, device.supervisor)
            except DeviceLost:
                if not job.is_pinned:
                    self._put_back(job)
                raise

    def _retire(self, device: _DeviceState, cause: str) -> None:
        with self._changed:
            device.retired, self._last_cause = True, cause
            self.retired.append(device.supervisor)
        # With no device left to wait for, the run fails with this cause instead.
        if self._grace_seconds or self.has_another(device.supervisor):
            self._progress.note(f"Retired {device.supervisor.name}, and moved its work: {cause}")
        self._on_retirement(device.supervisor)

    def _put_back(self, job: Job) -> None:
        with self._changed:
            self._queue.setdefault(job.problem, deque()).appendleft(job)
            self._changed.notify_all()

    def _take(self, device: _DeviceState) -> Job | None:
        """Wait for the device's next job. Return None when the pool closes."""
        with self._changed:
            device.busy = False
            self._changed.notify_all()
            while not self._closing.is_set() and self._error is None:
                if job := self._next_for(device):
                    device.busy = True
                    self._changed.notify_all()
                    return job
                self._changed.wait()
            return None

    def _next_for(self, device: _DeviceState) -> Job | None:
        """Pick a pinned job, else one of the current problem, of a new one, or of a busy one."""
        if device.pinned_jobs:
            return device.pinned_jobs.popleft()
        problem = device.problem
        if problem is None or problem not in self._queue:
            taken = {other.problem for other in self._working()}
            served = {other.problem for other in self._working() if not other.busy}
            problem = next((p for p in self._queue if p not in taken), None) or next(
                (p for p in self._queue if p not in served), None
            )
        if problem is None:
            return None
        device.problem, job = problem, self._queue[problem].popleft()
        if not self._queue[problem]:
            del self._queue[problem]
        return job
