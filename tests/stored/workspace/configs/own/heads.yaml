dtype: bf16
variant: {head_dim: 64, causal: true, cache: none}
problems: [{batch: 1, q_len: 4, kv_len: 4, heads: 1, kv_heads: 1, head_dim: 64}]
spaces: [{family: cpu_attention}]
