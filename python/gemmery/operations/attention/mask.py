"""Which keys each query sees. This is the definition that kernels/common/attention.hpp follows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemmery.contracts.operands import Array


@dataclass(frozen=True)
class Sequence:
    """One sequence's queries, and the keys from `firsts[t]` up to `ends[t]` that query t sees."""

    index: int
    q_outer: int  # its place on the first axis of q
    queries: slice
    firsts: Array
    ends: Array

    @property
    def keys(self) -> range:
        """The keys that any of its queries sees."""
        return range(self.firsts[0], self.ends[-1])


def sequences_of(
    q_len: int,
    capacity: int,
    count: int,
    causal: bool,
    left_span: int = 0,
    right_span: int = 0,
    **offsets: Any,
) -> Iterator[Sequence]:
    """The sequences that have queries. `offsets` holds the call's integer tensors by name."""
    lengths, starts, q_offsets, packed_q, packed_k = (
        None if offsets.get(name) is None else offsets[name].tolist()
        for name in ("lengths", "starts", "q_offsets", "cu_seqlens_q", "cu_seqlens_k")
    )
    right_span = 1 if causal else right_span
    for i in range(len(packed_q) - 1 if packed_q else count):
        queries = slice(*packed_q[i : i + 2]) if packed_q else slice(0, q_len)
        first, end = starts[i] if starts else 0, lengths[i] if lengths else capacity
        if packed_k:
            first, end = packed_k[i : i + 2]
        tokens = np.arange(queries.stop - queries.start)
        own = tokens + (q_offsets[i] if q_offsets else end - len(tokens))
        firsts = np.clip(own + 1 - left_span if left_span else np.full_like(own, first), first, end)
        ends = np.clip(own + right_span if right_span else np.full_like(own, end), firsts, end)
        if len(tokens):
            yield Sequence(i, 0 if packed_q else i, queries, firsts, ends)


class Mask:
    """A call's sequences, and where their keys lie. It takes all that a reference is given."""

    def __init__(self, q: Any, k: Any, page_table: Any = None, **given: Any) -> None:
        self._table = None if page_table is None else np.array(page_table.tolist(), np.int64)
        self._page_size, self._is_packed = k.shape[1], given.get("cu_seqlens_k") is not None
        self.capacity = k.shape[1] * (1 if page_table is None else page_table.shape[1])
        given |= {"q_len": q.shape[1], "capacity": self.capacity, "count": len(q)}
        self.sequences = list(sequences_of(**given))

    def seen_by(self, sequence: Sequence, *caches: Any) -> list[Any]:
        """The part of k, or of v, that the sequence's queries see."""
        first, end = sequence.keys.start, sequence.keys.stop
        keys = slice(first, end) if self._table is None else np.arange(first, end)
        return [each[self.place(sequence, keys)] for each in caches]

    def place(self, sequence: Sequence, keys: Any) -> tuple[Any, Any]:
        """The indices of these keys on the first two axes of k and v."""
        if self._table is None:
            return 0 if self._is_packed else sequence.index, keys
        return self._table[sequence.index, keys // self._page_size], keys % self._page_size
