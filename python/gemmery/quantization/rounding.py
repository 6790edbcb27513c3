"""Quantises a floating-point weight by rounding each element to the nearest code."""

import functools

import numpy as np

from ..runtime.dtypes import numpy_type
from ..runtime.errors import OperandError, UnsupportedError
from .formats import FORMATS
from .packing import Array, Quantized, Source

_LARGEST = {"int8": 127, "e4m3": 448, "e2m1": 6}


def _divided(values: Array, scales: Array) -> Array:
    """values / scales, where a scale of zero, whose values are all but zero, counts as 1."""
    quotient: Array = values / np.where(scales == 0, 1, scales)
    return quotient


def _codes(values: Array, code: str) -> Array:
    values = values.clip(-_LARGEST[code], _LARGEST[code])
    codes: Array = (np.rint(values) if code == "int8" else values).astype(numpy_type(code))
    return codes.view(np.uint8).reshape(len(values), -1)


def _integers(groups: Array) -> Quantized:
    """Rounds to int4. The scales are bf16 numbers, which kernels of either dtype take exactly."""
    low, high = groups.min(2, keepdims=True, initial=0), groups.max(2, keepdims=True, initial=0)
    scales = ((high - low) / 15).astype(numpy_type("bf16")).astype(np.float32)
    zeros = np.rint(_divided(-low, scales)).clip(0, 15)
    codes = (np.rint(_divided(groups, scales)) + zeros).clip(0, 15).astype(np.uint8)
    ones = np.ones(len(groups))
    return Quantized(codes.reshape(len(ones), -1), ones, scales[..., 0], zeros[..., 0].astype("u1"))


def _rounded(weight: Array, format: str, rows: slice) -> Quantized:
    kind, values = FORMATS[format], weight[rows].astype(np.float32)
    if not np.isfinite(values).all():
        raise OperandError("weight: it has a value that is infinite or NaN")
    groups = values.reshape(len(values), -1, kind.group if kind.scale else values.shape[1])
    if kind.code == "int4":
        return _integers(groups)
    wanted = np.abs(groups).max(2, keepdims=True) / _LARGEST[kind.code]
    if not kind.scale:
        return Quantized(_codes(_divided(groups, wanted), kind.code), wanted[:, 0, 0])
    if kind.scale == "fp32":
        codes = _codes(_divided(groups, wanted), kind.code)
        return Quantized(codes, np.ones(len(codes)), wanted[..., 0])
    if kind.scale == "e8m0":  # The next power of two, so that nothing is clipped.
        exponents = np.ceil(np.log2(np.maximum(wanted, 2.0**-126))).astype(np.int32)
        codes = _codes(np.ldexp(groups, -exponents), kind.code)
        return Quantized(codes, np.ones(len(codes)), (exponents[..., 0] + 127).astype(np.uint8))
    factors = wanted.max(1, keepdims=True) / _LARGEST["e4m3"]
    scales = _codes(_divided(wanted, factors), "e4m3")
    used = scales.view(numpy_type("e4m3")).astype(np.float32)[..., None] * factors
    return Quantized(_codes(_divided(groups, used), kind.code), factors[:, 0, 0], scales)


def round_to_nearest(weight: Array, format: str) -> Source:
    if weight.ndim != 2 or not weight.size or "float" not in weight.dtype.name:
        raise OperandError(f"weight: it is {weight.dtype} of {weight.shape}, not floats of (N, K)")
    n, k = weight.shape
    if FORMATS[format].scale and k % FORMATS[format].group:
        raise UnsupportedError(f"group_size: K = {k} is no multiple of {FORMATS[format].group}")
    return Source(format, (n, k), functools.partial(_rounded, weight, format))
