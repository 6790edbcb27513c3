"""Makes a test project's cpu appear as several devices, which log what runs on them.

CUDA_VISIBLE_DEVICES lists them. An id's first letter is the model, and a word in it is a fault.
With a seed other than 0 they only pretend to run kernels, which saves each worker over a second.
"""

import os
import time
from collections import namedtuple

Event = namedtuple("Event", "device what problem libraries")

_DISCOVERY = """

import os
from dataclasses import replace


def device_for(arch, ordinal=0):
    visible = list(filter(None, os.environ["CUDA_VISIBLE_DEVICES"].split(",")))
    if ordinal >= len(visible):
        raise DeviceError(f"there is no GPU {ordinal}; {len(visible)} are visible")
    name = visible[ordinal]
    if "unfit" in name:
        raise DeviceError(f"{name} cannot run {arch.name}")
    small = replace(describe_cpu(), cache_bytes=1 << 16)
    return replace(small, model=f"Model {name[0]}", lock_key=name, ordinal=ordinal)
"""

_WORKER = """

import time
from gemmery.runtime import DeviceError


def _log(what, problem="-", libraries=()):
    name = os.environ["CUDA_VISIBLE_DEVICES"]
    with open(LOG, "a") as log:
        log.write("|".join([name, what, problem, *map(str, libraries)]) + "\\n")
    return name


def _await(marks):
    while not all(mark in open(LOG).read() for mark in marks):
        time.sleep(0.02)


_Plain = Bench


class Bench(_Plain):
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
        if "crashing" in name or ("tiring" in name and f"{name}|final" in open(LOG).read()):
            os.abort()
        if "corrupting" in name:
            return Measurement(Status.WRONG, "a flipped bit"), True
        if "stalling" in name:
            time.sleep(600)
        _await(os.environ.get("AWAIT_IN_SCREEN", "").split())
        if self.pretending:
            if candidate.library.stem == os.environ.get("CRASHING_KERNEL"):
                os.abort()
            return Measurement(Status.OK, latency_ms=1.0), True
        return super().screen(candidate)

    def final_round(self, finalists, with_baseline):
        contenders = [finalist.library for finalist in finalists] + ["baseline"] * with_baseline
        if "tiring" in _log("final", self.sizes, contenders):
            os.abort()
        _await(os.environ.get("AWAIT_IN_FINAL", "").split())
        if self.pretending:
            return [Measurement(Status.OK, latency_ms=1.0)] * len(contenders)
        return super().final_round(finalists, with_baseline)


"""

_OWN_OPERATION = """

import dataclasses


class Own(type(GEMM)):
    def flops(self, case):
        return 1


FAMILY = dataclasses.replace(FAMILY, operation=Own())
"""


def append(project, name, text):
    with (project.folder / name).open("a") as file:
        file.write(text)


def install(project):
    """The faulty family also gets an operation of its own, which no worker can import."""
    bench = "python/gemmery/bench"
    append(project, f"{bench}/devices/discovery.py", _DISCOVERY)
    append(project, f"{bench}/placement.py", 'VISIBILITY["cpu"] = VISIBILITY["nvidia"]\n')
    append(project, f"{bench}/worker.py", f"{_WORKER}LOG = {os.fspath(log_of(project))!r}\n")
    append(project, "kernels/faulty/family.py", _OWN_OPERATION)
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
