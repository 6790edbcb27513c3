"""Keeps a kernel's symbols to itself, so that any two kernels link into one library.

Device code needs nothing more: each object registers a module of its own, by host addresses.
"""

import functools
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from gemmery.locations import DATA

_LAST_ERROR = "_ZN7gemmery10last_errorE"  # kernels write it, and a release's exports read it
_COMPOSABLE_KERNEL_FUNCTIONS = (
    "initialize", "init", "cleanup", "get_kernel_count", "get_kernel_name", "get_kernel_name_at",
    "export_registry_json", "is_supported", "select_kernel", "get_kernel_config", "run_gemm",
)  # fmt: skip
_SYMBOL_TABLE, _DYNAMIC_SYMBOL_TABLE = 2, 11
_LOCAL, _WEAK, _UNIQUE = 0, 2, 10


@functools.cache
def _shared_symbols() -> tuple[str, ...]:
    header = (DATA / "kernels/common/gemmery.h").read_text()
    abi = re.findall(r"^GEMMERY_API [^(;]*?(\w+)\(", header, re.MULTILINE)
    return _LAST_ERROR, *abi, *(f"dispatcher_{name}" for name in _COMPOSABLE_KERNEL_FUNCTIONS)


def public_symbols(kernel: str) -> tuple[str, ...]:
    """Its descriptor, and the C functions. Those are made weak, so a release's take their place."""
    return f"_ZN{len(kernel)}{kernel}6kernelE", *_shared_symbols()


@dataclass(frozen=True)
class Section:
    name: bytes
    kind: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    elf: bytes = field(repr=False)

    @property
    def content(self) -> bytes:
        return self.elf[self.offset : self.offset + self.size]


@dataclass(frozen=True)
class Symbol:
    name: bytes
    binding: int
    kind: int
    section: int  # 0 if it is not defined
    value: int
    binding_offset: int


def _string(elf: bytes, offset: int) -> bytes:
    return elf[offset : elf.index(0, offset)]


def sections_in(elf: bytes) -> list[Section]:
    """From a 64-bit little-endian ELF file. A linker script, as some .so files are, has none."""
    if not elf.startswith(b"\x7fELF\x02\x01"):
        return []
    start, count, names = struct.unpack_from("<Q12xHH", elf, 40)

    def header(index: int) -> tuple[int, int, int, int, int, int, int]:
        return struct.unpack_from("<IIQ8xQQII", elf, start + 64 * index)

    if not start:
        return []
    # The first header holds the numbers that are too large for their own fields.
    strings = header(header(0)[5] if names == 0xFFFF else names)[3]
    headers = map(header, range(count or header(0)[4]))
    return [Section(_string(elf, strings + each[0]), *each[1:], elf) for each in headers]


def symbols_in(elf: bytes, table_type: int = _SYMBOL_TABLE) -> Iterator[Symbol]:
    sections = sections_in(elf)
    for table in (each for each in sections if each.kind == table_type):
        for entry in range(table.offset, table.offset + table.size, 24):
            name, info, home, value = struct.unpack_from("<IBxHQ", elf, entry)
            text = _string(elf, sections[table.link].offset + name)
            yield Symbol(text, info >> 4, info & 15, home, value, entry + 4)


def without_unique_symbols(elf: bytes) -> bytes:
    """g++ makes the statics of inline functions "unique", and objcopy cannot make those local."""
    edited = bytearray(elf)
    for symbol in symbols_in(elf):
        if symbol.binding == _UNIQUE:
            edited[symbol.binding_offset] += (_WEAK - _UNIQUE) << 4
    return bytes(edited)


def needed_symbols(object_file: bytes) -> set[bytes]:
    return {s.name for s in symbols_in(object_file) if not s.section}


def offered_symbols(library: bytes) -> set[bytes]:
    symbols = symbols_in(library, _DYNAMIC_SYMBOL_TABLE)
    return {s.name for s in symbols if s.section and s.binding != _LOCAL}
