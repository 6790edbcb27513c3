"""What a problem states besides its sizes: a window, packing, uneven lengths and the like.

A problem file has a column for each feature. A case holds them as words, as in `:left127:sinks`.
"""

import functools
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gemmery.contracts.cases import Case
from gemmery.contracts.operands import Array
from gemmery.contracts.problem_formats import ProblemFormats, Record, Translation
from gemmery.errors import unknown

_FLAGS = ("bidirectional", "packed", "q_offsets", "sinks", "starts", "uneven")
_NUMBERS = {"window_left": "left", "window_right": "right", "softcap": "softcap"}  # to their words
NEED_A_CACHE = ("q_offsets", "starts")
_TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclass(frozen=True)
class Features:
    window_left: int = -1
    window_right: int = -1
    softcap: int = 0
    bidirectional: bool = False  # a cache's mask is causal unless this is set
    packed: bool = False
    q_offsets: bool = False
    sinks: bool = False
    starts: bool = False
    uneven: bool = False

    @classmethod
    @functools.lru_cache(maxsize=256)
    def of(cls, case: Case) -> "Features":
        needs = _needs_in([word for word in case.fusion if not word.startswith("no_")])
        return cls(**{key: int(text) for key, text in needs.items()})  # type: ignore[arg-type]

    def counts(self, case: Case) -> tuple[Array, Array]:
        """Each sequence's numbers of queries and of keys.

        Uneven sequences have kv_len / batch keys, twice that, and so on up to kv_len, in a fixed
        shuffled order. Packed queries are as many as their keys if q_len equals kv_len.
        """
        batch = case.by_name["batch"]
        shares = random.Random(0).sample(range(1, batch + 1), batch)
        keys = np.full(batch, case.kv_len)
        if self.uneven:
            keys = -(-keys * shares // batch)
        follows = self.packed and case.q_len == case.kv_len
        return keys if follows else np.full_like(keys, case.q_len), keys

    def offsets(self, case: Case, is_cached: bool) -> dict[str, Array]:
        """The integer tensors that place the sequences. With `starts`, the padding comes first."""
        queries, keys = self.counts(case)
        found = {"cu_seqlens_q": np.cumsum([0, *queries])} if self.packed else {}
        if not is_cached:
            return found | ({"cu_seqlens_k": np.cumsum([0, *keys])} if self.packed else {})
        found["lengths"] = np.full_like(keys, case.kv_len) if self.starts else keys
        if self.starts:
            found["starts"] = case.kv_len - keys
        if self.q_offsets:
            found["q_offsets"] = case.kv_len - queries
        return found


def _needs_in(words: Sequence[str]) -> dict[str, str]:
    columns = {word: column for column, word in _NUMBERS.items()}
    needs = {}
    for word in words:
        found = re.fullmatch(r"([a-z]+)([0-9]{1,9})", word)
        if found and found[1] in columns:
            needs[columns[found[1]]] = str(int(found[2]))
        elif word in _FLAGS:
            needs[word] = "1"
        else:
            raise ValueError(unknown("feature", word, [*_FLAGS, *(f"{x}N" for x in columns)]))
    return needs


def _number_in(column: str, text: str) -> int | None:
    """A column's whole number, or None if it turns the feature off. A cap is rounded up."""
    least = 0 if column == "softcap" else -1
    form = r"[0-9]{1,10}(\.[0-9]*)?" if column == "softcap" else r"-?[0-9]{1,10}"
    if not re.fullmatch(form, text) or not least <= float(text) < 10**9:
        raise ValueError(f"{column} is {text!r:.40}, and must be from {least} to 999999999")
    return None if float(text) == least else int(np.ceil(float(text)))


@dataclass(frozen=True)
class FeatureColumns(ProblemFormats):
    """Adds the features' columns to those that choose a variant."""

    variants: ProblemFormats
    is_cached: bool

    @property
    def keys(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*self.variants.keys, *_NUMBERS, *_FLAGS[1:])

    def translate(self, record: Record) -> Translation:
        needs = dict(self.variants.translate(record).needs)
        for column in (each for each in _NUMBERS if each in record):
            if (number := _number_in(column, record[column])) is not None:
                needs[column] = str(number)
        for column in (each for each in _FLAGS[1:] if each in record):
            if (truth := _TRUTHS.get(record[column].lower())) is None:
                raise ValueError(unknown(column, record[column], ("0", "1")))
            if truth:
                needs[column] = "1"
        if needs.get("causal") == "false" and record.get("q_len") != "1":
            needs["bidirectional"] = "1"
        return Translation(settled=frozenset(self.keys), needs=needs)

    def needs_of(self, words: Sequence[str]) -> Mapping[str, str]:
        needs = _needs_in(words)
        return needs | ({"causal": "false"} if "bidirectional" in needs else {})

    def fusion(self, needs: Mapping[str, str]) -> tuple[str, ...]:
        numbers = [word + needs[column] for column, word in _NUMBERS.items() if column in needs]
        return (*numbers, *(flag for flag in _FLAGS[not self.is_cached :] if flag in needs))

    def unmet(self, needs: Mapping[str, str], dtype: str) -> list[str]:
        own = {key: text for key, text in needs.items() if key in self.variants.keys}
        is_padded = "uneven" in needs and "packed" not in needs
        lacks_cache = not self.is_cached and (is_padded or any(x in needs for x in NEED_A_CACHE))
        return self.variants.unmet(own, dtype) + ["a variant with a `cache`"] * lacks_cache
