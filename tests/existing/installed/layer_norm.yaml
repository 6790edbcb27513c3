kernel:
  source: package:liger_kernel/ops/layer_norm.py
  entry: _layer_norm_forward_kernel
  arguments:
    - {name: y, dtype: bf16, shape: [rows, width], role: out}
    - y.stride(0)
    - {name: x, dtype: bf16, shape: [rows, width]}
    - x.stride(0)
    - {name: w, dtype: bf16, shape: [width]}
    - w.strides
    - {name: b, dtype: bf16, shape: [width]}
    - b.strides
    - {name: mean, shape: [rows], role: out}
    - mean.strides
    - {name: rstd, shape: [rows], role: out}
    - rstd.strides
    - width
    - {name: eps, value: 1e-5}
  grid: [rows]
  reference: references.py:layer_norm
parameters: {BLOCK_SIZE: 1024}
restrictions: [width <= BLOCK_SIZE]
problems: [{rows: 512, width: 1000}]
