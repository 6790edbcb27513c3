release_name: pools
kernel:
  source: pool.c
  entry: pool
  sizes: [m, d, copies]
  arguments:
    - {name: y, shape: [m * copies], role: out}
    - {name: x, shape: [m, 2 * d]}
    - {name: bias, shape: [m], optional: true}
    - m
    - d
    - copies
  reference: pool.py
restrictions: &small [m <= 32, d <= 32, copies <= 8]
problems: 4x8x2
backward:
  kernel:
    source: pool.c
    entry: pool_backward
    arguments:
      - {name: dx, shape: [m, 2 * d], role: out}
      - {name: dy, shape: [m * copies]}
      - {name: dbias, shape: [m], role: inout}
      - m
      - d
      - copies
  restrictions: *small
