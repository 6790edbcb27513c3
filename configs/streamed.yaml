description: Rows of A arrive while the GEMM runs. The sweep times it with all signals set.
extends: spaces/variant.yaml
variant: {streamed: true}
problems: 8192x4096x4096,8192x8192x8192
