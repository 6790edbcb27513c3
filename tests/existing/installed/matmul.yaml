dtype: bf16
layout: rcr
kernel:
  source: package:fla/ops/utils/matmul.py
  entry: matmul_kernel
  operation: gemm
  arguments: [A, B, C, None, None, None, M, N, K, "0", A.strides, B.strides, "0", C.strides]
  grid: [1, "ceil_div(M, BM)", "ceil_div(N, BN)"]
parameters: {ACTIVATION: None, HAS_INPUT: false, ALLOW_TF32: true}
restrictions: [BM == 128, BN == 128]
spaces: [{family: hopper, tile_m: 128, tile_n: 128}]
problems: 1024x1024x1024
