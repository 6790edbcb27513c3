"""Weight-only quantisation: from a checkpoint's tensors, or a dense weight, to a packed one."""
