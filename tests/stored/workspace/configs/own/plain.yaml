description: A plain GEMM, with each way to give a parameter's values.
format: 1
dtype: bf16
layout: [rcr]
problems: {cpu: sheet.csv, nvidia: 4096x4096x4096}
release_name: plain
release_version: "1.2"
spaces:
  - {family: cpu, micro_m: {min: 2, max: 4, step: 1, exclude: [3]}, block_m: {values: [48]}}
  - {family: hopper, tile_m: 128, tile_n: 128}
