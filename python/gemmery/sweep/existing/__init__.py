"""Turns a sweep's `kernel` block, which describes a user's source, into a family and operation."""
