description: Strided batches.
extends: spaces/variant.yaml
variant: {batching: batched}
problems:
  nvidia: &gpu 1024x1024x1024@32,128x128x512@256
  amd: *gpu
  cpu: 128x128x128@16
