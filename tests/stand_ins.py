"""Devices for GEMMERY_DEVICES to name.

`listed_device` makes the cpu appear as several, which log what runs on them. CUDA_VISIBLE_DEVICES
lists them. An id's first letter is the model, and a word in it is a fault. With a seed other than 0
they only pretend to run kernels, which saves each worker over a second.
"""

import os
import time
from collections import namedtuple
from dataclasses import replace
from pathlib import Path

from gemmery.archs import arch_named
from gemmery.bench import parallel_checks
from gemmery.bench.devices.discovery import real_device
from gemmery.bench.worker import Bench
from gemmery.contracts.method import Method
from gemmery.operations.gemm.baselines import host
from gemmery.results.measurement import Measurement, Status
from gemmery.runtime import DeviceError

Event = namedtuple("Event", "device what problem libraries")

_OWN_OPERATION = """

import dataclasses


class Own(type(GEMM)):
    def flops(self, case):
        return 1


FAMILY = dataclasses.replace(FAMILY, operation=Own())
"""


def quick_device(arch, ordinal):
    """No test depends on a time, so little is spent on taking them, but on a real GPU."""
    device = real_device(arch, ordinal)
    if device.kind == "cpu":
        method = Method(1, 0.0005, 0, 3, 0.0005, 0, 2)
        return replace(device, method=method, cache_bytes=1 << 16, bench="stand_ins:QuickBench")
    return replace(device, method=Method(0, 0, 0, 3, 0, 0, 2)) if device.kind == "amd" else device


def shared_device(arch, ordinal):
    """The cpu, with several workers for its trials however quick they are."""
    parallel_checks._SECONDS_WORTH_MORE_WORKERS = 0
    parallel_checks._MEMORY_FOR_A_WORKER = 1
    return replace(quick_device(arch, ordinal), most_workers=3, bench="stand_ins:SharedBench")


def untried_device(arch, ordinal):
    """For releases that tests only call. Other tests put the same kernels through the trials."""
    return replace(quick_device(arch, ordinal), bench="stand_ins:UntriedBench")


def modelled_hopper(arch, ordinal):
    """The model's memory is the host's, so the cpu holds the operands, between guard pages."""
    return quick_device(arch_named("cpu"), ordinal)


def no_device(arch, ordinal):
    raise DeviceError(f"this processor cannot run {arch.isa}")


def listed_device(arch, ordinal):
    visible = list(filter(None, os.environ["CUDA_VISIBLE_DEVICES"].split(",")))
    if ordinal >= len(visible):
        raise DeviceError(f"there is no GPU {ordinal}; {len(visible)} are visible")
    name = visible[ordinal]
    if "unfit" in name:
        raise DeviceError(f"{name} cannot run {arch.name}")
    return replace(
        quick_device(arch, 0),
        model=f"Model {name[0]}",
        lock_key=name,
        ordinal=ordinal,
        visibility=("CUDA_VISIBLE_DEVICES",),
        bench="stand_ins:LoggingBench",
    )


def _log_path():
    return Path(os.environ["GEMMERY_LOCKS"]).with_name("devices.log")  # in the project's folder


def _logged():
    return _log_path().read_text()


def _log(what, problem="-", libraries=()):
    name = os.environ["CUDA_VISIBLE_DEVICES"]
    with _log_path().open("a") as log:
        log.write("|".join([name, what, problem, *map(str, libraries)]) + "\n")
    return name


def _await(variable):
    while not all(mark in _logged() for mark in os.environ.get(variable, "").split()):
        time.sleep(0.02)


class QuickBench(Bench):
    """Its GEMM baseline is NumPy alone, which saves each worker the import of PyTorch."""

    def __init__(self, *arguments):
        host.pytorch_name = str
        super().__init__(*arguments)


class UntriedBench(QuickBench):
    def run_trials(self, operation, scope, candidates):
        return [Measurement(Status.OK)] * len(candidates)


class SharedBench(QuickBench):
    """It logs each scope's start and end. The first worker waits in its fourth for another."""

    def run_trials(self, operation, scope, candidates):
        def log(what):
            with _log_path().open("a") as file:
                file.write(f"{os.getpid()}|{what}|{scope}\n")

        log("start")
        if scope.case and not scope.is_timed and _logged().count("|end|") > 2:
            wait_for(lambda: len({line.split("|")[0] for line in _logged().splitlines()}) > 1)
        verdicts = super().run_trials(operation, scope, candidates)
        log("end")
        return verdicts


class LoggingBench(QuickBench):
    pretending = False

    def __init__(self, info, *others):
        name = _log("open")
        assert (name, info.ordinal) == (info.lock_key, 0), "it is not pinned"
        if "dead" in name:
            raise DeviceError("it has fallen off the bus")
        super().__init__(info, *others)

    def prepare(self, operation, case, inputs):
        self.sizes = case.sizes
        self.pretending = inputs.seed or "stalling" in self.device.info.lock_key
        return None if self.pretending else super().prepare(operation, case, inputs)

    def screen(self, candidate):
        name = _log("screen", self.sizes, [candidate.library])
        if "crashing" in name or ("tiring" in name and f"{name}|final" in _logged()):
            os.abort()
        if "corrupting" in name:
            return Measurement(Status.WRONG, "a flipped bit")
        if "stalling" in name:
            time.sleep(600)
        _await("AWAIT_IN_SCREEN")
        if self.pretending:
            if candidate.library.stem == os.environ.get("CRASHING_KERNEL"):
                os.abort()
            return Measurement(Status.OK, latency_ms=1.0)
        return super().screen(candidate)

    def final_round(self, finalists, with_baseline):
        raced = [finalist.library for finalist in finalists] + ["baseline"] * with_baseline
        if "tiring" in _log("final", self.sizes, raced):
            os.abort()
        _await("AWAIT_IN_FINAL")
        if self.pretending:
            return [Measurement(Status.OK, latency_ms=1.0)] * len(raced)
        return super().final_round(finalists, with_baseline)

    def run_trials(self, operation, scope, candidates):
        if self.pretending:
            return [Measurement(Status.OK)] * len(candidates)
        return super().run_trials(operation, scope, candidates)


def install(project):
    """The faulty family also gets an operation of its own, which no worker can import."""
    project.devices = "stand_ins:listed_device"
    project.append("kernels/faulty/family.py", _OWN_OPERATION)
    log_of(project).touch()


def log_of(project):
    return project.folder / "devices.log"


def events(project, what=None):
    lines = (line.split("|") for line in log_of(project).read_text().splitlines())
    return [Event(*parts[:3], parts[3:]) for parts in lines if what in (None, parts[1])]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found
