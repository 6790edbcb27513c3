kernel:
  source: package:fla/modules/norm/l2norm.py
  entry: l2norm_fwd_kernel
  arguments:
    - {name: x, dtype: bf16, shape: [rows, D]}
    - {name: y, dtype: bf16, shape: [rows, D], role: out}
    - {name: rstd, shape: [rows], role: out}
    - {name: eps, value: 1e-6}
    - rows
  grid: ["ceil_div(rows, BT)"]
  reference: references.py:l2_norm
parameters: {BD: 128}
restrictions: [D <= BD, BT == 16, num_warps == 4]
problems: [{rows: 4096, D: 128}]
