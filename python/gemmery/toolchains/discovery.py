"""The compiler for an arch."""

from collections.abc import Sequence

from gemmery.archs import Arch
from gemmery.errors import BuildError
from gemmery.toolchains.hip import hip_toolchain
from gemmery.toolchains.host import host_toolchain
from gemmery.toolchains.nvcc import nvcc_toolchain
from gemmery.toolchains.toolchain import Toolchain

_BY_KIND = {"cpu": host_toolchain, "nvidia": nvcc_toolchain, "amd": hip_toolchain}


def toolchain_for(arch: Arch, extra_flags: Sequence[str] = (), debug: bool = False) -> Toolchain:
    if native := [flag for flag in extra_flags if flag.endswith("=native")]:
        raise BuildError(f"flags={native[0]} would differ between machines; use arch= or isa=")
    return _BY_KIND[arch.kind](arch, extra_flags, debug)
