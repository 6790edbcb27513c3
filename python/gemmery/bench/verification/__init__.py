"""Decides whether a kernel is correct. This code runs in a worker, and names no operation."""
