"""The architectures that a sweep can be built for."""

import re
from dataclasses import dataclass, replace

from gemmery.errors import InputError, unknown
from gemmery.runtime import processor


@dataclass(frozen=True)
class Arch:
    name: str
    kind: str  # nvidia, amd or cpu
    isa: str = ""  # the cpu's resolved instruction set
    capabilities: range = range(0)  # the NVIDIA GPUs that run it, as in 90 for 9.0
    shared_bytes: int = 0  # the most shared memory for one block
    fp8: str = ""  # the encoding that its matrix instruction takes: ocp or fnuz
    chiplets: int = 1
    usual_sms: int = 1  # of its commonest GPU, for code that needs the count at compile time


_NEWER = 1000  # a library with PTX runs on every later GPU
ARCHS = {
    arch.name: arch
    for arch in (
        Arch("sm_90a", "nvidia", "", range(90, 91), 227 << 10, "ocp", usual_sms=132),
        Arch("sm_80", "nvidia", "", range(80, _NEWER), 163 << 10, usual_sms=108),
        Arch("sm_86", "nvidia", "", range(86, _NEWER), 99 << 10, usual_sms=84),
        Arch("sm_89", "nvidia", "", range(89, _NEWER), 99 << 10, "ocp", usual_sms=128),
        Arch("sm_100", "nvidia", "", range(100, _NEWER), 227 << 10, "ocp", usual_sms=148),
        Arch("sm_120", "nvidia", "", range(120, _NEWER), 99 << 10, "ocp", usual_sms=170),
        Arch("gfx90a", "amd", shared_bytes=64 << 10, usual_sms=104),
        Arch("gfx942", "amd", shared_bytes=64 << 10, fp8="fnuz", chiplets=8, usual_sms=304),
        Arch("gfx950", "amd", shared_bytes=160 << 10, fp8="ocp", chiplets=8, usual_sms=256),
        Arch("cpu", "cpu"),
    )
}
KINDS = tuple(dict.fromkeys(arch.kind for arch in ARCHS.values()))


def arch_named(name: str, isa: str = "") -> Arch:
    if re.fullmatch(r"gfx1[0-2]\w\w", name):
        raise InputError(f"arch={name} has WMMA and no MFMA, and Gemmery has no kernels for that")
    if name not in ARCHS:
        raise InputError(unknown("arch", name, ARCHS))
    if name != "cpu":
        if isa:
            raise InputError(f"isa= applies to arch=cpu, not to {name}")
        return ARCHS[name]
    if isa and isa not in processor.INSTRUCTION_SETS:
        raise InputError(unknown("isa", isa, processor.INSTRUCTION_SETS))
    return replace(ARCHS[name], isa=isa or processor.supported_instruction_sets()[-1])


def best_arch_for(capability: int) -> Arch | None:
    able = [arch for arch in ARCHS.values() if capability in arch.capabilities]
    return max(able, key=lambda arch: arch.capabilities.start, default=None)
