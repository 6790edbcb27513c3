"""The instruction sets that this machine's processor can run."""

import ctypes
import functools
import platform
import re
from pathlib import Path

# Each level's additions, as /proc/cpuinfo spells them.
_X86_LEVELS = {
    "x86-64": "",
    "x86-64-v3": "avx avx2 bmi1 bmi2 f16c fma abm movbe",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
    "x86-64-v4-bf16": "avx512_bf16",
    "x86-64-v4-amx": "amx_tile amx_bf16",
}
INSTRUCTION_SETS = (*_X86_LEVELS, "armv8-a")
# Linux lets a process use AMX once it has called arch_prctl(ARCH_REQ_XCOMP_PERM, XTILEDATA).
_REQUEST_AMX = (158, 0x1023, 18)


@functools.cache
def cpu_field(name: str) -> str:
    found = re.search(rf"^{name}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else ""


def supported_instruction_sets() -> list[str]:
    """The instruction sets that this processor supports, from the oldest to the newest."""
    if platform.machine() == "aarch64":
        return ["armv8-a"]
    flags = set(cpu_field("flags").split())
    supported = []
    for level, additions in _X86_LEVELS.items():
        if not flags.issuperset(additions.split()):
            break
        if level.endswith("amx") and ctypes.CDLL(None).syscall(*_REQUEST_AMX):
            break
        supported.append(level)
    return supported
