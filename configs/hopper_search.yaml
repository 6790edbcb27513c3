# Far more Hopper kernels than are worth sweeping: scons sweep=hopper_search budget=3m.
# docs/search.md explains how they are searched.
format: 1
dtype: bf16
layout: rcr
problems: problems/other_models.csv
start_from: bf16_rcr.yaml

spaces:
  - &any
    family: hopper
    tile_m: [64, 128, 192, 256]
    tile_n: {min: 16, max: 256, step: 8}
    tile_k: [64, 128]
    consumers: [1, 2]
    ping_pong: [false, true]
    cluster_m: [1, 2]
    cluster_n: [1, 2]
    stages: [full, half, 4, 5, 6]
    split_k: [1, 2, 3, 4, 5, 6, 8, 11, 16, 22, 32]
    reduction: [two_stage, stream_k, cluster]
    order: [2, 4, 8, 16, 32]
    pdl: [false, true]
    lookahead: [32, 96, 160, 192, 384]
    evict_first: [false, true]
  # Swapped, a tile's height can follow M in small steps.
  - {<<: *any, swap: true, tile_m: {min: 16, max: 256, step: 8}, tile_n: [64, 128, 192, 256]}
  - {family: hopper_gemv, tile_m: [8, 16, 32], tile_n: [8, 16, 32], tile_k: [64, 128, 256], warps: [4, 8, 16], pdl: [false, true], lookahead: [0, 32]}
