kernel:
  source: package:liger_kernel/ops/rms_norm.py
  entry: _rms_norm_forward_kernel
  arguments:
    - {name: y, dtype: bf16, shape: [rows, width], role: out}
    - y.stride(0)
    - {name: x, dtype: bf16, shape: [rows, width]}
    - x.stride(0)
    - {name: w, dtype: bf16, shape: [width]}
    - w.stride(0)
    - {name: rstd, shape: [rows], role: out}
    - rstd.stride(0)
    - width
    - {name: eps, value: 1e-6}
    - {name: offset, value: 0.0}
  grid: [rows]
  reference: references.py:rms_norm
parameters: {casting_mode: 1, elementwise_affine: true, BLOCK_SIZE: 1024, num_warps: 4}
restrictions: [width <= BLOCK_SIZE]
problems: [{rows: 512, width: 1024}]
backward: rms_norm_backward.yaml
