"""PyTorch's ways to attend, of which a sweep races the fastest."""

import functools
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from gemmery.contracts.cases import Case
from gemmery.operations.attention.features import Features
from gemmery.operations.attention.mask import sequences_of
from gemmery.runtime.dtypes import DTYPES

BACKENDS = ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION")
_MOST_SCORES = 1 << 28  # that a mask, or an unfused softmax, may hold


def _heads_first(q: Any, k: Any, v: Any, case: Case) -> list[Any]:
    """PyTorch has no pages, so it reads them as a contiguous cache."""
    if Features.of(case).packed:
        raise RuntimeError("PyTorch's attention takes no packed sequences")
    k, v = (x.view(len(q), -1, *x.shape[2:])[:, : case.kv_len] for x in (k, v))
    return [x.transpose(1, 2) for x in (q, k, v)]


@functools.lru_cache(maxsize=2)
def _dense_mask(case: Case, causal: bool, device: Any, dtype: Any) -> Any:
    """The mask as a bias of (batch, 1, queries, keys). It is made once, outside the timing."""
    import torch

    features, batch = Features.of(case), case.by_name["batch"]
    if batch * case.q_len * case.kv_len > _MOST_SCORES:
        raise RuntimeError("its mask would be too large")
    spans = features.window_left + 1, features.window_right + 1
    offsets: dict[str, Any] = features.offsets(case, is_cached=True)
    sequences = sequences_of(case.q_len, case.kv_len, batch, causal, *spans, **offsets)
    edges = torch.from_numpy(np.array([(x.firsts, x.ends) for x in sequences])).to(device)
    keys = torch.arange(case.kv_len, device=device)
    is_seen = (keys >= edges[:, :1, :, None]) & (keys < edges[:, 1:, :, None])
    return torch.where(is_seen, 0, torch.finfo(dtype).min).to(dtype)


def through_backend(
    backend: str, q: Any, k: Any, v: Any, case: Case, scale: float, causal: bool
) -> Any:
    """Runs one of sdpa's fused backends, with a dense mask for a window or for padding."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    features, mask = Features.of(case), None
    if features.softcap or features.sinks:
        raise RuntimeError("sdpa takes neither a softcap nor sinks")
    q, k, v = _heads_first(q, k, v, case)
    is_plain = replace(features, bidirectional=False) == Features()
    is_chunk = causal and case.q_len not in (1, case.kv_len)
    if is_plain and is_chunk and backend == "FLASH_ATTENTION" and q.is_cuda:
        # This operator aligns its mask to the last key. It is what `causal_lower_right` calls,
        # whose module takes seconds to import.
        flash = torch.ops.aten._scaled_dot_product_flash_attention
        return flash(q, k, v, is_causal=True, scale=scale)[0]
    if is_chunk or not is_plain:
        mask = _dense_mask(case, bool(causal), q.device, q.dtype)
    is_causal = bool(causal) and mask is None and case.q_len == case.kv_len
    is_grouped = case.heads != case.kv_heads
    if is_grouped and mask is not None and backend == "EFFICIENT_ATTENTION":
        k, v = (x.repeat_interleave(case.heads // case.kv_heads, 1) for x in (k, v))
        is_grouped = False
    # A backend warns of each reason why it declines, before it raises.
    with warnings.catch_warnings(action="ignore"), sdpa_kernel(getattr(SDPBackend, backend)):
        return scaled_dot_product_attention(
            q, k, v, attn_mask=mask, is_causal=is_causal, scale=scale, enable_gqa=is_grouped
        )


def plan_cudnn(case: Case, causal: Any) -> None:
    """Runs cuDNN once, since it spends about half a second compiling for each new problem."""
    import torch

    batch, dtype = case.by_name["batch"], getattr(torch, DTYPES[case.dtype].framework_name)
    q, k = (
        torch.zeros((batch, tokens, heads, case.head_dim), dtype=dtype, device="cuda")
        for tokens, heads in ((case.q_len, case.heads), (case.kv_len, case.kv_heads))
    )
    try:
        through_backend("CUDNN_ATTENTION", q, k, k, case, 1.0, causal)
    finally:
        del q, k
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def unfused(
    q: Any, k: Any, v: Any, sinks: Any, case: Case, scale: float, causal: bool, softcap: float
) -> Any:
    """Two products and a softmax, which is how models with a softcap or sinks run in PyTorch."""
    import torch

    q, k, v = _heads_first(q, k, v, case)
    if not (softcap or sinks is not None) or q[..., 0].numel() * case.kv_len > _MOST_SCORES:
        raise RuntimeError("an unfused softmax is timed only where sdpa cannot run, and it fits")
    shape = (*q.shape[:3], case.kv_len)
    scores = (q.reshape(*k.shape[:2], -1, case.head_dim) @ k.mT).view(shape) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores + _dense_mask(case, bool(causal), q.device, q.dtype)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(*shape[:3], 1)], dim=3)
    weights = scores.softmax(dim=3)[..., : case.kv_len]
    return weights.reshape(*k.shape[:2], -1, case.kv_len) @ v
