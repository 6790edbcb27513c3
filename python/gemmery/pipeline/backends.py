"""Backends, which run compilers and kernels. The default is this machine."""

import functools
import importlib
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from gemmery.bench.placement import model_and_driver, named_devices, visible_devices
from gemmery.bench.pool import Pool
from gemmery.bench.supervisor import Supervisor
from gemmery.bench.worker_process import EarlyWorker, WorkerProcess
from gemmery.contracts.device import DeviceInfo
from gemmery.contracts.operation import Operation
from gemmery.operations.pytorch import pytorch_name
from gemmery.pipeline.selection import Selection
from gemmery.pipeline.settings import Settings
from gemmery.progress import Progress
from gemmery.toolchains.dependencies import Dependencies, system_changes
from gemmery.toolchains.discovery import toolchain_for
from gemmery.toolchains.local_compiler import LocalCompiler
from gemmery.toolchains.scratch import Compiled
from gemmery.toolchains.toolchain import CompileRequest, Toolchain


class Backend(Protocol):
    stop: threading.Event
    shares_files: bool  # whether its compilers can read this machine's folders in place

    def toolchain(self) -> Toolchain: ...

    def compile(self, request: CompileRequest) -> Compiled: ...

    def system_changes(self, dependencies: Dependencies) -> list[str]:
        """List the system files among the dependencies that have changed for the compilers."""

    def device(self) -> DeviceInfo:
        """Describe a device that runs the arch, or raise DeviceError."""

    def baselines(self) -> Mapping[str, str]:
        """Name each operation's vendor library, as installed beside the devices."""

    def warm_up(self, modules: Sequence[str]) -> None:
        """Start a worker and import these modules, in the background."""

    def pool(self) -> Pool:
        """Make a pool of all the devices."""

    def supervisor(self, device: DeviceInfo) -> Supervisor:
        """Make a supervisor for calls outside the pool. Use it under `claim`."""

    def claim(self, device: DeviceInfo) -> AbstractContextManager[None]: ...


def baseline_names(operations: Iterable[Operation], kind: str) -> dict[str, str]:
    baselines = {operation.name: operation.baselines.get(kind) for operation in operations}
    return {name: baseline.name() if baseline else "" for name, baseline in baselines.items()}


class LocalBackend:
    shares_files = True

    def __init__(self, settings: Settings, selection: Selection, progress: Progress) -> None:
        self.stop = threading.Event()
        self._settings, self._selection, self._progress = settings, selection, progress
        self._compiler = LocalCompiler(progress, self.stop)
        self._retired: list[Supervisor] = []
        self._early: EarlyWorker | None = None

    def toolchain(self) -> Toolchain:
        return toolchain_for(self._selection.arch, self._settings.debug)

    def compile(self, request: CompileRequest) -> Compiled:
        return self._compiler(request)

    def system_changes(self, dependencies: Dependencies) -> list[str]:
        return system_changes(dependencies)

    @functools.cached_property
    def _devices(self) -> list[DeviceInfo]:
        if self._settings.named_devices:
            return named_devices(self._selection.arch, self._settings.named_devices)
        first, *others = visible_devices(self._selection.arch)
        devices = [first]
        for other in others:
            if model_and_driver(other) == model_and_driver(first):
                devices.append(other)
            else:
                self._progress.note(
                    f"Leaving out device {other.ordinal} ({other.model}), since times on it cannot "
                    f"be ranked with those on device {first.ordinal} ({first.model}); see devices="
                )
        return devices

    def device(self) -> DeviceInfo:
        retired = [supervisor.device for supervisor in self._retired]
        return min(self._devices, key=lambda device: device in retired)

    def baselines(self) -> Mapping[str, str]:
        return baseline_names(self._selection.operations, self.device().kind)

    def warm_up(self, modules: Sequence[str]) -> None:
        device = self._devices[0]
        baselines = (each.baselines.get(device.kind) for each in self._selection.operations)
        races_pytorch = any(each and each.name is pytorch_name for each in baselines)
        imports = [functools.partial(importlib.import_module, "torch")] if races_pytorch else []
        warm_ups = [
            baseline.warm_up(route.case)
            for route in self._selection.routing.routes
            if (baseline := route.operation.baselines.get(device.kind)) and baseline.warm_up
        ]
        self._early = EarlyWorker(device, modules, [*imports, *warm_ups])

    def pool(self) -> Pool:
        first, *others = self._devices
        started = self._early.take() if self._early else None
        supervisors = [self.supervisor(first, started), *map(self.supervisor, others)]
        pool = Pool(lambda: supervisors, self._progress, self.stop)
        self._retired = pool.retired
        return pool

    def supervisor(self, device: DeviceInfo, started: WorkerProcess | None = None) -> Supervisor:
        verifier, timeout = self._selection.verifier, self._settings.timeout
        return Supervisor(device, verifier, timeout, self.stop, started)

    def claim(self, device: DeviceInfo) -> AbstractContextManager[None]:
        supervisor = self.supervisor(device)
        message = f"Waiting for another build to finish with {supervisor.name}"
        return supervisor.claim(lambda: self._progress.note(message), self.stop)
