description: B is reordered once, and then bypasses shared memory.
format: 1
dtype: bf16
layout: rcr
variant: {preshuffle: 16x32}
problems: 16x4096x4096,1024x4096x4096
spaces:
  - family: tile
    pipeline: preshufflev2
    scheduler: default
    pad_m: true
    pad_n: true
    pad_k: true
    tile_m: [64, 128]
    tile_n: [64, 128]
    tile_k: 64
    warp_m: 1
    warp_n: 4
    warp_tile_m: 16
    warp_tile_n: 16
    warp_tile_k: 32
    split_k: [1, 4]
