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
    """Our name for a dtype as people and tools write it, such as torch.bfloat16 or f16_r."""
    bare = text.strip().lower().rpartition(".")[2].removesuffix("_r")
    return next((ours for ours, form in _DTYPE_SPELLINGS.items() if re.fullmatch(form, bare)), None)


@dataclass(frozen=True)
class Translation:
    """A record in our terms. A key that it does not mention keeps its name and its value."""

    renamed: Mapping[str, str] = field(default_factory=dict)  # our key, by theirs
    given: Mapping[str, str] = field(default_factory=dict)  # values that it worked out, by our key
    settled: frozenset[str] = frozenset()  # their keys that it used, or that change no problem
    needs: Mapping[str, str] = field(default_factory=dict)  # for `ProblemFormats.unmet`
    obstacle: str = ""  # why no kernel can serve it
    remark: str = ""  # on how it was read, where that could surprise


class ProblemFormats:
    """An operation whose problems come only in Gemmery's own files needs no subclass."""

    keys: tuple[str, ...] = ()  # that Gemmery's own files may have, besides every operation's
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
        """It raises ValueError for a record that could be misread."""
        return Translation()

    def needs_of(self, words: Sequence[str]) -> Mapping[str, str]:
        """For the words that follow inline sizes, each after a colon. It raises ValueError."""
        raise ValueError(f"nothing follows this operation's sizes, and ':{words[0]:.40}' does")

    def fusion(self, needs: Mapping[str, str]) -> tuple[str, ...]:
        """Those words again, for the needs that this variant's kernels take from each call."""
        return ()

    def unmet(self, needs: Mapping[str, str], dtype: str) -> list[str]:
        """In words, what this variant lacks of a record's needs."""
        return []
