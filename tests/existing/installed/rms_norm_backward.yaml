kernel:
  source: package:liger_kernel/ops/rms_norm.py
  entry: _rms_norm_backward_kernel
  arguments:
    - {name: dy, dtype: bf16, shape: [rows, width]}
    - dy.stride(0)
    - {name: dx, dtype: bf16, shape: [rows, width], role: out}
    - dx.stride(0)
    - {name: x, dtype: bf16, shape: [rows, width]}
    - x.stride(0)
    - {name: w, dtype: bf16, shape: [width]}
    - w.stride(0)
    - {name: rstd, shape: [rows]}
    - rstd.stride(0)
    - {name: dw, shape: ["ceil_div(rows, ROWS)", width], role: out, reduce: sum}
    - width
    - rows
    - width
    - {name: offset, value: 0.0}
    - ROWS
  grid: ["ceil_div(rows, ROWS)"]
parameters: {ROWS: 4, X_dtype: tl.bfloat16, casting_mode: 1, elementwise_affine: true, BLOCK_SIZE: 1024}
restrictions: [width <= BLOCK_SIZE]
