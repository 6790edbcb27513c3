kernel:
  source: {nvidia: bias_gelu.cu, cpu: bias_gelu.cpp}
  entry: bias_gelu
  arguments:
    - {name: x, shape: [rows, width]}
    - {name: bias, shape: [width], optional: true}
    - {name: y, shape: [rows, width], role: return}
  reference: bias_gelu.py:reference
dtype: [bf16, fp32]
parameters: {THREADS: {nvidia: [128, 512]}}
problems: [{rows: 2048, width: 1024}]
