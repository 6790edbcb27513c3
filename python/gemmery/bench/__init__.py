"""Verifies and times kernels in worker processes, and stores the results."""
