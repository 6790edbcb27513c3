description: Linear layers with e4m3 inputs, a scale for each token and channel, and a bf16 output.
format: 1
dtype: fp8
layout: rcr
variant: {layer: linear, scales: rowcol, output: bf16}
problems: 16x4096x4096:bias,2048x4096x4096:bias:gelu
spaces:
  # These ship in every release, for the problems that it was not tuned on.
  - &general {family: hopper, fallback: true, pdl: true, evict_first: true, tile_m: 128, tile_n: 128, tile_k: 128, cluster_m: 2}
  - {<<: *general, swap: true, consumers: 1, cluster_m: 1, tile_m: 16, tile_n: 64, split_k: [1, 4], reduction: stream_k}

  # Each problem gets a shortlist from these, by the family's estimate.
  - &any {<<: *general, fallback: false, shortlist: 3, tile_n: {min: 64, max: 192, step: 32}, cluster_m: [1, 2], split_k: [1, 2, 4, 8], reduction: stream_k, pdl: [false, true]}
  - {<<: *any, swap: true, consumers: 1, cluster_m: 1, tile_m: [16, 32, 64], tile_n: 64}
