"""PyTorch's fused attention backends, of which a sweep races the fastest."""

import warnings
from dataclasses import replace
from typing import Any

from gemmery.operations.attention.features import Features

BACKENDS = ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION")
_PLAIN = Features()


def through_backend(
    backend: str,
    q: Any,
    k: Any,
    v: Any,
    kv_len: int,
    scale: float,
    causal: bool,
    features: Features = _PLAIN,
) -> Any:
    """Runs one backend. PyTorch has no lengths or pages, so it reads a full, contiguous cache."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    if replace(features, bidirectional=False) != _PLAIN:
        raise RuntimeError("PyTorch's fused backends take only equal sequences and a causal mask")
    batch, q_len, heads, _ = q.shape
    k, v = (x.view(batch, -1, *x.shape[2:])[:, :kv_len].transpose(1, 2) for x in (k, v))
    mask = None
    if causal and q_len not in (1, kv_len):
        from torch.nn.attention.bias import causal_lower_right

        mask = causal_lower_right(q_len, kv_len)
    # A backend warns of each reason why it declines, before it raises.
    with warnings.catch_warnings(action="ignore"), sdpa_kernel(getattr(SDPBackend, backend)):
        return scaled_dot_product_attention(
            q.transpose(1, 2), k, v, attn_mask=mask, is_causal=bool(causal) and q_len == kv_len,
            scale=scale, enable_gqa=heads != k.shape[1],
        )  # fmt: skip
