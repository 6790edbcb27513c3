"""The names that a user's own family, operation or elementwise op imports."""

from typing import Any

from gemmery.archs import ARCHS, Arch
from gemmery.codegen.instructions import Wgmma
from gemmery.contracts.operands import Array
from gemmery.contracts.ops import Op
from gemmery.contracts.parameters import Parameter
from gemmery.contracts.signature import Scalar
from gemmery.contracts.tolerance import Tolerance
from gemmery.families import Family, Options, Point, Tiling
from gemmery.operations import SHIPPED, shipped_operation
from gemmery.operations.declared.functions import PyTorch
from gemmery.operations.declared.operation import declare_operation
from gemmery.operations.declared.tensors import Free, Indices, Tensor, Uniform
from gemmery.operations.declared.variants import declare_variants
from gemmery.operations.gemm import FP8, Gemm

__all__ = [
    "ARCHS", "FP8", "Arch", "Array", "Family", "Free", "Gemm", "Indices", "Op", "Options",
    "Parameter", "Point", "PyTorch", "Scalar", "Tensor", "Tiling", "Tolerance", "Uniform", "Wgmma",
    "declare_operation", "declare_variants",
]  # fmt: skip
__all__ += [name.upper() for name in SHIPPED]


def __getattr__(name: str) -> Any:
    """Imports a shipped operation, such as GEMM or ATTENTION, when it is first used."""
    if name in __all__:
        return shipped_operation(name.lower())
    if name in ("Operation", "Case", "Operand"):
        raise ImportError(
            f"gemmery.authoring no longer has {name}, because an operation is now written with "
            'declare_operation. CHANGELOG.md gives the steps, under "An operation as a class"'
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
