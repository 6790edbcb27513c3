description: Forward 2-D convolution, with a bias, an activation and a residual that each call chooses.
format: 1
dtype: [bf16, fp16]
problems:
  nvidia: problems/conv.csv
  amd: problems/conv.csv
  cpu: problems/conv_cpu.csv

spaces:
  # Several waves of tiles: one consumer stores while the other multiplies.
  - &ping_pong {family: hopper_conv, ping_pong: true, tile_m: 128, tile_n: [32, 64, 128]}
  - {<<: *ping_pong, tile_m: 192, tile_n: 128}
  - {<<: *ping_pong, tile_m: 256, tile_n: 64, swap: true}

  # A wave or two, in sizes that leave few SMs idle. Multicast was slower on all of these.
  - &wide {family: hopper_conv, tile_m: 128, tile_n: [128, 160, 256]}
  - {<<: *wide, tile_m: 96, tile_n: 128, swap: true}
  - {<<: *wide, tile_m: 136, tile_n: 256, swap: true, split_k: [1, 2], reduction: cluster}

  # Few tiles and a deep K.
  - {<<: *wide, tile_n: [128, 160], split_k: 2, reduction: cluster}
  - {<<: *wide, tile_n: 128, split_k: [3, 4, 8], pdl: true}
  - {<<: *wide, tile_n: [128, 256], split_k: 8, reduction: stream_k}
  - &small {<<: *wide, tile_m: 64, tile_n: 64, consumers: 1, split_k: [1, 2], reduction: cluster}
  - {<<: *small, split_k: [4, 8], reduction: two_stage, pdl: true}

  # Wide groups, and then narrow ones.
  - {<<: *ping_pong, tile_n: [64, 128], grouped: true}
  - {<<: *wide, tile_m: 256, tile_n: 112, cluster_m: 2, grouped: true}
  - {family: hopper_narrow_conv, rows: [4, 7, 8], warps: [4, 8, 9]}

  # On Hopper this takes only the calls that the others decline. Other GPUs have not been timed.
  - {family: tile_conv, tile_n: 64}
  - &portable {family: tile_conv, arch: [amd, sm_80, sm_86, sm_89, sm_100, sm_120], tile_n: 128}
  - {<<: *portable, tile_m: 64, tile_n: 64, tile_k: 64}

  - {family: cpu_conv, block_m: [256, 1024], block_n: [256, 512]}
