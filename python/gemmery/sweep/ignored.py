"""The one line that names what a file holds and Gemmery does not use."""

import difflib
import re
from collections.abc import Iterable, Mapping


class IgnoredKeys:
    """Collects a file's unused columns or keys, each with the known key that it resembles."""

    def __init__(self) -> None:
        self._described: dict[str, str] = {}

    def add(self, key: str, known: Iterable[str], resemblances: Mapping[str, str] = {}) -> None:
        """`key` may be a path with dots, of which the last part is compared."""
        if key not in self._described:
            word = key.rpartition(".")[2].strip().lower()
            like = resemblances.get(word) or _nearest(word, list(known))
            self._described[key] = f"{key!r:.60}" + (f" (resembles {like})" if like else "")

    def add_value(self, key: str, value: str) -> None:
        """For a known key whose value means nothing here."""
        self._described.setdefault(key, f"{key!r:.60} where it is {value!r:.40}")

    def __bool__(self) -> bool:
        return bool(self._described)

    def __str__(self) -> str:
        return f"ignored {', '.join(self._described.values())}"


def _nearest(word: str, known: list[str]) -> str | None:
    """The known key that it misspells, or that is one of its words, as batch is in batch_size."""
    by_spelling = {key.lower(): key for key in known}
    parts = re.findall(r"[^\W_]+", word[:100])
    long_parts = [part for part in parts if len(part) > 3]
    found = difflib.get_close_matches(word[:100], by_spelling, n=1, cutoff=0.75)
    found += [part for part in sorted(parts, key=len, reverse=True) if part in by_spelling]
    for part in long_parts:
        found += difflib.get_close_matches(part, by_spelling, n=1, cutoff=0.75)
    return by_spelling[found[0]] if found else None
