"""What a 64-bit shared library says of itself. A release's wheel depends on no ELF package."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

_MACHINES = {62: "x86_64", 183: "aarch64"}
_HEADER = struct.Struct("<18xH20xQ10xHHH")
_SECTION = struct.Struct("<IIQQQQII")
_DYNAMIC_ENTRY = struct.Struct("<qQ")
_NEEDED_FILE = struct.Struct("<2xHIII")
_NEEDED_VERSION = struct.Struct("<8xII")
SHT_DYNAMIC, SHT_GNU_VERNEED = 6, 0x6FFFFFFE
_DT_NEEDED, _DT_SONAME, _DT_RPATH, _DT_RUNPATH = 1, 14, 15, 29


@dataclass(frozen=True)
class SharedLibrary:
    machine: str
    soname: str
    needed: dict[str, list[str]]  # each library's symbol versions, as in GLIBC_2.34
    search_path: tuple[str, ...] = ()  # the folders in which it seeks them


@dataclass(frozen=True)
class Section:
    name: str
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int  # the section that holds its strings
    info: int

    def of(self, content: bytes) -> bytes:
        return content[self.offset : self.offset + self.size]

    def text(self, content: bytes, offset: int) -> str:
        start = self.offset + offset
        return content[start : content.find(b"\0", start)].decode(errors="replace")


def read_sections(content: bytes) -> list[Section]:
    _, table, entry_bytes, count, names = _HEADER.unpack_from(content)
    if 0 < table <= len(content) - _SECTION.size:
        # The first section's header holds the numbers that are too large for the file's header.
        *_, size, link, _ = _SECTION.unpack_from(content, table)
        count, names = count or size, link if names == 0xFFFF else names
    if table + entry_bytes * count > len(content):
        raise ValueError("is truncated")
    rows = [_SECTION.unpack_from(content, table + index * entry_bytes) for index in range(count)]
    return [Section(Section(*rows[names]).text(content, name), *rest) for name, *rest in rows]


def dynamic_entries(table: bytes) -> Iterator[tuple[int, int]]:
    """Each tag with its value, up to the entry that ends the table."""
    return takewhile(lambda entry: entry[0], _DYNAMIC_ENTRY.iter_unpack(table))


def read_library(content: bytes) -> SharedLibrary:
    """Raises ValueError, with words that can follow the file's name."""
    if not content.startswith(b"\x7fELF"):
        raise ValueError("is not a shared library")
    try:
        machine = _HEADER.unpack_from(content)[0]
        links = _links(content, read_sections(content))
        return SharedLibrary(_MACHINES.get(machine, str(machine)), *links)
    except (struct.error, IndexError):
        raise ValueError("is truncated or damaged") from None


def _links(
    content: bytes, sections: list[Section]
) -> tuple[str, dict[str, list[str]], tuple[str, ...]]:
    def text(section: Section, offset: int) -> str:
        return sections[section.link].text(content, offset)

    soname = ""
    needed: dict[str, list[str]] = {}
    search_path: list[str] = []
    for section in sections:
        if section.kind == SHT_DYNAMIC:
            for tag, value in dynamic_entries(section.of(content)):
                if tag == _DT_SONAME:
                    soname = text(section, value)
                elif tag == _DT_NEEDED:
                    needed.setdefault(text(section, value), [])
                elif tag in (_DT_RPATH, _DT_RUNPATH):
                    search_path += text(section, value).split(":")
        elif section.kind == SHT_GNU_VERNEED:
            for file, version in _needed_versions(content, section):
                needed.setdefault(text(section, file), []).append(text(section, version))
    return soname, needed, tuple(search_path)


def _needed_versions(content: bytes, section: Section) -> Iterator[tuple[int, int]]:
    """Walks a linked list of files, each with a linked list of versions."""
    file_at = section.offset
    for _ in range(min(section.info, section.size // _NEEDED_FILE.size)):
        versions, file, to_first, to_next_file = _NEEDED_FILE.unpack_from(content, file_at)
        version_at = file_at + to_first
        for _ in range(versions):
            version, to_next = _NEEDED_VERSION.unpack_from(content, version_at)
            yield file, version
            version_at += to_next
        file_at += to_next_file
