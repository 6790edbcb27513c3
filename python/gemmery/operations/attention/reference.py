"""Attention in fp64, and how far a kernel may be from it."""

import math
import sys
from typing import Any

import numpy as np

from gemmery.contracts.tolerance import Tolerance

# Scores are computed in blocks, so that memory does not grow with the square of the length.
_MOST_SCORES_ON_A_GPU, _MOST_SCORES = 1 << 26, 1 << 20


def reference(
    q: Any, k: Any, v: Any, scale: float, causal: bool, lengths: Any = None, page_table: Any = None
) -> tuple[Any, Any]:
    """The output and the log-sum-exp, from NumPy's arrays or from PyTorch's on any device."""
    xp = np if isinstance(q, np.ndarray) else sys.modules["torch"]
    batch, q_len, heads, head_dim = q.shape
    out = xp.zeros_like(q)
    lse = xp.full((batch, heads, q_len), -math.inf, dtype=q.dtype, device=q.device)
    most = _MOST_SCORES if str(q.device) == "cpu" else _MOST_SCORES_ON_A_GPU
    for sequence, length in enumerate(
        [k.shape[1]] * batch if lengths is None else lengths.tolist()
    ):
        own = sequence if page_table is None else page_table[sequence, : -(-length // k.shape[1])]
        keys, values = (x[own].reshape(-1, k.shape[2], head_dim)[:length] for x in (k, v))
        # Query t sees t + reach keys. Those that see none keep their zeros.
        reach = length - q_len + 1 if causal else length
        first = max(1 - reach, 0) if length else q_len
        step = max(most // max(heads * length, 1), 1)
        for start in range(first, q_len, step):
            rows = slice(start, min(start + step, q_len))
            seen = min(rows.stop - 1 + reach, length)
            out[sequence, rows], lse[sequence, :, rows] = _attend(
                xp, q[sequence, rows] * scale, keys[:seen], values[:seen], start + reach
            )
    return out, lse


def _attend(xp: Any, q: Any, keys: Any, values: Any, first_sees: int) -> tuple[Any, Any]:
    """Attention for a block of queries, each of which sees one more key than the one before."""
    (count, heads, head_dim), (length, kv_heads, _) = q.shape, keys.shape
    grouped = q.swapaxes(0, 1).reshape(kv_heads, -1, head_dim)
    scores = (grouped @ keys.swapaxes(0, 1).swapaxes(1, 2)).reshape(heads, count, length)
    if first_sees < length:
        tokens, positions = (xp.arange(n, device=q.device) for n in (count, length))
        scores = xp.where(positions < tokens[:, None] + first_sees, scores, -math.inf)
    largest = xp.amax(scores, axis=2, keepdims=True)
    weights = xp.exp(scores - largest)
    total = weights.sum(axis=2, keepdims=True)
    summed = weights.reshape(kv_heads, -1, length) @ values.swapaxes(0, 1)
    out = summed.reshape(heads, count, head_dim) / total
    return out.swapaxes(0, 1), (largest + xp.log(total))[..., 0]


def tolerance(dtype: str) -> dict[str, Tolerance]:
    """A kernel may round each weight to the element type, by a share u, before it multiplies.

    That moves an output by at most u times the weighted mean of |v|, for which the bound takes 3.
    The log-sum-exp is summed before that rounding, so it has only the errors of fp32.
    """
    u = Tolerance.one_rounding(dtype).relative
    return {"out": Tolerance.one_rounding(dtype, absolute=3 * u), "lse": Tolerance(2**-18, 2**-13)}
