"""Reads, checks and expands sweeps and problem lists."""
