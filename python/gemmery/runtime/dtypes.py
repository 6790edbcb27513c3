"""The element types."""

from typing import Any, NamedTuple

import numpy as np

from .errors import UnsupportedError


class Dtype(NamedTuple):
    code: int  # in the C ABI
    bits: int
    framework_name: str  # the name that NumPy, PyTorch and CuPy share
    storage: str  # the C type that holds one element

    @property
    def is_float(self) -> bool:
        return "float" in self.framework_name


# The list in gemmery.h is generated from this table, by `python -m gemmery.codegen.dtype_list`.
DTYPES = {
    "fp16": Dtype(1, 16, "float16", "uint16_t"),
    "bf16": Dtype(2, 16, "bfloat16", "uint16_t"),
    "fp32": Dtype(3, 32, "float32", "float"),
    "e4m3": Dtype(4, 8, "float8_e4m3fn", "uint8_t"),
    "e5m2": Dtype(5, 8, "float8_e5m2", "uint8_t"),
    "e4m3fnuz": Dtype(6, 8, "float8_e4m3fnuz", "uint8_t"),
    "e5m2fnuz": Dtype(7, 8, "float8_e5m2fnuz", "uint8_t"),
    "int32": Dtype(8, 32, "int32", "int32_t"),
    "fp64": Dtype(9, 64, "float64", "double"),
    "int8": Dtype(10, 8, "int8", "int8_t"),
    "uint8": Dtype(11, 8, "uint8", "uint8_t"),
    "int16": Dtype(12, 16, "int16", "int16_t"),
    "int64": Dtype(13, 64, "int64", "int64_t"),
    "int4": Dtype(14, 4, "int4", "uint8_t"),
    "e2m1": Dtype(15, 4, "float4_e2m1fn", "uint8_t"),
    "bool": Dtype(16, 8, "bool", "uint8_t"),
    "uint16": Dtype(17, 16, "uint16", "uint16_t"),
    "uint32": Dtype(18, 32, "uint32", "uint32_t"),
    "uint64": Dtype(19, 64, "uint64", "uint64_t"),
}
# The frameworks spend a whole byte on an element of a 4-bit type, and the C ABI packs two in one.
_OUR_NAMES = {dtype.framework_name: name for name, dtype in DTYPES.items() if dtype.bits >= 8}


def dtype_named(operand: str, framework_name: str) -> str:
    if framework_name not in _OUR_NAMES:
        raise UnsupportedError(f"dtype: {operand} is {framework_name}, which no kernel takes")
    return _OUR_NAMES[framework_name]


def numpy_type(dtype: str) -> np.dtype[Any]:
    name = DTYPES[dtype].framework_name
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401 (it names its types to NumPy, and takes a second to import)
    return np.dtype(name)


def limits_of(dtype: np.dtype[Any]) -> Any:
    """np.finfo, for the types of ml_dtypes too."""
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call, unused-ignore]


def integer_range(dtype: str) -> tuple[int, int]:
    """The least and the greatest value of an integer type, or of bool."""
    if dtype == "bool":
        return 0, 1
    limits = np.iinfo(numpy_type(dtype))
    return limits.min, limits.max


def has_infinity(dtype: np.dtype[Any]) -> bool:
    return bool(np.isinf(np.array(np.inf).astype(dtype)))


def bytes_of(dtype: str, elements: int) -> int:
    return -(-elements * DTYPES[dtype].bits // 8)
