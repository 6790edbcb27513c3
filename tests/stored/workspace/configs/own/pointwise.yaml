dtype: fp32
layout: rrr
variant: {op: add, output: fp32}
problems: 8x16
spaces: [{family: elementwise}]
