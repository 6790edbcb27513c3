extends: spaces/gemm.yaml
dtype: fp16
layout: ccr
