description: Forward attention, for prefill and for decode against a contiguous or a paged cache.
format: 1
dtype: [bf16, fp16]
variant: {head_dim: [64, 96, 128, 192, 256], causal: [false, true], cache: [none, contiguous, paged]}
problems:
  nvidia: problems/attention.csv
  cpu: problems/attention_cpu.csv

spaces:
  # Prefill. Three consumers hide the softmax best, and two waste fewer rows on short sequences.
  - &prefill {family: hopper_attention, ping_pong: true, tile_q: 128, tile_k: 128, restrictions: [head_dim == 96 or head_dim == 128]}
  - {<<: *prefill, tile_q: 192, stages: 3, restrictions: [head_dim == 64]}
  - {<<: *prefill, restrictions: [head_dim == 64, cache == none]}
  - {<<: *prefill, tile_k: 208, stages: 3, restrictions: [head_dim == 64, cache == none, not causal]}
  - {<<: *prefill, tile_q: 192, tile_k: 80, stages: 3, restrictions: [head_dim == 128, cache == none, causal]}
  - {<<: *prefill, tile_k: 96, restrictions: [head_dim == 192]}
  - {<<: *prefill, tile_k: 80, restrictions: [head_dim == 256]}

  # Decode: one consumer. With more than two stages, some SMs wait microseconds for their first keys.
  - &decode {family: hopper_attention, tile_q: 64, tile_k: 128, restrictions: [head_dim == 64, cache != none]}
  - {<<: *decode, tile_k: 64, restrictions: [head_dim > 64, cache != none]}

  - family: cpu_attention
