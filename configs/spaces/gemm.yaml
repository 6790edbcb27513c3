format: 1
problems:
  nvidia: ../problems/headline.csv
  cpu: ../problems/cpu.csv
spaces:
  - family: hopper
    tile_m: 128
    tile_n: [256, 208]
    cluster_m: 2
  - {family: hopper, tile_m: 256, tile_n: [160, 192], cluster_n: 2}
  - {family: hopper, tile_m: 144, tile_n: 256, cluster_m: 2, swap: true}
  - {family: hopper, tile_m: 16, tile_n: 64, swap: true, consumers: 1, stages: half}
  - {family: hopper, tile_m: 128, tile_n: 128, ping_pong: [true, false], stages: [half]}

  - family: cpu
    block_m: 1024
    block_n: [256, 512]
    block_k: [256, 384]
    micro_m: [4, 6, 12]
    micro_vectors: [2, 4]
