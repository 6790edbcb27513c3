"""A mixture of experts, from routed tokens to their weighted sum. It is a declared operation."""

from gemmery.operations.experts.declaration import EXPERTS

__all__ = ["EXPERTS"]
