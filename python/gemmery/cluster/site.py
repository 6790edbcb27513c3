"""A Dask cluster as the place where a build compiles and measures."""

import functools
import shlex
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace

from gemmery.bench.pool import Pool
from gemmery.bench.supervisor import Supervisor
from gemmery.cluster import services
from gemmery.cluster.link import POLL_SECONDS, Link, WorkerGone
from gemmery.cluster.roster import NoWorker, Offer, Roster
from gemmery.cluster.supervisors import RemoteSupervisor, RoamingSupervisor, resource_for
from gemmery.cluster.version import Refused
from gemmery.contracts.device import DeviceInfo
from gemmery.pipeline.selection import Selection
from gemmery.pipeline.settings import Settings
from gemmery.progress import Progress
from gemmery.runtime import DeviceError
from gemmery.toolchains.dependencies import Dependencies, system_changes
from gemmery.toolchains.scratch import Compiled
from gemmery.toolchains.toolchain import CompileRequest, Toolchain

_COMPILER, _GPU, _CPU = "compiler", resource_for("nvidia"), resource_for("cpu")
_COMPILE_TRIES = 3  # a compile that takes its worker down must not go on to take them all


class Cluster:
    """What can be known before there is a selection. It connects when it first has to."""

    def __init__(self, address: str, progress: Progress) -> None:
        self._address, self._progress = address, progress

    @functools.cached_property
    def _link(self) -> Link:
        link = Link(self._address, threading.Event())
        link.await_a_worker(self._progress)
        return link

    def with_arch(self, settings: Settings) -> Settings:
        """The defaults of arch= and isa= come from the workers, never from this machine."""
        if not settings.arch:
            arch = self._commonest(_GPU, services.gpu_arch) if self._link.offering(_GPU) else "cpu"
            self._progress.note(f"The cluster's workers give arch={arch}.")
            settings = replace(settings, arch=arch)
        if settings.arch == "cpu" and not settings.isa:
            resource = _CPU if self._link.offering(_CPU) else _COMPILER
            settings = replace(settings, isa=self._commonest(resource, services.best_isa))
        return settings

    def _commonest(self, resource: str, question: Callable[[int], list[Offer[str]]]) -> str:
        return Roster(self._link, self._progress, resource, question).standard().item

    def capacity(self) -> int:
        """The most tasks that the workers can run at once."""
        amounts = (sum(self._link.offering(r).values()) for r in (_COMPILER, _GPU, _CPU))
        return max(*amounts, 1)

    def site(self, settings: Settings, selection: Selection, jobs: int) -> "ClusterSite":
        return ClusterSite(self._link, settings, selection, self._progress, jobs)


class ClusterSite:
    shares_files = False

    def __init__(
        self, link: Link, settings: Settings, selection: Selection, progress: Progress, jobs: int
    ) -> None:
        self.stop = link.stop
        self._link, self._progress = link, progress
        self._verifier, self._timeout = selection.verifier, settings.timeout
        self._in_flight = threading.Semaphore(jobs)
        self._compiling: Counter[str] = Counter()  # by worker
        self._slot_freed = threading.Condition()
        self._retired: list[Supervisor] = []
        arch = selection.arch
        self._target = services.Target(uuid.uuid4().hex, arch, settings.debug)
        self._compilers = Roster(link, progress, _COMPILER, services.compiler, self._target)
        self._seats = Roster(
            link,
            progress,
            resource_for(arch.kind),
            services.devices,
            arch,
            selection.operations,
        )

    def toolchain(self) -> Toolchain:
        return self._compilers.standard().item

    def compile(self, request: CompileRequest) -> Compiled:
        self._progress.command("\n".join(map(shlex.join, request.commands)))
        tries = 0
        while tries < _COMPILE_TRIES:
            try:
                if compiled := self._try_compiling(request):
                    return compiled
                self._progress.note_once("Waiting for another build to finish timing on a worker")
            except WorkerGone:
                tries += 1
            except Refused:
                self._compilers.ask_again()
            self._link.pause()
        return Compiled(f"error: {_COMPILE_TRIES} workers in a row died while compiling it")

    def _try_compiling(self, request: CompileRequest) -> Compiled | None:
        identity = self._compilers.standard().identity
        with self._in_flight, self._free_compiler() as worker:
            compiled: Compiled | None = self._link.start(
                [worker], _COMPILER, services.compile_request, self._target, identity, request
            ).take()
        return compiled

    @contextmanager
    def _free_compiler(self) -> Iterator[str]:
        """A task names one worker. Given several, Dask would by itself try it on each in turn."""
        while True:
            workers = [worker for worker, _ in self._compilers.await_admitted()]
            slots = self._link.offering(_COMPILER)
            with self._slot_freed:
                free = {
                    worker: slots.get(worker, 0) - self._compiling[worker] for worker in workers
                }
                worker = max(free, key=free.__getitem__)
                if free[worker] > 0:
                    self._compiling[worker] += 1
                    break
                self._slot_freed.wait(POLL_SECONDS)
            self._link.check()
        try:
            yield worker
        finally:
            with self._slot_freed:
                self._compiling[worker] -= 1
                self._slot_freed.notify()

    def system_changes(self, dependencies: Dependencies) -> list[str]:
        """None, if any one worker has those files as they were. It may be the one that compiled."""
        changes = ["the workers' system headers"]
        for worker, _ in self._compilers.await_admitted():
            with suppress(WorkerGone):
                changes = self._link.start([worker], None, system_changes, dependencies).take()
            if not changes:
                break
        return changes

    def _seat(self) -> services.Seat:
        try:
            return self._seats.standard().item
        except NoWorker as error:
            raise DeviceError(str(error)) from None

    def device(self) -> DeviceInfo:
        return self._seat().device

    def baselines(self) -> Mapping[str, str]:
        return self._seat().baselines

    def pool(self) -> Pool:
        shunned = {supervisor.name for supervisor in self._retired}

        def supervisors() -> list[Supervisor]:
            self._link.check()
            found = (
                RemoteSupervisor(
                    seat.device, self._verifier, self._timeout, self._link, worker, self._in_flight
                )
                for worker, seat in self._seats.admitted()
            )
            return [supervisor for supervisor in found if supervisor.name not in shunned]

        pool = Pool(supervisors, self._progress, self.stop, self._link.patience)
        self._retired = pool.retired
        return pool

    def supervisor(self, device: DeviceInfo) -> Supervisor:
        return RoamingSupervisor(device, self._verifier, self._timeout, self.stop, self.pool)

    def claim(self, device: DeviceInfo) -> AbstractContextManager[None]:
        return nullcontext()  # that supervisor claims for itself
