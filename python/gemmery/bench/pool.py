"""One queue of jobs, and a thread for each device that takes from it."""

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
    """If its device fails, it is run again from the start, perhaps on another."""

    problem: str  # a device keeps to one while it can, since setting one up is slow
    run: Callable[[Supervisor], None]
    is_errand: bool = False  # for one device alone, and dropped with it


def _persist(job: Job, supervisor: Supervisor) -> None:
    for _ in range(_SETUP_TRIES):
        try:
            return job.run(supervisor)
        except SetupFailure as failure:
            cause = str(failure)
    raise DeviceLost(cause)


@dataclass
class _Lane:
    supervisor: Supervisor
    errands: deque[Job] = field(default_factory=deque)
    problem: str | None = None
    busy: bool = False
    retired: bool = False


class Pool:
    """No device is claimed before there is a job. One that another build holds joins when free."""

    def __init__(
        self,
        find_devices: Callable[[], Sequence[Supervisor]],
        progress: Progress,
        stop: threading.Event,
        patience: float = 0,  # seconds to wait for a new device when none is left
    ) -> None:
        self.retired: list[Supervisor] = []
        self._find_devices, self._progress = find_devices, progress
        self._stop, self._patience = stop, patience
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._lanes: dict[str, _Lane] = {}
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
        """Returns when all are done."""
        with self._changed:
            self._on_retirement = on_retirement
            for job in jobs:
                self._queue.setdefault(job.problem, deque()).append(job)
            self._changed.notify_all()
        self._wait()

    def run_on(self, supervisors: Iterable[Supervisor], run: Callable[[Supervisor], None]) -> None:
        """Once on each of these that is not retired."""
        with self._changed:
            for supervisor in supervisors:
                self._lanes[supervisor.name].errands.append(Job("", run, is_errand=True))
            self._changed.notify_all()
        self._wait()

    def has_another(self, supervisor: Supervisor) -> bool:
        with self._changed:
            return any(lane.supervisor is not supervisor for lane in self._working())

    def retire_unless_last(self, supervisor: Supervisor, cause: str) -> None:
        """From within a job of that device's, which it ends."""
        with self._changed:
            if self.has_another(supervisor):
                self._lanes[supervisor.name].retired = True
                raise DeviceLost(cause)

    def _working(self) -> list[_Lane]:
        return [lane for lane in self._lanes.values() if not lane.retired]

    def _is_done(self) -> bool:
        lanes = self._lanes.values()
        return not self._queue and not any(
            lane.busy or (lane.errands and not lane.retired) for lane in lanes
        )

    def _wait(self) -> None:
        last_staffed = time.monotonic()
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
                if self._working() or any(lane.busy for lane in self._lanes.values()):
                    last_staffed = time.monotonic()
                elif time.monotonic() - last_staffed >= self._patience:
                    raise self._error or BuildError(self._last_cause)
                self._changed.wait_for(self._is_done, 0.2)

    def _adopt(self, supervisor: Supervisor) -> None:
        if supervisor.name not in self._lanes:
            lane = self._lanes[supervisor.name] = _Lane(supervisor)
            self._threads.append(threading.Thread(target=self._serve, args=(lane,)))
            self._threads[-1].start()

    def _serve(self, lane: _Lane) -> None:
        supervisor = lane.supervisor

        def on_wait() -> None:
            self._progress.note(f"Waiting for another build to finish with {supervisor.name}")

        try:
            try:
                with supervisor.claim(on_wait, self._closing), supervisor:
                    self._work(lane)
            except DeviceLost as loss:
                self._retire(lane, str(loss))
        except Exception as error:  # raised again by the thread that waits
            self._error = self._error or error
        finally:
            with self._changed:
                lane.busy, lane.retired = False, True
                self._changed.notify_all()

    def _work(self, lane: _Lane) -> None:
        while job := self._take(lane):
            try:
                _persist(job, lane.supervisor)
            except DeviceLost:
                if not job.is_errand:
                    self._put_back(job)
                raise

    def _retire(self, lane: _Lane, cause: str) -> None:
        with self._changed:
            lane.retired, self._last_cause = True, cause
            self.retired.append(lane.supervisor)
        if self._patience or self.has_another(lane.supervisor):  # or the cause is the run's error
            self._progress.note(f"Retired {lane.supervisor.name}, and moved its work: {cause}")
        self._on_retirement(lane.supervisor)

    def _put_back(self, job: Job) -> None:
        with self._changed:
            self._queue.setdefault(job.problem, deque()).appendleft(job)
            self._changed.notify_all()

    def _take(self, lane: _Lane) -> Job | None:
        """Waits for a job. None when the pool closes."""
        with self._changed:
            lane.busy = False
            self._changed.notify_all()
            while not self._closing.is_set() and self._error is None:
                if job := lane.errands.popleft() if lane.errands else self._next_for(lane):
                    lane.busy = True
                    self._changed.notify_all()
                    return job
                self._changed.wait()
            return None

    def _next_for(self, lane: _Lane) -> Job | None:
        """Of its own problem; else of one that no device has set up; else it helps a busy one."""
        problem = lane.problem
        if problem is None or problem not in self._queue:
            taken = {other.problem for other in self._working()}
            served = {other.problem for other in self._working() if not other.busy}
            problem = next((p for p in self._queue if p not in taken), None) or next(
                (p for p in self._queue if p not in served), None
            )
        if problem is None:
            return None
        lane.problem, job = problem, self._queue[problem].popleft()
        if not self._queue[problem]:
            del self._queue[problem]
        return job
