description: Forward attention, for prefill and for decode against a contiguous or a paged cache.
format: 1
dtype: [bf16, fp16]
variant: {head_dim: [64, 128], causal: [false, true], cache: [none, contiguous, paged]}
problems:
  nvidia: problems/attention.csv
  cpu: problems/attention_cpu.csv

spaces:
  # Prefill: the largest tiles that the registers hold. A causal mask favours squarer ones.
  - &prefill
    family: hopper_attention
    ping_pong: true
    tile_q: 128
    tile_k: 128
    restrictions: [head_dim == 128]
  - {<<: *prefill, tile_k: 176, restrictions: [head_dim == 128, cache == none, not causal]}
  - {<<: *prefill, tile_q: 192, stages: 3, restrictions: [head_dim == 64]}
  - {<<: *prefill, stages: 3, restrictions: [head_dim == 64, cache == none]}

  # Decode: one consumer. With heads of 128, blocks of 64 keys were about 1% faster.
  - &decode {family: hopper_attention, tile_q: 64, tile_k: 128, stages: auto, restrictions: [head_dim == 64 or cache == none]}
  - {<<: *decode, tile_k: 64, stages: 3, restrictions: [head_dim == 128, cache != none]}

  - family: cpu_attention
