"""GEMM, C = A B, and its variants."""

from gemmery.operations.gemm.operation import GEMM, Gemm
from gemmery.operations.gemm.variant import FP8

__all__ = ["FP8", "GEMM", "Gemm"]
