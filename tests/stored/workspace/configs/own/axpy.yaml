kernel:
  source: axpy.c
  entry: axpy
  arguments:
    - {name: y, shape: [n], role: inout}
    - {name: x, shape: [n]}
    - {name: a, dtype: fp32, value: 2.5}
    - {name: shift, dtype: int32, value: 1}
    - n
  reference: axpy.py:reference
problems: [{n: 100}]
