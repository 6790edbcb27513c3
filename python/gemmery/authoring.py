"""What a user's own family, operation or elementwise op is written against."""

from gemmery.archs import ARCHS, Arch
from gemmery.codegen.instructions import Wgmma
from gemmery.contracts.operands import Array, Operand
from gemmery.contracts.ops import Op
from gemmery.contracts.parameters import Parameter
from gemmery.contracts.signature import Scalar
from gemmery.contracts.tolerance import Tolerance
from gemmery.families import Family, Options, Point, Tiling
from gemmery.operations.attention import ATTENTION
from gemmery.operations.declared.functions import PyTorch
from gemmery.operations.declared.operation import declare_operation
from gemmery.operations.declared.tensors import Free, Indices, Tensor, Uniform
from gemmery.operations.declared.variants import declare_variants
from gemmery.operations.elementwise import ELEMENTWISE
from gemmery.operations.gemm import FP8, GEMM, Gemm
from gemmery.operations.matrices import MatrixCase as Case
from gemmery.operations.matrices import MatrixOperation as Operation
from gemmery.operations.quantized import QUANTIZED

__all__ = [
    "ARCHS", "ATTENTION", "ELEMENTWISE", "FP8", "GEMM", "QUANTIZED", "Arch", "Array", "Case",
    "Family", "Free", "Gemm", "Indices", "Op", "Operand", "Operation", "Options", "Parameter",
    "Point", "PyTorch", "Scalar", "Tensor", "Tiling", "Tolerance", "Uniform", "Wgmma",
    "declare_operation", "declare_variants",
]  # fmt: skip
