kernel:
  source: package:liger_kernel/ops/swiglu.py
  entry: _swiglu_forward_kernel
  arguments:
    - {name: a, dtype: bf16, shape: [rows, n_cols]}
    - {name: b, dtype: bf16, shape: [rows, n_cols]}
    - {name: c, dtype: bf16, shape: [rows, n_cols], role: out}
    - {name: pitch, value: n_cols}
    - {name: gate, value: 1.0}
  grid: [rows]
  reference: references.py:swiglu
parameters: {BLOCK_SIZE: 1024}
restrictions: [n_cols <= BLOCK_SIZE]
problems: [{rows: 512, n_cols: 1024}]
backward: swiglu_backward.yaml
