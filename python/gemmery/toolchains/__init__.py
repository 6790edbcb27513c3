"""Finds compilers, chooses their flags, runs them, and tracks the files that they read."""
