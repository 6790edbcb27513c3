kernel:
  source: layer_norm.cu
  entry: layer_norm
  arguments:
    - {name: y, shape: [rows, width], role: out}
    - {name: x, shape: [rows, width]}
    - {name: weight, shape: [width]}
    - {name: bias, shape: [width]}
    - {name: mean, shape: [rows], role: out}
    - {name: rstd, shape: [rows], role: out}
    - width
    - {name: eps, value: 1e-5}
  grid: [rows]
  block: [32]
  reference: layer_norm.py
restrictions: [rows <= 256, width <= 1024]
problems: [{rows: 4, width: 64}]
