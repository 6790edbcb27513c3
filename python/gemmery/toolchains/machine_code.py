"""The code and the data that a call to a kernel can reach, by the relocations in its object.

Each function and variable needs a section of its own, or it seems to reach all the others.
"""

import hashlib
import re
import struct
from collections.abc import Iterator, Sequence

from gemmery.toolchains.symbols import Section, Symbol, public_symbols, sections_in, symbols_in

_RELOCATIONS, _NO_BITS, _INITIALISERS = 4, 8, 14  # types of section
_WRITTEN, _LOADED, _CODE, _STRINGS, _PER_THREAD = 0x1, 0x2, 0x4, 0x20, 0x400  # its flags
_SECTION_SYMBOL = 3
_CUBIN = re.compile(rb"\x7fELF\x02\x01.{12}\xbe\0", re.DOTALL)


class _Object:
    def __init__(self, content: bytes, kernel: str) -> None:
        self.sections, self._symbols = sections_in(content), list(symbols_in(content))
        self._relocations = {s.info: s for s in self.sections if s.kind == _RELOCATIONS}
        name = public_symbols(kernel)[0].encode()
        descriptor = next(symbol for symbol in self._symbols if symbol.name == name)
        targets = (symbol.section for _, _, symbol, _ in self.references(descriptor.section))
        self.called = self.reached_from([i for i in targets if self.sections[i].flags & _CODE])

    def references(self, index: int) -> Iterator[tuple[int, int, Symbol, int]]:
        """Each has an offset, a type, a symbol and an addend."""
        table = self._relocations[index].content if index in self._relocations else b""
        for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", table):
            yield offset, kind, self._symbols[symbol], addend

    def home_of(self, symbol: Symbol) -> Section | None:
        return self.sections[symbol.section] if 0 < symbol.section < len(self.sections) else None

    def reached_from(self, roots: Sequence[int]) -> list[int]:
        """In an order that depends only on the code. Sections of strings are left out."""
        reached, seen = list(roots), set(roots)
        for index in reached:
            for _, _, symbol, _ in self.references(index):
                home = self.home_of(symbol)
                if home and not home.flags & _STRINGS and symbol.section not in seen:
                    seen.add(symbol.section)
                    reached.append(symbol.section)
        return reached


def shares_memory(object_file: bytes, kernel: str) -> bool:
    """Whether two calls at once would use one static variable, or fill one array of the GPU's."""
    code = _Object(object_file, kernel)
    if any(section.name.endswith(b"_fatbin") for section in code.sections):
        names = (symbol.name for i in code.called for _, _, symbol, _ in code.references(i))
        return any(b"MemcpyToSymbol" in name for name in names)
    return any(
        section.flags & (_WRITTEN | _PER_THREAD) == _WRITTEN
        and not section.name.startswith(b".data.rel.ro")
        for section in map(code.sections.__getitem__, code.called)
    )


def code_digest(object_file: bytes, kernel: str) -> bytes:
    """Two kernels that run the same code have the same digest, whatever their names are."""
    code = _Object(object_file, kernel)
    # On a GPU, the initialisers lead to the device's code.
    initialisers = [i for i, each in enumerate(code.sections) if each.kind == _INITIALISERS]
    order = {index: at for at, index in enumerate(code.reached_from([*code.called, *initialisers]))}
    called = [code.sections[index].name for index in code.called]
    digest = hashlib.sha256()
    for index in order:
        section = code.sections[index]
        is_cuda = section.name == b".nv_fatbin"
        digest.update(_gpu_code(section.content, called) if is_cuda else _body(section))
        for offset, kind, symbol, addend in code.references(index):
            target: object = symbol.name, addend
            if symbol.section in order:
                target = order[symbol.section], symbol.value + addend
            elif strings := code.home_of(symbol):  # The kernel's name may be among the others.
                start = symbol.value + addend * (symbol.kind == _SECTION_SYMBOL)
                target = strings.content[start:].partition(b"\0")[0]
            digest.update(repr((offset, kind, target)).encode())
    return digest.digest()


def _body(section: Section) -> bytes:
    return b"%d:%b" % (section.size, b"" if section.kind == _NO_BITS else section.content)


def _gpu_code(fat_binary: bytes, called: list[bytes]) -> bytes:
    """A cubin's sections for a kernel end with its name, as does that of its stub on the host."""
    if not (cubin := _CUBIN.search(fat_binary)):
        return fat_binary
    sections = sections_in(fat_binary[cubin.start() :])
    prefix = b".nv.constant0"  # Each kernel has one, for its parameters.
    kernels = [s.name.removeprefix(prefix) for s in sections if s.name.startswith(prefix + b".")]
    idle = tuple(name for name in kernels if not any(each.endswith(name) for each in called))
    return b"".join(
        _body(each)
        for each in sections
        if (each.flags & _LOADED or each.name.startswith(b".nv.info."))
        and not each.name.endswith(idle)
        and not each.name.startswith(b".note")
    )
