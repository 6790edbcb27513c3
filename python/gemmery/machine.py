"""How much of this machine the build may use."""

import ctypes
import os
import re
import resource
from contextlib import suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
OWN_GROUPS = Path("/proc/self/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # no container, or "max"
        quota, period = map(int, (CGROUP / "cpu.max").read_text().split())
        cores = min(cores, max(quota // period, 1))
    return cores


def available_memory() -> int:
    """The bytes that this process may still allocate, within `ulimit -v` and `-d` too."""
    available = _shared_memory()
    for limit, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (cap := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            available = min(available, cap - 1024 * _figure(Path("/proc/self/status"), used))
    return max(available, 0)


def _shared_memory() -> int:
    """The bytes that are free on the machine and in each of this process's control groups."""
    available = 1024 * _figure(Path("/proc/meminfo"), "MemAvailable")
    for folder in _memory_groups():
        for limit, used in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with suppress(OSError, ValueError, IndexError):
                cap = int((folder / limit).read_text())
                available = min(available, cap - _figure(folder / "memory.stat", used))
    return available


def _memory_groups() -> list[Path]:
    """List this process's control groups and their parents, where a batch system may set limits."""
    folders = [CGROUP]
    with suppress(OSError):
        for version_1, name in re.findall(r"(?m)^\d+:(memory)?:/(.*)", OWN_GROUPS.read_text()):
            folders += [CGROUP / version_1 / each for each in (Path(name), *Path(name).parents)]
    return folders


def _figure(file: Path, name: str) -> int:
    return int(re.findall(rf"(?m)^{name}:?\s+(\d+)", file.read_text())[0])


def compiler_slots() -> int:
    """Allow one compiler for each core and each GB, several times what a shipped kernel needs."""
    return max(min(usable_cores(), _shared_memory() >> 30), 1)


def end_with_parent(parent: int, signal_number: int) -> None:
    """Have this process get a signal when the process that started it ends."""
    ctypes.CDLL(None).prctl(1, signal_number)  # PR_SET_PDEATHSIG
    if os.getppid() != parent:  # it ended before the request took effect
        os.kill(os.getpid(), signal_number)
