"""The element types, and the shapes of fp8's scales."""

from typing import Any

import numpy as np

from .errors import UnsupportedError

# By our names, in the order of gemmery.h: the name that NumPy, PyTorch and CuPy share.
FRAMEWORK_NAMES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e4m3fnuz": "float8_e4m3fnuz",
    "e5m2fnuz": "float8_e5m2fnuz",
    "int32": "int32",
}
DTYPE_CODES = {name: code for code, name in enumerate(FRAMEWORK_NAMES, start=1)}
ELEMENT_BYTES = {name: {"16": 2, "32": 4}.get(name[-2:], 1) for name in FRAMEWORK_NAMES}
_OUR_NAMES = {theirs: ours for ours, theirs in FRAMEWORK_NAMES.items()} | {"uint32": "int32"}

SCALE_BLOCK = 128
SCALINGS = {
    "": ("", ""),
    "tensor": ("tensor", "tensor"),
    "rowcol": ("line", "line"),
    "block": ("block", "block"),
    "block_a": ("block", ""),
    "block_b": ("", "block"),
}


def dtype_named(operand: str, framework_name: str) -> str:
    if framework_name not in _OUR_NAMES:
        raise UnsupportedError(f"dtype: {operand} is {framework_name}, which no kernel takes")
    return _OUR_NAMES[framework_name]


def numpy_type(dtype: str) -> np.dtype[Any]:
    if dtype not in ("fp16", "fp32", "int32"):
        import ml_dtypes  # noqa: F401 (it names its types to NumPy, and takes a second to import)
    return np.dtype(FRAMEWORK_NAMES[dtype])


def scale_shapes(scales: str, m: int, n: int, k: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of A's and of B's."""
    depth, across = -(-k // SCALE_BLOCK), -(-n // SCALE_BLOCK)
    if scales.startswith("block"):
        return (m, depth), (depth, across)
    return ((m, 1), (1, n)) if scales == "rowcol" else ((1, 1), (1, 1))
