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
  - &dense {family: hopper_experts, tile_m: [64, 176], restrictions: [weights == dense]}
  - {<<: *dense, tile_m: 32, tile_n: 128}
  - &packed {family: hopper_experts, tile_m: [16, 128], restrictions: [weights != dense]}

  - family: cpu_experts
