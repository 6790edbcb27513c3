"""Disassembles a built library with its toolchain's own tools."""

import functools
import linecache
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from gemmery.archs import Arch
from gemmery.errors import BuildError
from gemmery.toolchains.machine_code import called_sections, may_be_launched
from gemmery.toolchains.symbols import symbols_in
from gemmery.toolchains.toolchain import Toolchain, find_program, program_output
from gemmery.toolchains.triton.compiler import binaries_in, triton_program

_OBJDUMP = ("objdump", "--disassemble", "--demangle", "--no-show-raw-insn")
_INSTRUCTION = re.compile(r" +([0-9a-f]+):\t")


def disassemble(library: Path, arch: Arch, toolchain: Toolchain, only_of: str = "") -> str:
    """List a library's code. `only_of` names its kernel, to drop GPU code that never launches."""
    if binaries := binaries_in(library.read_bytes()):
        return "\n".join(_disassemble_triton(each, arch, toolchain) for each in binaries)
    called = called_sections(library.with_suffix(".o").read_bytes(), only_of) if only_of else []
    if arch.kind == "nvidia":
        beside = str(Path(toolchain.compiler).with_name("cuobjdump"))
        sass = program_output(_program(beside, "cuobjdump"), "-sass", "-res-usage", str(library))
        return without_idle_sass(sass, called) if only_of else sass
    run = functools.partial(_run, toolchain)
    if arch.kind == "cpu":
        return run(*_OBJDUMP, str(library))
    with tempfile.TemporaryDirectory() as scratch:
        # ROCm 6's llvm-objdump cannot extract the code object by itself.
        bundle, code = f"{scratch}/bundle", f"{scratch}/code"
        run("llvm-objcopy", f"--dump-section=.hip_fatbin={bundle}", str(library), f"{scratch}/copy")
        target = f"--targets=hipv4-amdgcn-amd-amdhsa--{arch.name}"
        files = f"--input={bundle}", f"--output={code}"
        run("clang-offload-bundler", "--unbundle", "--type=o", target, *files)
        listing = run("llvm-objdump", "--disassemble", "--demangle", code)
        return _without_idle_gcn(listing, Path(code).read_bytes(), called) if only_of else listing


def _disassemble_triton(binary: bytes, arch: Arch, toolchain: Toolchain) -> str:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(binary)
        if arch.kind == "nvidia":
            return program_output(triton_program("nvdisasm"), "-c", file.name)
        return _run(toolchain, "llvm-objdump", "--disassemble", file.name)


def _idle(names: list[str], called: list[str]) -> list[str]:
    """Pick the GPU functions that none of the host's `called` sections launches."""
    idle = [name for name in names if not may_be_launched(name, called)]
    # A family's object has a single code section, which names no function.
    return idle if idle != names else []


def _without_idle_gcn(listing: str, code: bytes, called: list[str]) -> str:
    addresses = {symbol.name: symbol.value for symbol in symbols_in(code)}
    # Each kernel has a descriptor, whose name ends in .kd.
    for name in _idle([x.removesuffix(".kd") for x in addresses if x.endswith(".kd")], called):
        listing = re.sub(rf"(?m)^{addresses[name]:016x} <.*\n(?:\t.*\n)*\n?", "", listing)
    return re.sub(r"(?m)\s*// \w{12}:( \w{8})+", "", listing)


def without_idle_sass(sass: str, called: list[str]) -> str:
    for name in map(re.escape, _idle(re.findall(r"Function : (\S+)", sass), called)):
        sass = re.sub(
            rf"(?s)\s*Function : {name}\n.*?\.{{10,}}|\n Function {name}:\n[^\n]*", "", sass
        )
    return re.sub(r"\s*/\* 0x\w{16} \*/", "", sass)


def code_from(library: Path, toolchain: Toolchain, is_wanted: Callable[[Path], bool]) -> str:
    """List the instructions that come from the wanted files, each run under its source line.

    The library is a cpu library with line information. Code inlined into those files counts too.
    """
    listing = _run(toolchain, *_OBJDUMP, str(library)).splitlines()
    addresses = [found[1] for found in map(_INSTRUCTION.match, listing) if found]
    places = _places(library, toolchain, addresses, functools.cache(is_wanted))
    lines, heading, last = [], "", None
    for line in listing:
        if line.endswith(">:"):
            heading, last = line, None
        elif _INSTRUCTION.match(line) and (place := next(places)):
            lines += ["", heading] * (last is None)
            if place != last:
                source = linecache.getline(*place).strip()
                lines.append(f"{Path(place[0]).name}:{place[1]}: {source}")
            lines.append(re.sub(r" <.*(\+0x\w+)>$", r" <\1>", line))
            last = place
    return "\n".join(lines)


def _places(
    library: Path, toolchain: Toolchain, addresses: list[str], is_wanted: Callable[[Path], bool]
) -> Iterator[tuple[str, int] | None]:
    """Yield the innermost wanted file and line of each address, if it has one."""
    with tempfile.NamedTemporaryFile("w") as file:
        print(*addresses, file=file, flush=True)
        answer = _run(toolchain, "addr2line", "-a", "-i", "-e", str(library), f"@{file.name}")
    for chain in re.split(r"(?m)^0x\w+$", answer)[1:]:
        places = re.findall(r"(?m)^(.+):(\d+)\b", chain)
        yield next(((name, int(line)) for name, line in places if is_wanted(Path(name))), None)


def _run(toolchain: Toolchain, name: str, *arguments: str) -> str:
    beside = program_output(toolchain.compiler, f"-print-prog-name={name}").strip()
    return program_output(_program(beside, name), *arguments)


def _program(*candidates: str) -> str:
    if found := find_program(*candidates):
        return found
    raise BuildError(f"{candidates[-1]} was not found beside the compiler or on PATH")
