"""Inputs on which a fault of the mask, the blocks or the rescaling is far outside the bound.

With random inputs and many keys, every output is near zero and no single key matters.
The arrays come in their own 16-bit type, since converting a large problem's would take seconds.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gemmery.contracts.operands import Array
from gemmery.operations.attention.features import Features
from gemmery.operations.attention.mask import Mask
from gemmery.operations.attention.reference import LARGEST_MEAN

Inputs = dict[str, Array]


def _shares(k: Array, page_table: Array | None) -> Array:
    """How far along its sequence each key is, from 0 to 1, in the shape (outer, tokens, 1)."""
    first, pages = np.zeros(len(k), np.int64), 1
    if page_table is not None:
        pages = page_table.shape[1]
        first[page_table] = np.arange(pages) * k.shape[1]
    return (first[:, None] + np.arange(k.shape[1]))[..., None] / max(pages * k.shape[1], 1)


def _clipped(v: Array) -> Array:
    """Where one key has all the weight, the tolerance needs each value within LARGEST_MEAN."""
    bits, most = v.view(np.uint16), np.array(LARGEST_MEAN, v.dtype).view(np.uint16)
    clipped: Array = np.minimum(bits & 0x7FFF, most) | bits & 0x8000
    return clipped.view(v.dtype)


def large_scores(q: Array, k: Array, v: Array) -> Inputs:
    """Scores whose exponentials overflow or vanish, unless the maximum is subtracted first."""
    q, k = (
        (4 * q.astype(np.float32), k.copy())
        if q.size < k.size
        else (q.copy(), 4 * k.astype(np.float32))
    )
    q[..., 0], k[..., 0] = np.copysign(48, q[..., 0].astype(np.float32)), 32
    return {"q": q, "k": k, "v": _clipped(v)}


def maximum_last(q: Array, k: Array, v: Array, page_table: Array | None = None) -> Inputs:
    """The scores rise steadily for the even heads. For the odd ones they fall, since a kernel may
    start from the last key. Either way, every block of keys has a new maximum.
    """
    q, k = q.copy(), k.copy()
    q[..., 0] = 16 * (-1) ** np.arange(q.shape[2])
    k[..., 0] = 16 * _shares(k, page_table)
    return {"q": q, "k": k, "v": _clipped(v)}


def _drawn_to(mask: Mask, q: Array, k: Array, edges: list[tuple[str, int]]) -> Array:
    """Queries that point at two keys. Each is named by an edge of the mask and a step from it."""
    q = q.copy()
    for sequence in mask.sequences:
        keys = (np.clip(getattr(sequence, e) + step, 0, mask.capacity - 1) for e, step in edges)
        one, other = (k[mask.place(sequence, each)].astype(np.float32) for each in keys)
        targets = (2 * (one + other)).astype(q.dtype)
        q[sequence.q_outer, sequence.queries] = np.repeat(targets, q.shape[2] // k.shape[2], 1)
    return q


def last_visible_key(q: Array, k: Array, v: Array, **given: Any) -> Inputs:
    """Each query is drawn to the last key that it sees, and to the hidden one after it."""
    return {
        "q": _drawn_to(Mask(q, k, **given), q, k, [("ends", -1), ("ends", 0)]),
        "v": _clipped(v),
    }


def first_visible_key(q: Array, k: Array, v: Array, **given: Any) -> Inputs:
    """Each query is drawn to the first key that it sees, and to the hidden one before it."""
    return {
        "q": _drawn_to(Mask(q, k, **given), q, k, [("firsts", 0), ("firsts", -1)]),
        "v": _clipped(v),
    }


def every_key_counts(q: Array, v: Array, page_table: Array | None = None) -> Inputs:
    """The weights are equal, and each column of the output depends on one short run of keys."""
    head_dim = v.shape[-1]
    marked = (_shares(v, page_table) * head_dim).astype(int)[..., None] == np.arange(head_dim)
    values = (marked * np.float32(head_dim)).astype(v.dtype)
    return {"q": np.zeros(q.shape, q.dtype), "v": np.repeat(values, v.shape[2], axis=2)}


def _ragged_offsets(q: Array, k: Array, kv_len: int, given: dict[str, Any]) -> Inputs:
    """Other values for the call's offsets, with empty sequences and tokens in no sequence."""
    random, count = np.random.default_rng(kv_len), given["batch"]

    def lengths_up_to(most: int) -> Array:
        drawn = [most - 1, most // 3, 1, 0, *random.integers(0, most + 1, count)]
        return np.maximum(drawn[:count], 0)

    def packing(tokens: int, empty: int) -> Array:
        ends = np.sort(random.integers(0, tokens + 1, count))
        offsets = np.array([0, *ends[:-1], max(tokens - 2, *ends[:-1], 1)])
        if count > 2:
            offsets[empty + 1] = offsets[empty]
        return offsets

    lengths = lengths_up_to(kv_len)
    offsets = {
        "lengths": lengths,
        "starts": np.where(np.arange(count) == 4, lengths, random.integers(0, lengths // 2 + 1)),
        "q_offsets": random.integers(-given["q_len"] // 2, lengths + 1),
        "cu_seqlens_q": packing(q.shape[1], 1),
        "cu_seqlens_k": packing(k.shape[1], 0),
    }
    return {name: values for name, values in offsets.items() if given.get(name) is not None}


def ragged_lengths(q: Array, k: Array, v: Array, kv_len: int, **given: Any) -> Inputs:
    """Sequences of any length, whose queries are drawn to the first and last keys that they see.

    Keys and values that no query sees are NaN, and unused entries of the page table name no page.
    """
    inputs = _ragged_offsets(q, k, kv_len, given)
    mask, is_seen = Mask(q, k, **given | inputs), np.zeros(k.shape[:2], bool)
    for sequence in mask.sequences:
        is_seen[mask.place(sequence, np.arange(sequence.keys.start, sequence.keys.stop))] = True
    if (table := given.get("page_table")) is not None:
        inputs["page_table"] = np.where(is_seen[table].any(axis=2), table, 2**31 - 1)
    inputs["q"] = _drawn_to(mask, q, k, [("firsts", 0), ("ends", -1)])
    k, v = k.copy(), _clipped(v)
    k[~is_seen] = v[~is_seen] = np.nan
    return inputs | {"k": k, "v": v}


def extreme_sinks(sinks: Array) -> Inputs:
    """Sinks that take all of the weight, none of it, and a share."""
    return {"sinks": np.resize([3.0, 200.0, -np.inf, -200.0], sinks.shape)}


def of_a_case(is_cached: bool, features: Features) -> list[Callable[..., Inputs]]:
    """The hard inputs that can tell anything about a problem with these features."""
    has_first_edge = features.window_left >= 0 or features.starts or features.packed
    return [
        *(large_scores, maximum_last, last_visible_key, every_key_counts),
        *[first_visible_key] * has_first_edge,
        *[ragged_lengths] * (is_cached or has_first_edge),
        *[extreme_sinks] * features.sinks,
    ]
