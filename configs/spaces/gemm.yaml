# The spaces and problems that the eight plain sweeps and the layers' share. docs/sweeps.md has the format.
format: 1

problems:
  nvidia: ../problems/headline.csv
  amd: ../problems/headline.csv
  cpu: ../problems/cpu.csv

spaces:
  # Hopper. These few ship in every release, for the problems that it was not tuned on.
  - &general {family: hopper, fallback: true, pdl: true, evict_first: true, tile_m: 128, tile_n: 256, cluster_m: 2, split_k: [1, 2], reduction: stream_k}
  - {<<: *general, swap: true, tile_m: [144, 160], split_k: 1}
  - &short {<<: *general, pdl: false, order: 8, cluster_m: 1, split_k: 1, tile_n: [128, 160, 192], ping_pong: true}
  - {<<: *short, order: 4, tile_m: 64, tile_n: [96, 128, 144, 160, 192]}
  - {<<: *short, tile_m: 64, tile_n: 128, pdl: true, split_k: [11, 22], reduction: two_stage}
  - {<<: *short, ping_pong: false, tile_n: [176, 208, 240]}
  - {<<: *short, ping_pong: false, tile_n: 112, order: 4, split_k: [1, 2, 4], reduction: cluster}
  - &few_tiles {<<: *short, ping_pong: false, consumers: 1, tile_m: 64, tile_n: 32, tile_k: 128, split_k: [1, 2, 3, 6], reduction: cluster}
  - {<<: *few_tiles, tile_n: [48, 64], split_k: [1, 2]}
  - {<<: *few_tiles, tile_n: 64, pdl: true, split_k: 8, reduction: two_stage}
  - {<<: *few_tiles, swap: true, tile_m: 32, tile_n: [64, 128], pdl: true, split_k: [1, 2], reduction: stream_k, restrictions: [tile_n == 64 or layer == gated]}
  - {family: hopper_gemv, fallback: true, pdl: true, tile_m: [8, 16], tile_n: 8}

  # Each problem gets a shortlist from each form of kernel whose estimate is near the best.
  - &cooperative
    family: hopper
    shortlist: 2
    tile_m: 128
    tile_n: {min: 32, max: 256, step: 16}
    split_k: [1, 2, 3, 4, 6, 8, 11, 16, 22, 32]
    reduction: [stream_k, cluster, two_stage]
    order: [2, 4, 16]
    pdl: [false, true]
    evict_first: true
  - &multicast {<<: *cooperative, shortlist: 1, tile_n: {min: 96, max: 256, step: 16}, cluster_m: 2, order: [4, 8, 16]}
  - {<<: *multicast, tile_m: [128, 256], tile_n: {min: 64, max: 256, step: 32}, cluster_m: 1, cluster_n: 2, shortlist: 2}
  - {<<: *multicast, tile_n: [128, 192], consumers: 1}
  - {<<: *multicast, tile_m: [64, 128], tile_n: {min: 96, max: 192, step: 16}, cluster_m: [1, 2], ping_pong: true, shortlist: 2}
  - {<<: *cooperative, consumers: 1, tile_m: 64, tile_n: {min: 16, max: 128, step: 16}, tile_k: 128}
  - {<<: *multicast, consumers: 1, tile_m: 64, tile_n: {min: 64, max: 192, step: 16}, cluster_m: [1, 2]}
  # Swapped, a tile's height can follow M.
  - {<<: *cooperative, swap: true, consumers: 1, tile_m: [16, 32, 48, 64, 96], tile_n: [64, 128], tile_k: 128, shortlist: 1}
  - {<<: *multicast, swap: true, tile_m: [80, 112, 144, 160, 208], tile_n: [128, 256], cluster_m: [1, 2]}
  - {<<: *multicast, swap: true, tile_m: {min: 104, max: 152, step: 16}, tile_n: [128, 256], cluster_m: [1, 2]}
  - {family: hopper_gemv, shortlist: 3, tile_m: [8, 16, 32], tile_n: [8, 16], warps: [4, 8, 16], pdl: [false, true], lookahead: [0, 32]}

  # NVIDIA GPUs other than Hopper. Those with 99 KB of shared memory reject the largest tiles.
  - &ampere
    family: tile
    arch: [sm_80, sm_86, sm_89, sm_100, sm_120]
    pipeline: comp_async
    warp_tile_m: 16
    warp_tile_n: 16
    pad_m: true
    pad_n: true
    pad_k: true
    tile_m: 128
    tile_n: [64, 128]
    tile_k: [32, 64]
  - &whole_tiles {<<: *ampere, pad_m: false, pad_n: false, pad_k: false, tile_n: 128}
  - {<<: *whole_tiles, tile_n: 256, warp_n: 4, order: [8, 16]}
  - {<<: *whole_tiles, tile_m: 256, warp_m: 4}
  - {<<: *ampere, tile_m: 64, tile_n: [64, 128], tile_k: 64, split_k: [1, 2, 4, 8]}
  - {<<: *ampere, tile_m: [16, 32], tile_n: 64, tile_k: 128, warp_m: 1, warp_n: 4, split_k: [1, 2, 4]}

  # AMD. No time has been measured there, so these follow the usual shapes rather than results.
  - &instinct
    family: tile
    arch: amd
    pad_m: true
    pad_n: true
    pad_k: true
    tile_m: 128
    tile_n: 128
    tile_k: 64
  - {<<: *instinct, pipeline: compv4, tile_k: 32}
  - &large {<<: *instinct, pad_m: false, pad_n: false, pad_k: false, tile_m: 256, persistent: true}
  - {<<: *large, tile_n: 256, tile_k: 32, persistent: false}
  - {<<: *large, pipeline: compv4, tile_k: 32, persistent: false}  # 256 wide, it can spill
  - &narrow {<<: *instinct, pipeline: mem, tile_m: 64, tile_n: 64, split_k: [1, 2, 4, 8]}
  - {<<: *narrow, scheduler: [intrawave, interwave], tile_m: 16, tile_k: 128, warp_m: 1, warp_n: 4, warp_tile_m: 16, warp_tile_n: 16, warp_tile_k: 32}

  # The cpu: tiles in vector registers, AMX's tile, and no packing for few rows.
  - {family: cpu, block_n: [128, 512], block_k: [256, 512], micro_m: 6, micro_vectors: [2, 4]}
  - {family: cpu, block_n: [256, 512], micro_m: 4, micro_vectors: 3}
  - {family: cpu, block_n: [256, 512], block_k: [512, 1024], micro_m: 32}
  - {family: cpu, packed: false, block_n: 2048, block_k: 1024, micro_m: 4, micro_vectors: [2, 4]}
