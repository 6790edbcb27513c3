kernel:
  source: package:liger_kernel/ops/swiglu.py
  entry: _swiglu_backward_kernel
  arguments:
    - {name: dc, dtype: bf16, shape: [rows, n_cols]}
    - {name: a, dtype: bf16, shape: [rows, n_cols], role: inout}
    - {name: b, dtype: bf16, shape: [rows, n_cols], role: inout}
    - {name: pitch, value: n_cols}
    - {name: gate, value: 1.0}
  grid: [rows]
parameters: {BLOCK_SIZE: 1024}
restrictions: [n_cols <= BLOCK_SIZE]
