"""Attention in fp64, and how far a kernel may be from it."""

import math
import sys
from typing import Any

import numpy as np

from gemmery.contracts.tolerance import Tolerance
from gemmery.operations.attention.mask import Mask

# Scores are computed in blocks, so that memory does not grow with the square of the length.
_MOST_SCORES_ON_A_GPU, _MOST_SCORES = 1 << 26, 1 << 20
LARGEST_MEAN = 3  # of |v|, weighted by any one query


def reference(
    q: Any,
    k: Any,
    v: Any,
    scale: float,
    causal: bool,
    lengths: Any = None,
    page_table: Any = None,
    *,
    softcap: float = 0.0,
    sinks: Any = None,
    **given: Any,
) -> tuple[Any, Any]:
    """The output and the log-sum-exp, from NumPy's arrays or from PyTorch's on any device.

    `given` holds the other scalars and integer tensors that make the mask.
    """
    xp = np if isinstance(q, np.ndarray) else sys.modules["torch"]
    batch, q_len, heads, _ = q.shape
    out = xp.zeros_like(q)
    lse = xp.full((batch, heads, q_len), -math.inf, dtype=q.dtype, device=q.device)
    most = _MOST_SCORES if str(q.device) == "cpu" else _MOST_SCORES_ON_A_GPU
    mask = Mask(q, k, page_table, causal=causal, lengths=lengths, **given)
    for sequence in mask.sequences:
        span, outer = sequence.keys, sequence.q_outer
        keys, values = mask.seen_by(sequence, k, v)
        firsts, ends = sequence.firsts - span.start, sequence.ends - span.start
        seeing = np.flatnonzero(ends > firsts)  # The other queries keep their zeros.
        step = max(most // max(heads * len(span), 1), 1)
        for block in (seeing[start : start + step] for start in range(0, len(seeing), step)):
            rows = slice(*(sequence.queries.start + block[[0, -1]] + (0, 1)).tolist())
            seen = slice(int(firsts[block[0]]), int(ends[block[-1]]))
            edges = np.stack([firsts[block], ends[block]]) - seen.start
            out[outer, rows], lse[outer, :, rows] = _attend(
                xp, q[outer, rows] * scale, keys[seen], values[seen], softcap, edges
            )
    if sinks is None:
        return out, lse
    whole = xp.logaddexp(lse, sinks[:, None])
    share = xp.exp(xp.where(whole == -math.inf, 0, lse - whole))
    return out * share.swapaxes(1, 2)[..., None], whole


def _attend(xp: Any, q: Any, keys: Any, values: Any, cap: float, edges: Any) -> tuple[Any, Any]:
    """Attention for a block of queries. `edges` are each query's first key and its keys' end."""
    (count, heads, head_dim), (length, kv_heads, _) = q.shape, keys.shape
    grouped = q.swapaxes(0, 1).reshape(kv_heads, -1, head_dim)
    scores = (grouped @ keys.swapaxes(0, 1).swapaxes(1, 2)).reshape(heads, count, length)
    if cap:
        scores = cap * xp.tanh(scores / cap)
    if (edges[1] - edges[0]).min() < length:
        positions = xp.arange(length, device=q.device)
        firsts, ends = xp.asarray(edges[..., None], device=q.device)
        scores = xp.where((positions >= firsts) & (positions < ends), scores, -math.inf)
    largest = xp.amax(scores, axis=2, keepdims=True)
    weights = xp.exp(scores - largest)
    total = weights.sum(axis=2, keepdims=True)
    summed = weights.reshape(kv_heads, -1, length) @ values.swapaxes(0, 1)
    out = summed.reshape(heads, count, head_dim) / total
    return out.swapaxes(0, 1), (largest + xp.log(total))[..., 0]


def tolerance(dtype: str, softcap: float = 0.0) -> dict[str, Tolerance]:
    """A kernel may round each weight to the element type, by a share u, before it multiplies.

    That moves an output by at most u times the weighted mean of |v|, which the inputs keep small.
    The log-sum-exp is summed before that rounding, so it has only the errors of fp32, and those of
    a cap's tanh, which a GPU's instruction gives to about 16 bits.
    """
    u = Tolerance.one_rounding(dtype).relative
    lse = Tolerance(2**-15 if softcap else 2**-18, 2**-13)
    return {"out": Tolerance.one_rounding(dtype, absolute=LARGEST_MEAN * u), "lse": lse}
