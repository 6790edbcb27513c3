"""Reads a kernel block's `setup`, a host function that prepares for the entry."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gemmery.sweep.documents import Entry
from gemmery.sweep.existing.arguments import SYMBOL, Argument, derived_argument
from gemmery.sweep.existing.sources import Source, holder_of
from gemmery.sweep.existing.values import CallVocabulary

_CALL = re.compile(
    rf"(?P<function>{SYMBOL.pattern}\s*(<[\w\s:,<>]*>)?)\s*(\((?P<arguments>.*)\))?", re.ASCII
)


@dataclass(frozen=True)
class SetUp:
    function: str
    arguments: Sequence[Argument]
    source: Source  # the one that defines it

    @property
    def takes_only_numbers(self) -> bool:
        return not any(each.is_pointer for each in self.arguments)


def read_set_up(
    entry: Entry,
    sources: Sequence[Source],
    arguments: Sequence[Argument],
    vocabulary: CallVocabulary,
) -> SetUp:
    """Read `init` or `init(table, n)`, which names the entry's arguments or gives expressions."""
    if not (call := _CALL.fullmatch(text := " ".join(entry.text().split()))):
        raise entry.error(f"{text!r:.60} is not a function, as in init or init(table, n)")
    named = {each.name: each for each in arguments if each.role not in ("text", "list", "none")}
    named.setdefault("stream", Argument(entry, "stream", "stream"))
    passed = [
        named.get(word) or derived_argument(replace(entry, value=word), word, "", vocabulary)
        for word in _split(call["arguments"] or "")
    ]
    return SetUp(call["function"], passed, holder_of(call["function"], sources))


def _split(text: str) -> list[str]:
    """Split at the commas that lie outside parentheses."""
    parts: list[str] = []
    for piece in text.split(",") if text.strip() else ():
        if parts and parts[-1].count("(") > parts[-1].count(")"):
            parts[-1] += f",{piece}"
        else:
            parts.append(piece)
    return [part.strip() for part in parts]
