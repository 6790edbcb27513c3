"""Turns a layer's call of attention into a problem."""

import math
from typing import Any

import torch

from ...calls.attention import HEAD_DIMS
from ...pytorch.gradients import DTYPE_NAMES
from ..attention import fits, is_well_formed, without_a_mask
from ..attention_hooks import LayerCall, eager_home, is_attention, wrap_eager, wrap_sdpa
from ..masks import Bounds, bounds_of, read_mask
from ..products import computed_in
from .tally import Row, Tally


def watch_attention(module: Any) -> None:
    """Makes an attention module's calls reach the observers."""
    if is_attention(module):
        wrap_sdpa()
        if home := eager_home(module):
            wrap_eager(home)


def add_attention(tally: Tally, call: LayerCall, name: str) -> None:
    q, k, v, mask, _, scale, softcap, sinks = call
    with torch.no_grad():  # A model that is recorded with gradients may run without them.
        is_taken = is_well_formed(q, k, v, sinks, scale)
    bounds: Bounds | str | None = None
    if is_taken and mask is None:
        k, v, bounds = without_a_mask(call)
    elif is_taken and fits(mask, q, k):
        # `generate` may pass on a copy of its mask, which only `accelerate` prevents.
        bounds = bounds_of(mask) if "_gemmery_origin" in vars(mask) else read_mask(mask)
    if not isinstance(bounds, Bounds) or q.shape[3] % 8 or q.shape[3] > HEAD_DIMS[-1]:
        tally.left_out["of attention that no kernel takes"] += 1
        return
    (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, _) = q.shape, k.shape
    if q_len == 1:  # A cache grows with each step, and one problem stands for many of them.
        kv_len = 1 << (kv_len - 1).bit_length()
    has_offsets = any(x is not None for x in (bounds.starts, bounds.lengths, bounds.q_offsets))
    problem: Row = {
        "batch": batch, "heads": heads, "kv_heads": kv_heads, "q_len": q_len, "kv_len": kv_len,
        "head_dim": head_dim, "dtype": DTYPE_NAMES.get(dtype := computed_in(q), str(dtype)[6:]),
    }  # fmt: skip
    features = {
        "softcap": math.ceil(softcap or 0),
        "sinks": sinks is not None,
        "starts": has_offsets,
        "uneven": bounds.is_uneven,
    }
    problem |= {key: value for key, value in features.items() if value}
    if bounds.window_left >= 0:
        problem["window_left"] = bounds.window_left
    variant: Row = {"head_dim": next(size for size in HEAD_DIMS if size >= head_dim)}
    if q_len > 1:
        problem["causal"] = bounds.causal
    if q_len == 1 or has_offsets:
        problem["cache"] = variant["cache"] = "contiguous"
    else:  # The variant with a cache is tuned too, since a later batch may be padded.
        variant |= {"causal": bounds.causal, "cache": ["none", "contiguous"]}
    tally.add_problem("attention.yaml", problem, variant, name)
