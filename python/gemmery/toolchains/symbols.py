"""Reads and edits ELF symbol tables, so that any two kernels can be linked into one library.

Device code needs no such care, since each object registers its own module by host addresses.
"""

import functools
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from gemmery.locations import DATA
from gemmery.runtime.elf import read_sections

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
    """List the symbols that stay global, as weak ones: the kernel's descriptor and the C ABI."""
    return f"_ZN{len(kernel)}{kernel}6kernelE", *_shared_symbols()


@dataclass(frozen=True)
class Symbol:
    name: str
    binding: int
    kind: int
    section: int  # 0 if it is not defined
    value: int
    binding_offset: int  # in the file


def symbols_in(elf: bytes, table_type: int = _SYMBOL_TABLE) -> Iterator[Symbol]:
    """Yield a file's symbols. A linker script, which some .so files are, has none."""
    sections = read_sections(elf) if elf.startswith(b"\x7fELF\x02\x01") else []
    for table in (each for each in sections if each.kind == table_type):
        for entry in range(table.offset, table.offset + table.size, 24):
            name, info, home, value = struct.unpack_from("<IBxHQ", elf, entry)
            text = sections[table.link].text(elf, name)
            yield Symbol(text, info >> 4, info & 15, home, value, entry + 4)


def without_unique_symbols(elf: bytes) -> bytes:
    """Make GNU_UNIQUE symbols (inline functions' statics) weak, so objcopy can localise them."""
    edited = bytearray(elf)
    for symbol in symbols_in(elf):
        if symbol.binding == _UNIQUE:
            edited[symbol.binding_offset] += (_WEAK - _UNIQUE) << 4
    return bytes(edited)


def undefined_symbols(object_file: bytes) -> set[str]:
    return {s.name for s in symbols_in(object_file) if not s.section}


def exported_symbols(library: bytes) -> set[str]:
    symbols = symbols_in(library, _DYNAMIC_SYMBOL_TABLE)
    return {s.name for s in symbols if s.section and s.binding != _LOCAL}
