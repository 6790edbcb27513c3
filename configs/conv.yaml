description: Forward 2-D convolution, with a bias, an activation and a residual that each call chooses.
format: 1
dtype: [bf16, fp16]
problems:
  nvidia: problems/conv.csv
  amd: problems/conv.csv
  cpu: problems/conv_cpu.csv

spaces:
  - &wide {family: hopper_conv, tile_m: 128, tile_n: [160, 256], cluster_m: 2}
  - {<<: *wide, tile_m: [96, 192], tile_n: 128, swap: true}
  - {<<: *wide, tile_n: 128, ping_pong: true, grouped: [false, true]}
  - {family: hopper_conv, tile_m: 64, tile_n: 64, consumers: 1, split_k: [1, 4, 8], reduction: cluster}
  - {family: hopper_narrow_conv, rows: [4, 7], warps: [4, 9]}
  - {family: tile_conv, arch: sm_90a, tile_n: 64}
  - {family: tile_conv, arch: [amd, sm_80, sm_86, sm_89, sm_100, sm_120], tile_m: [64, 128], tile_n: [64, 128], tile_k: [32, 64]}
  - {family: cpu_conv, block_m: [256, 1024], block_n: [256, 512]}
