"""The comparison of a sweep's results with earlier ones."""
