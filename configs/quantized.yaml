description: Linear and gated layers with 4-bit and 8-bit weights, and 16-bit activations.
format: 1
dtype: [bf16, fp16]
variant:
  weights: [int4_g128, int4_g64, int4_g32, int8, fp8, fp8_g128, fp8_g32, mxfp4, nvfp4]
  layer: [linear, gated]
problems:
  nvidia: problems/quantized.csv
  cpu: 1x1024x1024,48x512x512

spaces:
  # A few tokens. Small weights need many warps for each row, and large ones few.
  - &gemv {family: hopper_quantized_gemv, pdl: true, lookahead: [0, 32], tile_m: 8, stages: 1, warps: 16}
  - {<<: *gemv, warps: 4, tile_n: 32}
  - {<<: *gemv, tile_m: [8, 16], stages: 2, warps: 8}
  - {<<: *gemv, tile_m: 16, warps: 8}

  # Decode: K is shared out until every SM is busy. Short rings leave room for the next launch.
  - &decode
    family: hopper_quantized
    pdl: true
    evict_first: true
    tile_m: 16
    tile_n: 128
    stages: half
    split_k: [2, 4]
    reduction: [stream_k, cluster]
    restrictions: [layer == linear]
  - &narrow {<<: *decode, tile_n: 64, consumers: 1, stages: 6, split_k: [2, 3, 4, 6], reduction: cluster}
  - {<<: *narrow, split_k: [2, 8], reduction: stream_k}
  - {<<: *decode, tile_n: 256, stages: 6, split_k: [1, 2], reduction: stream_k, restrictions: []}

  - &batch {<<: *decode, tile_m: [64, 128], stages: full, split_k: [1, 4], reduction: stream_k}
  - {<<: *batch, split_k: 2, reduction: cluster}
  # In the widest linear tile, 8-bit codes would spill.
  - {<<: *batch, tile_n: 256, split_k: [1, 2], restrictions: [tile_m == 64 or layer == gated or (weights != int8 and weights != fp8 and weights != fp8_g128 and weights != fp8_g32)]}
  - {<<: *batch, tile_m: 128, tile_n: 192, consumers: 3, split_k: [1, 2, 3], reduction: cluster}
  # The most tokens that a tile can have, for the formats that are slowest to unpack.
  - {<<: *batch, tile_m: 256, split_k: [1, 4], reduction: [stream_k, cluster], restrictions: [layer == linear, weights != int4_g128 and weights != int4_g64]}
  # A small weight has too few wide tiles for the SMs.
  - {<<: *batch, tile_m: 128, tile_n: 64, consumers: 1, split_k: [1, 2], reduction: cluster}

  - family: cpu_quantized
