"""Times a release in this process, by the same code as a sweep's final round."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gemmery.archs import arch_named
from gemmery.bench.devices.discovery import device_for, open_device
from gemmery.bench.method import Inputs
from gemmery.bench.timer import Timed, interleave, screen
from gemmery.bench.workload import Workload
from gemmery.contracts.cases import Case
from gemmery.files import device_lock_folder, folder_lock
from gemmery.operations.gemm import GEMM
from gemmery.runtime.abi import Binary


class ReleaseBench:
    """For a release that is still in its build folder, beside the verifier."""

    def __init__(self, release: Path) -> None:
        manifest = json.loads((release / "manifest.json").read_bytes())
        self.arch_folder = release.resolve().parents[1]
        self.choices = manifest["choices"]
        self.binary = Binary(str(release.resolve() / manifest["library"]))
        verifier = self.arch_folder / "verifier.so"
        if manifest["arch"] != "cpu" and not verifier.exists():
            raise SystemExit(f"{release} must be in its build folder, which has the verifier")
        self.device = open_device(device_for(arch_named(manifest["arch"])), verifier)

    @contextmanager
    def workload(self, case: Case) -> Iterator[Workload]:
        lock = device_lock_folder(self.device.info.lock_key)
        with folder_lock(lock, lambda: print("Waiting for the device"), threading.Event()):
            workload = Workload(self.device, GEMM, case, Inputs())
            yield workload
            workload.free()


def verified(workload: Workload, binary: Binary, options: str = "") -> Timed:
    candidate = workload.plan(binary, options)
    screen(workload, candidate)
    return Timed.of(workload, candidate)


def microseconds(workload: Workload, raced: list[Timed]) -> list[float]:
    times = []
    for result in interleave(workload, raced):
        if result.latency_ms is None:
            raise SystemExit(f"{workload.case}: {result.detail}")
        times.append(result.latency_ms * 1e3)
    return times
