"""Compiles Triton kernels ahead of time, in a process of their own."""
