# The spaces that the 16-bit variants' sweeps share. A family is left out of those that it lacks.
format: 1
dtype: bf16
layout: rcr

spaces:
  - &hopper {family: hopper, pdl: true, tile_m: 128, tile_n: 256, cluster_m: 2, evict_first: [false, true]}
  - {<<: *hopper, cluster_m: 1, cluster_n: 2}
  - {<<: *hopper, tile_n: [128, 192], ping_pong: true}
  - {<<: *hopper, tile_n: 128, ping_pong: true, stages: 5}
  - {<<: *hopper, tile_m: 64, tile_n: 128, cluster_m: 1, consumers: 1}

  - &tile {family: tile, pad_m: true, pad_n: true, pad_k: true, persistent: true, tile_m: [64, 128], tile_n: 128, tile_k: 32}
  - {<<: *tile, arch: [sm_80, sm_86, sm_89, sm_100, sm_120], pipeline: comp_async, tile_m: 128}

  - family: cpu
  - {family: cpu, block_k: 512, micro_m: 32}
