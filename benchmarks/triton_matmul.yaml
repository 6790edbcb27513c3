dtype: bf16
layout: rcr
kernel:
  source: triton_matmul.py
  entry: matmul
  operation: gemm
  arguments: [A, B, C, M, N, K, A.strides, B.strides, C.strides]
  grid: ["ceil_div(M, BM) * ceil_div(N, BN)"]
problems: 4096x4096x4096
