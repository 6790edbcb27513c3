"""Tells a library that a packaging tool has rewritten from one that is damaged.

`strip`, `patchelf` and so `auditwheel repair` move a library's tables, and rename what it needs.
Its code, data, symbols and relocations stay as they were, and the fingerprint covers those.
"""

import hashlib
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from . import elf
from .elf import Section

_PROGRAM_HEADERS = struct.Struct("<32xQ14xHH")
_SEGMENT = struct.Struct("<IIQQ8xQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_PT_LOAD, _PT_DYNAMIC, _PT_TLS, _PT_EH_FRAME = 1, 2, 7, 0x6474E550
_SHT_STRTAB, _SHT_NOBITS, _SHT_DYNSYM, _STT_SECTION = 3, 8, 11, 3
_WRITTEN, _LOADED, _EXECUTED = 1, 2, 4  # a section's flags
# Relocations, hash tables, notes and symbol versions.
_MOVABLE_SECTIONS = {4, 5, 7, 19, 0x6FFFFFF6, 0x6FFFFFFD, 0x6FFFFFFF}
# The dynamic entries that hold those tables' addresses, and the entries that tools edit.
_TABLE_TAGS = {4, 5, 6, 7, 23, 36, 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFFC, 0x6FFFFFFE}
_EDITED_TAGS = {0, 1, 10, 14, 15, 29}


def fingerprint(content: bytes) -> dict[str, Any]:
    """The manifest's hashes. `in_place` covers all but the tables that tools edit in place."""
    sections = elf.read_sections(content)
    blanked = bytearray(content)
    for each in sections:
        if each.flags & _LOADED and each.kind in (elf.SHT_DYNAMIC, _SHT_STRTAB):
            blanked[each.offset : each.offset + each.size] = bytes(len(each.of(content)))
    return {
        "loaded": hashlib.sha256(repr(list(_as_loaded(content, sections))).encode()).hexdigest(),
        "bytes": len(content),
        "in_place": hashlib.sha256(blanked).hexdigest(),
    }


def is_only_rewritten(content: bytes, recorded: Mapping[str, Any]) -> bool:
    with suppress(ValueError, LookupError, OverflowError, struct.error):
        found = fingerprint(content)
        keys = ("loaded", "in_place") if len(content) == recorded["bytes"] else ("loaded",)
        return all(found[key] == recorded[key] for key in keys)
    return False


def _as_loaded(content: bytes, sections: list[Section]) -> Iterator[object]:
    table, entry_bytes, count = _PROGRAM_HEADERS.unpack_from(content)
    segments = [_SEGMENT.unpack_from(content, table + i * entry_bytes) for i in range(count)]
    yield content[:32]
    yield all(
        offset + size <= len(content)
        for kind, _, offset, _, size, _ in segments
        if kind == _PT_LOAD
    )
    yield sorted((s[0], s[3], s[5]) for s in segments if s[0] in (_PT_TLS, _PT_EH_FRAME))
    loaded = [each for each in sections if each.flags & _LOADED and each.size]
    names = {each.address: each.name for each in loaded}
    for section in sorted(loaded, key=lambda each: each.name):
        yield section.name, _is_mapped(section, segments)
        data = section.of(content)
        if section.kind == elf.SHT_DYNAMIC:
            yield [s[3] for s in segments if s[0] == _PT_DYNAMIC] == [section.address]
            yield sorted(
                (tag, names[value] if tag in _TABLE_TAGS else str(value))
                for tag, value in elf.dynamic_entries(data)
                if tag not in _EDITED_TAGS
            )
        elif section.kind == _SHT_DYNSYM:
            yield [
                (sections[section.link].text(content, name), info, other, home > 0, value, size)
                for name, info, other, home, value, size in _SYMBOL.iter_unpack(data)
                if info & 15 != _STT_SECTION
            ]
        elif section.kind == elf.SHT_GNU_VERNEED:
            yield sorted(filter(None, elf.read_library(content).needed.values()))
        elif section.kind == _SHT_NOBITS:
            yield section.address, section.size
        elif section.kind != _SHT_STRTAB:
            address = None if section.kind in _MOVABLE_SECTIONS else section.address
            yield address, hashlib.sha256(data).hexdigest()


def _is_mapped(section: Section, segments: list[tuple[int, ...]]) -> bool:
    """Whether the loader maps the section at its address, with the permissions it needs."""
    rights = 4 | 2 * bool(section.flags & _WRITTEN) | bool(section.flags & _EXECUTED)
    is_stored = section.kind != _SHT_NOBITS
    return any(
        kind == _PT_LOAD
        and flags & rights == rights
        and 0 <= section.address - address <= (stored if is_stored else size) - section.size
        and (not is_stored or section.offset - offset == section.address - address)
        for kind, flags, offset, address, stored, size in segments
    )
