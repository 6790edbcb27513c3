"""Inputs on which a fault of the mask, the blocks or the rescaling is far outside the bound.

With random inputs and many keys, every output is near zero and no single key matters.
"""

import numpy as np

from gemmery.contracts.operands import Array

Inputs = dict[str, Array]


def _positions(k: Array, page_table: Array | None) -> Array:
    """Each key's place in its sequence, in the shape (sequences or pages, tokens, 1)."""
    first = np.zeros(len(k), np.int64)
    if page_table is not None:
        first[page_table] = np.arange(page_table.shape[1]) * k.shape[1]
    return (first[:, None] + np.arange(k.shape[1]))[..., None]


def large_scores(q: Array, k: Array) -> Inputs:
    """Scores whose exponentials overflow or vanish, unless the maximum is subtracted first."""
    q, k = 4 * q, k.copy()
    q[..., 0], k[..., 0] = np.copysign(48, q[..., 0]), 32
    return {"q": q, "k": k}


def maximum_last(q: Array, k: Array, kv_len: int, page_table: Array | None = None) -> Inputs:
    """The scores rise steadily for the even heads. For the odd ones they fall, since a kernel may
    start from the last key. Either way, every block of keys has a new maximum.
    """
    q, k = q.copy(), k.copy()
    q[..., 0] = 16 * (-1) ** np.arange(q.shape[2])
    k[..., 0] = 16 * _positions(k, page_table) / max(kv_len, 1)
    return {"q": q, "k": k}


def last_visible_key(
    q: Array, k: Array, q_len: int, kv_len: int, page_table: Array | None = None
) -> Inputs:
    """Each query is drawn to the key on its diagonal, and to the one after it, which the causal
    mask must hide.
    """
    sequences = k if page_table is None else k[page_table].reshape(len(q), -1, *k.shape[2:])
    diagonal = np.arange(q_len) + kv_len - q_len
    targets = sum(sequences[:, np.clip(diagonal + step, 0, kv_len - 1)] for step in (0, 1))
    return {"q": np.repeat(2 * targets, q.shape[2] // k.shape[2], axis=2)}


def every_key_counts(q: Array, v: Array, kv_len: int, page_table: Array | None = None) -> Inputs:
    """The weights are equal, and each column of the output depends on one short run of keys."""
    head_dim = v.shape[-1]
    column = _positions(v, page_table) * head_dim // max(kv_len, 1)
    marked = column[..., None] == np.arange(head_dim)
    return {"q": np.zeros_like(q), "v": np.broadcast_to(marked * float(head_dim), v.shape)}


def ragged_lengths(
    k: Array, v: Array, lengths: Array, kv_len: int, page_table: Array | None = None
) -> Inputs:
    """Past each length lie NaNs, and entries of the page table that name no page."""
    drawn = np.random.default_rng(kv_len).integers(0, kv_len + 1, len(lengths))
    lengths = np.maximum([kv_len - 1, kv_len // 3, 1, 0, *drawn][: len(lengths)], 0)
    inputs, ends = {"lengths": lengths}, lengths
    if page_table is not None:
        ends = np.zeros(len(k), np.int64)
        ends[page_table] = lengths[:, None]
        is_used = np.arange(page_table.shape[1]) * k.shape[1] < lengths[:, None]
        inputs["page_table"] = np.where(is_used, page_table, 2**31 - 1)
    past = (_positions(k, page_table) >= ends[:, None, None])[..., None]
    return inputs | {"k": np.where(past, np.nan, k), "v": np.where(past, np.nan, v)}


OF_ANY_CALL = (large_scores, maximum_last, last_visible_key, every_key_counts)
OF_A_CACHE = (ragged_lengths,)
