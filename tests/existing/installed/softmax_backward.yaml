kernel:
  source: package:liger_kernel/ops/softmax.py
  entry: _softmax_single_block_backward_kernel
  arguments:
    - {name: dy, shape: [rows, width]}
    - dy.stride(0)
    - {name: y, shape: [rows, width]}
    - y.stride(0)
    - {name: dx, shape: [rows, width], role: out}
    - dx.stride(0)
    - width
  grid: [rows]
parameters: {BLOCK_SIZE: 1024}
restrictions: [width <= BLOCK_SIZE]
