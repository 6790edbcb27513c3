# The spaces and problems that the eight plain sweeps and the layers' share. docs/sweeps.md has the format.
format: 1

problems:
  nvidia: ../problems/headline.csv
  amd: ../problems/headline.csv
  cpu: ../problems/cpu.csv

spaces:
  # Many tiles: the widest wgmma, in widths that leave few SMs idle in the last wave.
  - &wide
    family: hopper
    pdl: true
    evict_first: true
    tile_m: 128
    tile_n: [208, 224, 256]
    cluster_m: [1, 2]
  - {<<: *wide, tile_n: [208, 256], cluster_m: 1, cluster_n: 2}
  - {<<: *wide, tile_n: 256, cluster_m: 2, order: 8}
  - {<<: *wide, tile_n: 256, cluster_m: 2, split_k: [2, 4], reduction: stream_k}
  - {<<: *wide, tile_m: 256, tile_n: [128, 160, 192], cluster_m: 1, cluster_n: 2}
  - {<<: *wide, tile_m: [144, 160], tile_n: 256, cluster_m: 2, swap: true, evict_first: false}
  - {<<: *wide, tile_m: 144, tile_n: 256, cluster_m: 1, swap: true, evict_first: false, order: 2, lookahead: 32}

  # A few waves, a short K or an unaligned C: one consumer stores while the other multiplies.
  - &ping_pong {family: hopper, pdl: true, ping_pong: true, tile_m: 128, tile_n: [128, 160, 176, 192], cluster_m: [1, 2]}
  - {<<: *ping_pong, tile_n: [96, 112], cluster_m: 2}
  - {<<: *ping_pong, tile_m: 192, tile_n: 128, cluster_m: 1}

  # One wave: no tile follows, so one consumer with more staging buffers finishes first.
  - &single {family: hopper, pdl: true, consumers: 1, tile_m: 128, tile_n: [128, 192], cluster_m: 2}
  - {<<: *single, tile_n: 128, swap: [false, true], order: [2, 32], lookahead: [32, 96]}
  - {<<: *single, tile_m: 64, tile_n: [64, 96, 112, 128], tile_k: [64, 128], lookahead: 192}
  - {<<: *single, tile_m: 64, tile_n: 112, lookahead: [96, 192], evict_first: true}
  # A few microseconds: leave room for the next launch, and let it prefetch all that it needs.
  - {<<: *single, tile_m: 64, tile_n: [64, 128], cluster_m: 1, stages: half, lookahead: 384}
  - {<<: *single, tile_n: 64, consumers: 2, cluster_m: 1, stages: half, lookahead: 384, order: 4}

  # Small models, behind a kernel that does not hand over early, where `pdl` only costs. Tiles that
  # fill one or two waves are fastest with no cluster, in narrow bands.
  - &short {family: hopper, pdl: false, evict_first: true, order: 4, tile_m: 128, tile_n: [64, 96, 112, 128, 144, 192]}
  - {<<: *short, tile_n: [72, 80], evict_first: [false, true]}
  - {<<: *short, tile_m: 72, tile_n: 128, swap: true}
  - {<<: *short, tile_n: [96, 128, 160], ping_pong: true}
  - {<<: *short, tile_n: [128, 192], ping_pong: true, evict_first: false}
  - {<<: *short, tile_m: 64, tile_n: [96, 192], ping_pong: true, order: 8}
  - {<<: *short, tile_m: 64, tile_n: 128, ping_pong: true, evict_first: false}
  - &low {<<: *short, tile_m: 64, tile_n: [96, 144], consumers: 1}
  - {<<: *low, tile_n: [16, 48, 64], tile_k: 128, pdl: true}
  - {<<: *low, tile_n: [64, 96], tile_k: 128, cluster_m: 2}
  - {<<: *low, tile_n: 112, cluster_m: 2}
  - {<<: *low, tile_n: 80, tile_k: 128, split_k: [1, 2], reduction: stream_k}

  # M up to 64: stream the weights.
  - &streaming
    <<: *single
    evict_first: [false, true]
    tile_m: 64
    tile_n: [32, 48, 112]
    tile_k: 128
    cluster_m: 1
    cluster_n: [1, 2]
  - {<<: *streaming, tile_n: [32, 48], cluster_n: 2, evict_first: true, pdl: false}
  - &swapped {<<: *streaming, swap: true, tile_m: [16, 32, 64], tile_n: 64, cluster_n: 1, lookahead: [96, 160]}
  - {<<: *swapped, tile_m: [16, 64], evict_first: true, lookahead: 96, split_k: [2, 4], reduction: stream_k}
  - {<<: *swapped, tile_m: 32, evict_first: true, lookahead: 96, split_k: [4, 8]}
  - &narrow_n {<<: *swapped, tile_m: 16, evict_first: true, lookahead: 96, split_k: 4, reduction: cluster}
  - {<<: *narrow_n, swap: false, tile_m: 64, tile_n: 16}
  # A gated layer needs 64 lines of each of its two weights.
  - {<<: *swapped, tile_m: [16, 32, 64], tile_n: 128, tile_k: 64, evict_first: true, lookahead: 96, split_k: [1, 2], reduction: stream_k, restrictions: [layer == gated]}

  # A few tokens, with the least fixed cost.
  - &gemv {family: hopper_gemv, pdl: true, lookahead: [0, 32], tile_m: [8, 16], tile_n: 8, warps: [4, 8, 16]}
  - {<<: *gemv, tile_n: 16, warps: 8}

  # Few tiles and a deep K.
  - &deep {<<: *single, tile_n: 128, consumers: 2, evict_first: true, split_k: [2, 3, 5, 8, 11, 16, 22]}
  - {<<: *deep, tile_m: 64, tile_n: 64, consumers: 1, split_k: [2, 4, 8]}
  - {<<: *deep, tile_m: 64, tile_k: 128, consumers: 1, cluster_m: 1, swap: true, split_k: [8, 16], lookahead: 32}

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
