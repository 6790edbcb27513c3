kernel:
  source: softmax.py
  entry: softmax
  arguments:
    - {name: y, dtype: bf16, shape: [rows, width], role: out}
    - {name: x, dtype: bf16, shape: [rows, width]}
    - y.stride(0)
    - x.stride(0)
    - width
  grid: [rows]
  reference: softmax.py:reference
problems: [{rows: 4096, width: 4096}]
