"""Gemmery's own operations that an existing kernel may implement."""

from gemmery.contracts.operation import Operation
from gemmery.operations.gemm import GEMM

_OF_GEMM = {
    **dict.fromkeys(("A", "B", "C"), ""),
    **dict.fromkeys(("lda", "ldb", "ldc"), "int32"),
    **dict.fromkeys(("alpha", "beta"), "fp32"),
}
# Each with what it can pass to the kernel besides its sizes, and each number's dtype.
WRAPPABLE: dict[str, tuple[Operation, dict[str, str]]] = {GEMM.name: (GEMM, _OF_GEMM)}
