"""Follows an object file's relocations to the code and data that a kernel call can reach.

This needs -ffunction-sections and -fdata-sections, or every function seems to reach all others.
"""

import hashlib
import re
import struct
from collections.abc import Iterator, Sequence

from gemmery.runtime.elf import Section, read_sections
from gemmery.toolchains.symbols import Symbol, public_symbols, symbols_in

_SHT_RELA, _SHT_NOBITS, _SHT_INIT_ARRAY = 4, 8, 14
_SHF_WRITE, _SHF_ALLOC, _SHF_EXECINSTR, _SHF_STRINGS, _SHF_TLS = 0x1, 0x2, 0x4, 0x20, 0x400
_STT_SECTION = 3
_STATIC_MARK = re.compile(r"L(?=\d)")
_CUBIN = re.compile(rb"\x7fELF\x02\x01.{12}\xbe\0", re.DOTALL)


class _Object:
    def __init__(self, content: bytes, kernel: str) -> None:
        self.sections, self._symbols = read_sections(content), list(symbols_in(content))
        self._relocations = {s.info: s.of(content) for s in self.sections if s.kind == _SHT_RELA}
        name = public_symbols(kernel)[0]
        descriptor = next(symbol for symbol in self._symbols if symbol.name == name)
        targets = (symbol.section for _, _, symbol, _ in self.references(descriptor.section))
        functions = [index for index in targets if self.sections[index].flags & _SHF_EXECINSTR]
        self.called = self.reached_from(functions)

    def references(self, index: int) -> Iterator[tuple[int, int, Symbol, int]]:
        """Yield a section's relocations, each as an offset, a type, a symbol and an addend."""
        table = self._relocations.get(index, b"")
        for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", table):
            yield offset, kind, self._symbols[symbol], addend

    def section_of(self, symbol: Symbol) -> Section | None:
        return self.sections[symbol.section] if 0 < symbol.section < len(self.sections) else None

    def reached_from(self, roots: Sequence[int]) -> list[int]:
        """List the reachable sections, except strings, in an order that depends only on code."""
        reached, seen = list(roots), set(roots)
        for index in reached:
            for _, _, symbol, _ in self.references(index):
                home = self.section_of(symbol)
                if home and not home.flags & _SHF_STRINGS and symbol.section not in seen:
                    seen.add(symbol.section)
                    reached.append(symbol.section)
        return reached


def called_sections(object_file: bytes, kernel: str) -> list[str]:
    """The names of the sections that a call to the kernel can reach."""
    code = _Object(object_file, kernel)
    return [code.sections[index].name for index in code.called]


def may_be_launched(function: str, called: Sequence[str]) -> bool:
    """Whether a GPU function's host stub is among the called sections.

    Only the host's name marks a static function, and each names an anonymous namespace differently.
    """
    stubs = (_STATIC_MARK.sub("", section) for section in called)
    name = _STATIC_MARK.sub("", function)
    return "_GLOBAL__N_" in function or any(stub.endswith(name) for stub in stubs)


def shares_memory(object_file: bytes, kernel: str) -> bool:
    """Whether concurrent calls would share a static variable or a cudaMemcpyToSymbol target."""
    code = _Object(object_file, kernel)
    if any(section.name.endswith("_fatbin") for section in code.sections):
        names = (symbol.name for i in code.called for _, _, symbol, _ in code.references(i))
        return any("MemcpyToSymbol" in name for name in names)
    return any(
        section.flags & (_SHF_WRITE | _SHF_TLS) == _SHF_WRITE
        and not section.name.startswith(".data.rel.ro")
        for section in map(code.sections.__getitem__, code.called)
    )


def code_digest(object_file: bytes, kernel: str) -> bytes:
    """Hash a kernel's machine code, so that equal code has an equal hash under any name."""
    code = _Object(object_file, kernel)
    # On a GPU, the initialisers lead to the device's code.
    initialisers = [i for i, each in enumerate(code.sections) if each.kind == _SHT_INIT_ARRAY]
    order = {index: at for at, index in enumerate(code.reached_from([*code.called, *initialisers]))}
    called = [code.sections[index].name for index in code.called]
    digest = hashlib.sha256()
    for index in order:
        section = code.sections[index]
        if section.name == ".nv_fatbin":
            digest.update(_gpu_code(section.of(object_file), called))
        else:
            digest.update(_body(section, object_file))
        for offset, kind, symbol, addend in code.references(index):
            target: object = symbol.name, addend
            if symbol.section in order:
                target = order[symbol.section], symbol.value + addend
            elif strings := code.section_of(symbol):  # A string table also holds the kernel's name.
                start = symbol.value + addend * (symbol.kind == _STT_SECTION)
                target = strings.of(object_file)[start:].partition(b"\0")[0]
            digest.update(repr((offset, kind, target)).encode())
    return digest.digest()


def _body(section: Section, elf: bytes) -> bytes:
    return b"%d:%b" % (section.size, b"" if section.kind == _SHT_NOBITS else section.of(elf))


def _gpu_code(fat_binary: bytes, called: list[str]) -> bytes:
    """Return the code of each source's cubin, or else the whole fat binary."""
    cubins = (fat_binary[found.start() :] for found in _CUBIN.finditer(fat_binary))
    return b"".join(_cubin_code(cubin, called) for cubin in cubins) or fat_binary


def _cubin_code(cubin: bytes, called: list[str]) -> bytes:
    """Return a cubin's code, without the GPU kernels whose host stubs are never called."""
    sections = read_sections(cubin)
    prefix = ".nv.constant0"  # Each GPU kernel has such a section, and its name is the suffix.
    kernels = [s.name.removeprefix(prefix) for s in sections if s.name.startswith(f"{prefix}.")]
    unused = tuple(name for name in kernels if not may_be_launched(name, called))
    return b"".join(
        _body(each, cubin)
        for each in sections
        if (each.flags & _SHF_ALLOC or each.name.startswith(".nv.info."))
        and not each.name.endswith(unused)
        and not each.name.startswith(".note")
    )
