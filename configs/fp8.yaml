description: e4m3 inputs with scales, and a bf16 output.
format: 1
dtype: fp8
layout: rcr
variant:
  - {scales: tensor, accumulation: [promoted, fast], output: bf16}
  - {scales: [rowcol, block], output: bf16}
problems: 4096x4096x4096,8192x8192x8192
spaces:
  # Promoted sums need registers for one step's besides, which rules out the first space.
  - &hopper {family: hopper, pdl: true, evict_first: true, tile_m: 128, tile_n: 256, tile_k: 128, cluster_m: 2}
  - {<<: *hopper, tile_m: 256, tile_n: 128, cluster_m: 1, cluster_n: 2, order: [8, 16]}
  - {<<: *hopper, tile_n: [128, 192]}

  - family: tile
    arch: [sm_89, sm_100, sm_120, gfx942, gfx950]
    pipeline: compv4
    pad_m: true
    pad_n: true
    pad_k: true
    tile_m: [64, 128]
    tile_n: 64
    tile_k: 128
    warp_tile_k: 32
