kernel:
  source: package:fla/ops/attn/parallel.py
  entry: parallel_attn_fwd_kernel
  arguments:
    - {name: q, dtype: bf16, shape: [B, tokens, H, K]}
    - {name: key, dtype: bf16, shape: [B, tokens, H, K]}
    - {name: v, dtype: bf16, shape: [B, tokens, H, K]}
    - {name: o, dtype: bf16, shape: [B, tokens, H, K], role: out}
    - {name: lse, shape: [B, tokens, H], role: out}
    - {name: scale, value: 0.125}
    - tokens
    - {name: HQ, value: H}
    - {name: V, value: K}
  grid: ["ceil_div(tokens, BT)", B * H]
  reference: references.py:attention
parameters: {g_cumsum: None, sink_bias: None, cu_seqlens: None, chunk_indices: None, W: None,
             G: 1, BT: 128, BS: 64, BK: 64, BV: 64, num_warps: 8}
restrictions: [K <= 64]
problems: [{B: 2, tokens: 512, H: 4, K: 64}]
