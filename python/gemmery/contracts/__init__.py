"""The contracts that operations and devices meet. It imports nothing that builds on them."""
