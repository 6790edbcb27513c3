extends: batches.yaml
variant: {batching: grouped}
problems: experts.yaml
