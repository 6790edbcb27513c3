"""Finds the toolchain for an arch."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gemmery.archs import Arch
from gemmery.errors import BuildError
from gemmery.toolchains.dependencies import HEADER_PATHS
from gemmery.toolchains.hip import hip_toolchain
from gemmery.toolchains.host import host_toolchain
from gemmery.toolchains.inputs import FLAG_VARIABLES, first_bytes
from gemmery.toolchains.nvcc import nvcc_toolchain
from gemmery.toolchains.toolchain import Toolchain, find_program, program_output

_BY_KIND = {"cpu": host_toolchain, "nvidia": nvcc_toolchain, "amd": hip_toolchain}
_VARIABLES = (
    *HEADER_PATHS, *FLAG_VARIABLES, "LIBRARY_PATH", "LD_RUN_PATH", "LDEMULATION", "GNUTARGET",
    "COMPILER_PATH", "GCC_EXEC_PREFIX", "SOURCE_DATE_EPOCH", "CLANG_NO_DEFAULT_CONFIG",
    "NVCC_CCBIN", "HIP_PATH", "HIP_CLANG_PATH", "HIP_DEVICE_LIB_PATH", "DEVICE_LIB_PATH",
)  # fmt: skip


def toolchain_for(arch: Arch, debug: bool = False) -> Toolchain:
    toolchain = _BY_KIND[arch.kind](arch, debug)
    variables = (f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ)
    return replace(toolchain, variables=(*variables, *_programs(toolchain)))


def _programs(toolchain: Toolchain) -> Iterator[str]:
    """Identify the assembler and linker by their versions, and wrapper scripts by their hashes."""
    programs, driver = [toolchain.compiler, toolchain.linker], toolchain.linker
    for name in ("as", "ld"):
        with suppress(BuildError, OSError):
            # A wrapper script may not support -print-prog-name.
            own = (
                name
                if _is_script(driver)
                else program_output(driver, f"-print-prog-name={name}").strip()
            )
            if found := find_program(own):
                programs.append(found)
                yield program_output(found, "--version").partition("\n")[0]
    for script in filter(_is_script, dict.fromkeys(programs)):  # a script may add flags
        yield f"script {hashlib.sha256(Path(script).read_bytes()).hexdigest()[:16]}"


def _is_script(program: str) -> bool:
    return first_bytes(Path(program)).startswith(b"#!")
