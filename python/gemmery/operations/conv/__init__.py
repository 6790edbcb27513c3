"""Forward 2-D convolution. It is declared as a user's own operation would be."""

from gemmery.operations.conv.declaration import CONV

__all__ = ["CONV"]
