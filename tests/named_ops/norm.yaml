description: Normalises each row, as in "x \ rstd".
release_name: norms
kernel:
  source: norm.c
  entry: layer_norm
  arguments:
    - {name: y, shape: [rows, width], role: out}
    - {name: x, shape: [rows, width]}
    - {name: weight, shape: [width]}
    - {name: bias, shape: [width]}
    - {name: mean, shape: [rows], role: out}
    - {name: rstd, shape: [rows], role: out}
    - rows
    - width
    - {name: eps, value: 1e-5}
  reference: norm.py:layer_norm
restrictions: [rows <= 64, width <= 64]  # which keeps the trials short
problems: [{rows: 4, width: 64}]
backward:
  kernel:
    source: norm.c
    entry: layer_norm_backward
    arguments:
      - {name: dy, shape: [rows, width]}
      - {name: x, shape: [rows, width]}
      - {name: weight, shape: [width]}
      - {name: mean, shape: [rows]}
      - {name: rstd, shape: [rows]}
      - {name: dx, shape: [rows, width], role: out}
      - {name: dweight, shape: [width], role: out}
      - {name: dbias, shape: [width], role: out}
      - rows
      - width
    reference: norm.py:layer_norm_backward
  parameters: {BUG: 0}
  restrictions: [rows <= 64, width <= 64]
also:
  - kernel:
      source: norm.c
      entry: scale_up
      arguments: [{name: y, shape: [n], role: inout}, n, {name: times, dtype: int64, value: 2}]
      reference: norm.py:scale_up
    restrictions: [n <= 64]
    problems: 64
