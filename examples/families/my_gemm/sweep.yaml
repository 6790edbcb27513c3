dtype: bf16
layout: rcr
problems: 256x256x256,33x200x77
spaces:
  - family: my_gemm
    rows: [1, 4]
    columns: [4, 32]
