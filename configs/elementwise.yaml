description: Convert, square and add, from each of three types to each.
format: 1
dtype: [fp32, fp16, bf16]
layout: rrr
variant: {op: [convert, square, add], output: [fp32, fp16, bf16]}
problems:
  nvidia: &gpu 4096x4096
  amd: *gpu
  cpu: 1024x1024
spaces:
  - family: elementwise
