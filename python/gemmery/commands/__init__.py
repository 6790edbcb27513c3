"""The subcommands of `gemmery`."""
