dtype: bf16
layout: rcr
variant: {op: BiasGelu}
problems: listed.json
spaces: [{family: cpu}]
