"""Verifies and times kernels, in worker processes, and keeps the results."""
