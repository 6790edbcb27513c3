"""A built library's machine code, by its toolchain's own disassembler."""

import shutil
import tempfile
from pathlib import Path

from gemmery.archs import Arch
from gemmery.errors import BuildError
from gemmery.toolchains.toolchain import Toolchain, ask, find_program


def disassemble(library: Path, arch: Arch, toolchain: Toolchain) -> str:
    if arch.kind == "nvidia":
        beside = str(Path(toolchain.compiler).with_name("cuobjdump"))
        return ask(_program(beside, "cuobjdump"), "-sass", "-res-usage", str(library))
    name = "llvm-objdump" if arch.kind == "amd" else "objdump"
    objdump = _program(ask(toolchain.compiler, f"-print-prog-name={name}").strip(), name)
    if arch.kind == "cpu":
        return ask(objdump, "--disassemble", "--demangle", "--no-show-raw-insn", str(library))
    with tempfile.TemporaryDirectory() as scratch:  # it extracts the code object beside its input
        ask(objdump, "--offloading", shutil.copy(library, f"{scratch}/library"))
        objects = map(str, Path(scratch).glob(f"*{arch.name}*"))
        return ask(objdump, "--disassemble", "--demangle", *objects)


def _program(*candidates: str) -> str:
    if found := find_program(*candidates):
        return found
    raise BuildError(f"{candidates[-1]} was not found beside the compiler or on PATH")
