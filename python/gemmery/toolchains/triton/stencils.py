"""Lets the drafts of a Triton kernel's configs share one compiled launcher.

The launcher takes longer to compile than Triton's binary does, and differs among configs only in
its literals. A *stencil* is the launcher with those literals moved into one array, which is filled
in after the link. Its object file is never released.
"""

import json
import re
import struct

KERNEL = "gemmery_stencil"  # replaces the kernel's name in the C++
_MARK = b"This array of a stencil has not been filled in"
_ALIGNMENT, _LEAST_BYTES = 64, 1 << 18
_READERS = """\
#include <stdint.h>
alignas({alignment}) char gemmery_literals[{size}] = "{mark}";
inline int64_t gemmery_number(int index) {{
  return reinterpret_cast<const volatile int64_t*>(gemmery_literals)[index];
}}
inline const char* gemmery_bytes(int index) {{ return gemmery_literals + gemmery_number(index); }}
struct gemmery_field {{
  int index;
  template <class T> operator T() const {{ return T(gemmery_number(index)); }}
}};
"""


class Stencil:
    """Collects one config's literals. The array holds a word for each, and then their bytes."""

    def __init__(self) -> None:
        self._literals: list[int | bytes] = []

    def _add(self, literal: int | bytes) -> int:
        self._literals.append(literal)
        return len(self._literals) - 1

    def field(self, value: int | str | bytes) -> str:
        """Return the C++ that reads this value, as whichever type a struct's field has."""
        if isinstance(value, int):
            return f"gemmery_field{{{self._add(value)}}}"
        return f"gemmery_bytes({self._add(value.encode() if isinstance(value, str) else value)})"

    def source(self, header: str, kernel: str) -> str:
        """Take the config's name, its descriptions and its integers out of a header."""

        def replaced(found: re.Match[str]) -> str:
            if found["number"]:
                return f"gemmery_number({self._add(int(found['number']))})"
            if found[0] == kernel:
                return KERNEL
            is_own = kernel in found[0] or found[0].startswith('"{')
            return self.field(json.loads(found[0])) if is_own else found[0]

        pattern = rf'"(?:[^"\\\n]|\\.)*"|\bint64_t\((?P<number>\d{{1,18}})\)|{kernel}'
        text = re.sub(pattern, replaced, header)
        size = max(_LEAST_BYTES, 1 << len(self._content()).bit_length())
        return _READERS.format(alignment=_ALIGNMENT, size=size, mark=_MARK.decode()) + text

    def _content(self) -> bytes:
        words, content = [], bytearray(8 * len(self._literals))
        for literal in self._literals:
            if isinstance(literal, bytes):
                content += bytes(-len(content) % _ALIGNMENT)
                words.append(len(content))
                content += literal + b"\0"
            else:
                words.append(literal)
        struct.pack_into(f"={len(words)}q", content, 0, *words)
        return bytes(content).ljust(len(_MARK), b"\0")

    def filled(self, library: bytes) -> bytes:
        """Write the literals into the library that was built from `source`."""
        start, content = library.index(_MARK), self._content()
        return library[:start] + content + library[start + len(content) :]
