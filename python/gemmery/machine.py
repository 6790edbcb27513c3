"""How much of this machine the build may use."""

import os
import re
from contextlib import suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # no container, or "max"
        quota, period = map(int, (CGROUP / "cpu.max").read_text().split())
        cores = min(cores, max(quota // period, 1))
    return cores


def available_memory() -> int:
    kilobytes = re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[0]
    available = int(kilobytes) * 1024
    with suppress(OSError, ValueError):
        limit = int((CGROUP / "memory.max").read_text())
        used = re.findall(r"^anon (\d+)", (CGROUP / "memory.stat").read_text(), re.MULTILINE)[0]
        available = min(available, limit - int(used))
    return available


def compiler_slots() -> int:
    """One for each core, and for each GB of memory: several times what a shipped kernel needs."""
    return max(min(usable_cores(), available_memory() >> 30), 1)
