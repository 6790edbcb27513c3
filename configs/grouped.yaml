description: Uneven groups in one launch, as in a mixture of experts.
extends: spaces/variant.yaml
variant: {batching: grouped}
problems:
  nvidia: &gpu problems/experts.yaml
  amd: *gpu
  cpu: 100x256x256+0x256x256+37x256x256+200x256x256
