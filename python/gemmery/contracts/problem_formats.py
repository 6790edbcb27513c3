"""How an operation reads problems from the files of other tools, and says which it can serve."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

Record = Mapping[str, str]  # one row of a file: its cells that are not empty, by lower-case key

_DTYPE_SPELLINGS = {
    "bf16": r"bf(loat)?16",
    "fp16": r"(f|fp|float)16|half",
    "fp32": r"(f|fp|float)32|float|single",
    "fp64": r"(f|fp|float)64|double",
    "fp8": r"(f|fp|float)8(_?fnuz)?|((f|fp|float)8_?)?e4m3(fn)?(uz)?",
    "bf8": r"bf8(_?fnuz)?|((f|fp|float)8_?)?e5m2(fnuz)?",
    "fp4": r"(f|fp|float|mxfp|nvfp)4(x2|_e2m1\w*)?|e2m1",
    "tf32": r"[tx]f32",
    **{f"int{bits}": rf"(i|int){bits}" for bits in (4, 8, 16, 32, 64)},
    "uint8": r"(u|uint)8",
}


@functools.lru_cache
def dtype_called(text: str) -> str | None:
    """Gemmery's name for a dtype that is written as, say, torch.bfloat16 or f16_r."""
    bare = text.strip().lower().rpartition(".")[2].removesuffix("_r")
    return next((ours for ours, form in _DTYPE_SPELLINGS.items() if re.fullmatch(form, bare)), None)


@dataclass(frozen=True)
class Translation:
    """How to read another tool's record. A key that is not mentioned here stays as it is."""

    renamed: Mapping[str, str] = field(default_factory=dict)  # from the tool's key to Gemmery's
    given: Mapping[str, str] = field(default_factory=dict)  # derived values, by Gemmery's key
    settled: frozenset[str] = frozenset()  # the tool's keys that were used or have no effect
    needs: Mapping[str, str] = field(default_factory=dict)  # what a variant must support
    obstacle: str = ""  # why no kernel can run the record's problem
    remark: str = ""  # a note to the user, where the reading could surprise


class ProblemFormats:
    """Reads an operation's problems from other tools' files. By default it knows none."""

    keys: tuple[str, ...] = ()  # the extra columns of this operation's problem files
    resemblances: Mapping[str, str] = MappingProxyType({})  # the key that an unknown one suggests

    def log_records(
        self, lines: Sequence[str], has_header: bool
    ) -> Iterable[tuple[int, Record]] | None:
        """Each record with its line's number, if the file is a log and not one table.

        `has_header` says that a line names the sizes, as a table's header does. It raises
        ValueError for a line that it recognises and cannot read.
        """
        return None

    def spelling(self, key: str) -> str:
        """A tool's own spelling of a lower-case key that someone has retitled, as in "trans a"."""
        return key

    def translate(self, record: Record) -> Translation:
        """Says how to read a record. Raises ValueError if the record is ambiguous."""
        return Translation()

    def needs_of(self, words: Sequence[str]) -> Mapping[str, str]:
        """The needs that words such as `:bias` after inline sizes state. Raises ValueError."""
        raise ValueError(f"nothing follows this operation's sizes, and ':{words[0]:.40}' does")

    def fusion(self, needs: Mapping[str, str]) -> tuple[str, ...]:
        """The words for the needs that a call states at run time, such as a bias."""
        return ()

    def unmet(self, needs: Mapping[str, str], dtype: str) -> list[str]:
        """Describes each of a record's needs that this variant does not meet."""
        return []
