description: Fused epilogues.
extends: spaces/variant.yaml
variant: {op: [AddMultiply, BiasGelu]}
problems:
  nvidia: &gpu 4096x4096x1024,512x4096x4096
  amd: *gpu
  cpu: 512x512x256
