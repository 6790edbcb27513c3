"""The architectures that a sweep can be built for."""

from dataclasses import dataclass, replace

from gemmery.errors import InputError, unknown
from gemmery.runtime import processor


@dataclass(frozen=True)
class Arch:
    name: str
    kind: str  # nvidia, amd or cpu
    isa: str = ""  # the cpu's resolved instruction set
    capabilities: range = range(0)  # the NVIDIA GPUs that run it, as in 90 for 9.0


_NEWER = 1000  # a library with PTX runs on every later GPU
ARCHS = {
    arch.name: arch
    for arch in (
        Arch("sm_90a", "nvidia", capabilities=range(90, 91)),
        *(Arch(f"sm_{n}", "nvidia", capabilities=range(n, _NEWER)) for n in (80, 86, 89, 100, 120)),
        *(Arch(name, "amd") for name in ("gfx90a", "gfx942", "gfx950")),
        Arch("cpu", "cpu"),
    )
}
KINDS = tuple(dict.fromkeys(arch.kind for arch in ARCHS.values()))


def arch_named(name: str, isa: str = "") -> Arch:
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
