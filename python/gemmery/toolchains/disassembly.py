"""Disassembles a built library with its toolchain's own tools."""

import tempfile
from pathlib import Path

from gemmery.archs import Arch
from gemmery.errors import BuildError
from gemmery.toolchains.toolchain import Toolchain, find_program, program_output
from gemmery.toolchains.triton.compiler import binaries_in, triton_program


def disassemble(library: Path, arch: Arch, toolchain: Toolchain) -> str:
    if binaries := binaries_in(library.read_bytes()):
        return "\n".join(_disassemble_triton(each, arch, toolchain) for each in binaries)
    if arch.kind == "nvidia":
        beside = str(Path(toolchain.compiler).with_name("cuobjdump"))
        return program_output(_program(beside, "cuobjdump"), "-sass", "-res-usage", str(library))

    def run(name: str, *arguments: str) -> str:
        beside = program_output(toolchain.compiler, f"-print-prog-name={name}").strip()
        return program_output(_program(beside, name), *arguments)

    if arch.kind == "cpu":
        return run("objdump", "--disassemble", "--demangle", "--no-show-raw-insn", str(library))
    with tempfile.TemporaryDirectory() as scratch:
        # ROCm 6's llvm-objdump cannot extract the code object by itself.
        bundle, code = f"{scratch}/bundle", f"{scratch}/code"
        run("llvm-objcopy", f"--dump-section=.hip_fatbin={bundle}", str(library), f"{scratch}/copy")
        target = f"--targets=hipv4-amdgcn-amd-amdhsa--{arch.name}"
        files = f"--input={bundle}", f"--output={code}"
        run("clang-offload-bundler", "--unbundle", "--type=o", target, *files)
        return run("llvm-objdump", "--disassemble", "--demangle", code)


def _disassemble_triton(binary: bytes, arch: Arch, toolchain: Toolchain) -> str:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(binary)
        if arch.kind == "nvidia":
            return program_output(triton_program("nvdisasm"), "-c", file.name)
        beside = program_output(toolchain.compiler, "-print-prog-name=llvm-objdump").strip()
        return program_output(_program(beside, "llvm-objdump"), "--disassemble", file.name)


def _program(*candidates: str) -> str:
    if found := find_program(*candidates):
        return found
    raise BuildError(f"{candidates[-1]} was not found beside the compiler or on PATH")
