# The spaces and problems that the eight shipped sweeps share. docs/sweeps.md has the format.
format: 1

problems:
  nvidia: ../problems/headline.csv
  cpu: ../problems/cpu.csv

spaces:
  # Many tiles: the widest wgmma, in widths that leave few multiprocessors idle in the last wave.
  - &hopper {family: hopper, pdl: true, tile_m: 128, tile_n: [128, 192, 208, 224, 240, 256], cluster_m: 2}
  - {<<: *hopper, tile_n: 256, split_k: [2, 4], reduction: stream_k}
  - {<<: *hopper, tile_n: [240, 256], order: 8}
  - {<<: *hopper, tile_n: [208, 256], cluster_m: 1, cluster_n: [1, 2]}
  - {<<: *hopper, tile_n: 256, cluster_n: 2}
  - {<<: *hopper, tile_m: 256, tile_n: [128, 160, 192], cluster_m: 1, cluster_n: 2}
  - {<<: *hopper, tile_m: [144, 160], tile_n: 256, swap: true}
  # Short K, or an output that TMA cannot address: one team stores while the other multiplies.
  - {<<: *hopper, tile_n: [128, 176, 192], cluster_m: [1, 2], ping_pong: true}

  # About one wave of tiles.
  - {<<: *hopper, tile_n: [64, 96, 128, 224], cluster_m: 1}
  - {<<: *hopper, tile_n: [96, 112], cluster_m: 2}
  - {<<: *hopper, tile_n: 64, cluster_m: 1, stages: half, lookahead: 384}
  - &narrow {family: hopper, pdl: true, consumers: 1, tile_m: 64, tile_n: [64, 96, 112, 128], cluster_m: 2}
  - {<<: *narrow, tile_n: [64, 128], cluster_m: 1, stages: half, lookahead: 384}

  # M up to 64: stream the weights, and let the next launch start beside this one.
  - {<<: *narrow, tile_n: [32, 48, 112], tile_k: 128, cluster_m: 1, cluster_n: [1, 2]}
  - &swapped {<<: *narrow, swap: true, tile_m: [16, 32, 64], tile_n: 64, tile_k: 128, cluster_m: 1, stages: [half, full], lookahead: [96, 160]}
  - {<<: *swapped, tile_m: [16, 64], stages: full, lookahead: 96, split_k: [2, 4], reduction: stream_k}
  - {<<: *swapped, tile_m: [16, 64], tile_n: 128, tile_k: 64, consumers: 2, stages: full}

  # Few tiles and a deep K.
  - {<<: *hopper, tile_n: 128, tile_k: [64, 128], split_k: [2, 4, 8, 16, 32]}
  - {<<: *narrow, tile_n: [64, 128], split_k: [2, 4, 8, 16]}

  - family: cpu
    block_m: 1024
    block_n: [256, 512]
    block_k: 256
    micro_m: [4, 6, 12]
    micro_vectors: [2, 3, 4]
  - {family: cpu, block_n: 128, micro_m: [4, 6], micro_vectors: 2}
