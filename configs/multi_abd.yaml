description: E = (A0 + A1) (B0 + B1) * D0.
extends: spaces/variant.yaml
variant: {a_op: AddScale, a_tensors: 2, b_op: AddScale, b_tensors: 2, op: MultiDMultiply, d_tensors: 1}
problems: 2048x2048x1024
