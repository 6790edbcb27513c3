"""The compiler for an arch."""

from collections.abc import Sequence

from gemmery.archs import Arch
from gemmery.errors import BuildError
from gemmery.toolchains.host import host_toolchain
from gemmery.toolchains.nvcc import nvcc_toolchain
from gemmery.toolchains.toolchain import Toolchain

_BY_KIND = {"cpu": host_toolchain, "nvidia": nvcc_toolchain}


def toolchain_for(arch: Arch, extra_flags: Sequence[str] = (), debug: bool = False) -> Toolchain:
    if arch.kind not in _BY_KIND:
        raise BuildError(f"Gemmery has no toolchain for {arch.name}")
    if native := [flag for flag in extra_flags if flag.endswith("=native")]:
        raise BuildError(f"flags={native[0]} would differ between machines; use arch= or isa=")
    return _BY_KIND[arch.kind](arch, extra_flags, debug)
