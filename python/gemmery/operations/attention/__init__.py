"""Forward attention: a declared operation whose problems also state a mask."""

from gemmery.operations.attention.declaration import ATTENTION

__all__ = ["ATTENTION"]
