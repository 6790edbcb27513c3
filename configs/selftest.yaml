description: Each path through the plain GEMM kernels, for `gemmery selftest`.
format: 1
dtype: [fp16, bf16]
layout: [rcr, rrr, crr, ccr]
problems: 512x512x512
spaces:
  - {family: hopper, pdl: true, tile_m: 128, tile_n: 256, cluster_m: 2, split_k: [1, 2], reduction: [two_stage, stream_k]}
  - {family: hopper, tile_m: 64, tile_n: 128, swap: true, ping_pong: true}

  - &tile
    family: tile
    pipeline: [mem, compv3, compv4]
    scheduler: [intrawave, interwave]
    pad_m: true
    pad_n: true
    pad_k: true
    tile_m: 64
    tile_n: 128
    tile_k: 32
    split_k: [1, 2]
  - {<<: *tile, pipeline: [compv3, comp_async], epilogue: default, persistent: true, warp_tile_m: 16, warp_tile_n: 16}

  - {family: cpu, block_m: 48, block_n: 96, block_k: 64}
