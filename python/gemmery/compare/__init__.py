"""Judges a sweep's results against earlier ones."""
