"""A digest of the code and the data that a call to a kernel can reach, whatever its name is."""

import hashlib
import re
import struct

from gemmery.toolchains.symbols import Section, public_symbols, sections_in, symbols_in

_RELOCATIONS, _NO_BITS, _INITIALISERS = 4, 8, 14  # types of section
_LOADED, _CODE, _STRINGS = 0x2, 0x4, 0x20  # flags of a section
_SECTION_SYMBOL = 3
_CUBIN = re.compile(rb"\x7fELF\x02\x01.{12}\xbe\0", re.DOTALL)


def code_digest(object_file: bytes, kernel: str) -> bytes:
    """Follows relocations from the kernel's functions, so each function needs its own section."""
    sections, symbols = sections_in(object_file), list(symbols_in(object_file))
    relocations = {each.info: each for each in sections if each.kind == _RELOCATIONS}

    def references(index: int) -> list[tuple[int, int, int, int]]:
        """Each has an offset, a type, a symbol and an addend."""
        table = relocations[index].content if index in relocations else b""
        return list(struct.iter_unpack("<QIIq", table))

    descriptor = next(s for s in symbols if s.name == public_symbols(kernel)[0].encode())
    targets = [symbols[symbol].section for _, _, symbol, _ in references(descriptor.section)]
    roots = [index for index in targets if sections[index].flags & _CODE]
    # Initialisers come second, since they register every GPU kernel of the source, called or not.
    initialisers = [i for i, each in enumerate(sections) if each.kind == _INITIALISERS]
    digest, order = hashlib.sha256(), dict[int, int]()
    called: list[bytes] = []
    for pending in roots, initialisers:
        called = [sections[index].name for index in order]
        for index in pending:
            order.setdefault(index, len(order))
        for index in pending:  # The list grows as sections are reached.
            section = sections[index]
            is_gpu_code = section.name == b".nv_fatbin"
            digest.update(_gpu_code(section.content, called) if is_gpu_code else _body(section))
            for offset, kind, number, addend in references(index):
                symbol = symbols[number]
                target: object = symbol.name, addend
                if 0 < symbol.section < len(sections):
                    home = sections[symbol.section]
                    if home.flags & _STRINGS:  # The kernel's name may lie beside this string.
                        start = symbol.value + addend * (symbol.kind == _SECTION_SYMBOL)
                        target = home.content[start:].partition(b"\0")[0]
                    else:
                        if symbol.section not in order:
                            order[symbol.section] = len(order)
                            pending.append(symbol.section)
                        target = order[symbol.section], symbol.value + addend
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
