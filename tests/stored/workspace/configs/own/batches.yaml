extends: plain.yaml
variant: {batching: batched}
problems: [{M: 4, N: 8, K: 16, batch_count: 3}, 2x8x8@5]
spaces: [{family: cpu}]
