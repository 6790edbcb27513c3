"""Compilers: finding them, their identity and flags, and running them."""
