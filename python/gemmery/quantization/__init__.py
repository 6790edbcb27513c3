"""Weight-only quantisation: from a checkpoint's tensors to a packed weight, and calls on one."""
