"""The toolchain for the CPU, which is the host's C++ compiler."""

import os
import re

from gemmery.archs import Arch
from gemmery.errors import BuildError
from gemmery.toolchains.toolchain import ASSEMBLER_RULE, Toolchain, find_program, program_output

# The GEMMERY_CPU_LEVEL and the flags of each instruction set above the baseline.
_X86_TARGETS = {
    "x86-64-v3": (3, "-march=x86-64-v3"),
    "x86-64-v4": (4, "-march=x86-64-v4"),
    "x86-64-v4-bf16": (5, "-march=x86-64-v4 -mavx512bf16"),
    "x86-64-v4-amx": (6, "-march=x86-64-v4 -mavx512bf16 -mamx-tile -mamx-bf16"),
}


def reproducible_link_flags(debug: bool) -> tuple[str, ...]:
    """Leave out the build id and the symbol table, so that equal code gives equal bytes."""
    return ("-Wl,--build-id=none",) if debug else ("-Wl,--build-id=none", "-Wl,-s")


def find_host_compiler() -> tuple[str, str]:
    """Return the compiler's path and its identity."""
    named = os.environ.get("CXX")
    compiler = find_program(named) if named else find_program("g++", "c++", "clang++")
    if compiler is None:
        missing = f"CXX={named} is not a program" if named else "no C++ compiler is on PATH"
        raise BuildError(f"{missing}; install g++ 11 or later, or set CXX")
    return compiler, compiler_identity(compiler)


def compiler_identity(compiler: str) -> str:
    # `-v` rather than `--version`, which starts with whatever name the compiler was called by.
    answer = program_output(compiler, "-v")
    lines = [re.search(p, answer, re.MULTILINE) for p in (r"^.*\bversion \d.*", r"^Target: .*")]
    return ", ".join(line[0].strip() for line in lines if line)


def assembler_listing(identity: str) -> tuple[str, ...]:
    """Return the flags that make GNU as list the files it reads. clang's assembler has none."""
    return ("-Xassembler", f"--MD={ASSEMBLER_RULE}") if identity.startswith("gcc ") else ()


def _sanitizer_flags(compiler: str, identity: str) -> tuple[str, ...]:
    """Return the flags that link a sanitizer's shared runtime, which gcc does unasked."""
    if "clang version" not in identity:
        return ()
    folder = program_output(compiler, "-print-runtime-dir").strip()
    return "-shared-libsan", f"-Wl,-rpath,{folder}"


def host_toolchain(arch: Arch, debug: bool) -> Toolchain:
    compiler, identity = find_host_compiler()
    if "Target: " in identity and ("Target: x86_64" in identity) != arch.isa.startswith("x86-64"):
        raise BuildError(f"{compiler} ({identity}) cannot build for isa={arch.isa}; set CXX")
    level, machine = _X86_TARGETS.get(arch.isa, (1, f"-march={arch.isa}"))
    portable = (
        "-std=c++17", "-O3", "-fPIC", "-fopenmp", "-ffp-contract=fast", "-fno-exceptions",
        "-fvisibility=hidden", f"-DGEMMERY_CPU_LEVEL={level}", *(["-g"] if debug else []),
    )  # fmt: skip
    link = ("-fopenmp", "-Wl,--as-needed", "-Wl,--no-undefined", *reproducible_link_flags(debug))
    return Toolchain(
        compiler,
        compiler,
        identity,
        suffix=".cpp",
        language=("-x", "c++"),
        flags=(*portable, *machine.split()),
        link_flags=link,
        # A wheel keeps a spare libgomp beside the library.
        release_link_flags=("-Wl,-rpath,$ORIGIN", *link),
        portable_flags=portable,
        assembler_listing=assembler_listing(identity),
        sanitizer_flags=_sanitizer_flags(compiler, identity),
    )
