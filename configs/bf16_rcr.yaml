extends: spaces/gemm.yaml
dtype: bf16
layout: rcr
