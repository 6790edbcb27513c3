kernel:
  source: package:liger_kernel/ops/softmax.py
  entry: _softmax_single_block_forward_kernel
  arguments:
    - {name: y, shape: [rows, width], role: out}
    - y.stride(0)
    - {name: x, shape: [rows, width]}
    - x.stride(0)
    - width
  grid: [rows]
  reference: references.py:softmax
parameters: {BLOCK_SIZE: 1024}
restrictions: [width <= BLOCK_SIZE]
problems: [{rows: 512, width: 1024}]
backward: softmax_backward.yaml
