description: A mixture of experts, from routed tokens to their weighted sum, with 16-bit or packed weights.
format: 1
dtype: [bf16, fp16]
variant:
  weights: [dense, int4_g128, int4_g64, int4_g32, int8, fp8, fp8_g128, fp8_g32, mxfp4, nvfp4]
  transposed: [false, true]
problems:
  # Large weights are slow to verify, so real models' sizes are tuned for one variant alone.
  nvidia: problems/mixtures.csv
  cpu: problems/mixtures_cpu.csv

spaces:
  # A few tokens for each expert: long runs of each row keep memory fastest.
  - &dense {family: hopper_experts, tile_m: [16, 64], tile_n: 128, tile_k: 128, restrictions: [weights == dense]}
  # Prefill: the widest tile that leaves four stages. With many columns, a copy beats gathering.
  - &wide {<<: *dense, tile_m: 176, tile_n: 256, tile_k: 64, evict_first: false}
  - {<<: *wide, copy_tokens: true, order: 6}

  - &packed {family: hopper_experts, tile_m: 16, tile_n: 128, stages: half, restrictions: [weights != dense]}
  - {<<: *packed, tile_m: 96, tile_n: 256, stages: full}

  - family: cpu_experts
