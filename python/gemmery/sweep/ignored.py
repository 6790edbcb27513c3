"""Builds the note that lists a file's unused columns or keys."""

import difflib
import re
from collections.abc import Iterable, Mapping


class IgnoredKeys:
    """Collects a file's unused columns or keys, each with the known key that it resembles."""

    def __init__(self) -> None:
        self._described: dict[str, str] = {}

    def add(self, key: str, known: Iterable[str], resemblances: Mapping[str, str] = {}) -> None:
        """Note an unknown key. Of a dotted path, the last part is compared with `known`."""
        if key not in self._described:
            word = key.rpartition(".")[2].strip().lower()
            like = resemblances.get(word) or _nearest(word, list(known))
            self._described[key] = f"{key!r:.60}" + (f" (resembles {like})" if like else "")

    def add_value(self, key: str, value: str) -> None:
        """Note a known key whose value cannot be used."""
        self._described.setdefault(key, f"{key!r:.60} where it is {value!r:.40}")

    def __bool__(self) -> bool:
        return bool(self._described)

    def __str__(self) -> str:
        return f"ignored {', '.join(self._described.values())}"


def _nearest(word: str, known: list[str]) -> str | None:
    """Find the known key that `word` misspells or contains, as batch_size contains batch."""
    by_spelling = {key.lower(): key for key in known}
    parts = re.findall(r"[^\W_]+", word[:100])
    long_parts = [part for part in parts if len(part) > 3]
    found = difflib.get_close_matches(word[:100], by_spelling, n=1, cutoff=0.75)
    found += [part for part in sorted(parts, key=len, reverse=True) if part in by_spelling]
    for part in long_parts:
        found += difflib.get_close_matches(part, by_spelling, n=1, cutoff=0.75)
    return by_spelling[found[0]] if found else None
