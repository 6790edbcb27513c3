"""What the `gemmery` command does, beside the build."""
