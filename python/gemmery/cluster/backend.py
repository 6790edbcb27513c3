"""The backend that compiles and measures on a Dask cluster."""

import functools
import shlex
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from gemmery.bench.pool import Pool
from gemmery.bench.supervisor import Supervisor
from gemmery.cluster import services
from gemmery.cluster.registry import NoWorker, Offer, WorkerRegistry
from gemmery.cluster.scheduler import POLL_SECONDS, Scheduler, WorkerGone
from gemmery.cluster.supervisors import AnyDeviceSupervisor, RemoteSupervisor, resource_for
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
_COMPILE_TRIES = 3  # so that a compile that kills its worker cannot kill them all


class Cluster:
    """A cluster before any kernels are selected. It connects on first use."""

    def __init__(self, address: str, progress: Progress) -> None:
        self._address, self._progress = address, progress

    @functools.cached_property
    def _scheduler(self) -> Scheduler:
        scheduler = Scheduler(self._address, threading.Event())
        scheduler.await_a_worker(self._progress)
        return scheduler

    def with_arch(self, settings: Settings) -> Settings:
        """Fill in the defaults of arch= and isa= from the workers, never from this machine."""
        if not settings.arch:
            has_gpus = self._scheduler.offering(_GPU)
            arch = self._most_common(_GPU, services.gpu_arch) if has_gpus else "cpu"
            self._progress.note(f"The cluster's workers give arch={arch}.")
            settings = replace(settings, arch=arch)
        if settings.arch == "cpu" and not settings.isa:
            resource = _CPU if self._scheduler.offering(_CPU) else _COMPILER
            settings = replace(settings, isa=self._most_common(resource, services.best_isa))
        return settings

    def _most_common(self, resource: str, query: Callable[[int], list[Offer[str]]]) -> str:
        return WorkerRegistry(self._scheduler, self._progress, resource, query).standard().item

    def capacity(self) -> int:
        """The most tasks that the workers can run at once."""
        amounts = (sum(self._scheduler.offering(r).values()) for r in (_COMPILER, _GPU, _CPU))
        return max(*amounts, 1)

    def backend(self, settings: Settings, selection: Selection, jobs: int) -> "ClusterBackend":
        return ClusterBackend(self._scheduler, settings, selection, self._progress, jobs)


class ClusterBackend:
    shares_files = False

    def __init__(
        self,
        scheduler: Scheduler,
        settings: Settings,
        selection: Selection,
        progress: Progress,
        jobs: int,
    ) -> None:
        self.stop = scheduler.stop
        self._scheduler, self._progress = scheduler, progress
        self._verifier, self._timeout = selection.verifier, settings.timeout
        self._in_flight = threading.Semaphore(jobs)
        self._compiling: Counter[str] = Counter()  # by worker
        self._slot_freed = threading.Condition()
        self._retired: list[Supervisor] = []
        self._claimed: Pool
        arch = selection.arch
        self._target = services.Target(uuid.uuid4().hex, arch, settings.debug)
        self._compilers = WorkerRegistry(
            scheduler, progress, _COMPILER, services.compiler, self._target
        )
        self._remote_devices = WorkerRegistry(
            scheduler,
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
            self._scheduler.pause()
        return Compiled(f"error: {_COMPILE_TRIES} workers in a row died while compiling it")

    def _try_compiling(self, request: CompileRequest) -> Compiled | None:
        identity = self._compilers.standard().identity
        with self._in_flight, self._free_compiler() as worker:
            compiled: Compiled | None = self._scheduler.start(
                [worker], _COMPILER, services.compile_request, self._target, identity, request
            ).take()
        return compiled

    @contextmanager
    def _free_compiler(self) -> Iterator[str]:
        """Reserve a slot on one worker. Given several, Dask would retry a crash on each."""
        while True:
            workers = [worker for worker, _ in self._compilers.await_admitted()]
            slots = self._scheduler.offering(_COMPILER)
            with self._slot_freed:
                free = {
                    worker: slots.get(worker, 0) - self._compiling[worker] for worker in workers
                }
                worker = max(free, key=free.__getitem__)
                if free[worker] > 0:
                    self._compiling[worker] += 1
                    break
                self._slot_freed.wait(POLL_SECONDS)
            self._scheduler.check()
        try:
            yield worker
        finally:
            with self._slot_freed:
                self._compiling[worker] -= 1
                self._slot_freed.notify()

    def system_changes(self, dependencies: Dependencies) -> list[str]:
        """List changed system files, or none if any worker still has them all unchanged."""
        changes = ["the workers' system headers"]
        for worker, _ in self._compilers.await_admitted():
            with suppress(WorkerGone):
                changes = self._scheduler.start([worker], None, system_changes, dependencies).take()
            if not changes:
                break
        return changes

    def _remote_device(self) -> services.RemoteDevice:
        try:
            return self._remote_devices.standard().item
        except NoWorker as error:
            raise DeviceError(str(error)) from None

    def device(self) -> DeviceInfo:
        return self._remote_device().device

    def baselines(self) -> Mapping[str, str]:
        return self._remote_device().baselines

    def warm_up(self, modules: Sequence[str]) -> None:
        """The workers start when a session does."""

    def pool(self) -> Pool:
        retired = {supervisor.name for supervisor in self._retired}

        def supervisors() -> list[Supervisor]:
            self._scheduler.check()
            found = (
                RemoteSupervisor(
                    remote.device,
                    self._verifier,
                    self._timeout,
                    self._scheduler,
                    worker,
                    self._in_flight,
                )
                for worker, remote in self._remote_devices.admitted()
            )
            return [supervisor for supervisor in found if supervisor.name not in retired]

        pool = Pool(supervisors, self._progress, self.stop, self._scheduler.grace_seconds)
        self._retired = pool.retired
        return pool

    def supervisor(self, device: DeviceInfo) -> Supervisor:
        return AnyDeviceSupervisor(
            device, self._verifier, self._timeout, self.stop, lambda: self._claimed
        )

    @contextmanager
    def claim(self, device: DeviceInfo) -> Iterator[None]:
        with self.pool() as self._claimed:
            yield
