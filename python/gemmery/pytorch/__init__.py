"""Calls on PyTorch's tensors. Only `coverage` can be imported without PyTorch."""
