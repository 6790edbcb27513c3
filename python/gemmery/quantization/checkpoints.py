"""Reads one layer's tensors, as GPTQ, AWQ and compressed-tensors store them.

The readers agree with the packers of compressed-tensors 0.21, which the tests use, and of GPTQModel
7.7, AutoGPTQ 0.7, AutoAWQ 0.2 and AutoRound 0.16, whose own format is refused. What the config
leaves out is read from the tensors' shapes.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..runtime.dtypes import numpy_type
from ..runtime.errors import GemmeryError, OperandError, UnsupportedError
from .blocks import fp8_in_groups, width_of, with_blocks_as_groups
from .packing import Array, Quantized, Source
from .settings import Settings, settings_in

Tensors = Mapping[str, Array]
Rows = Callable[[slice], Array]
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # the one that holds each of a word's eight columns
# These quantise activations and the KV cache, which stay in 16 bits here.
ACTIVATION_SCALES = frozenset(
    f"{owner}_{kind}"
    for owner in ("activation", "input", "output", "q", "k", "v", "kv", "prob")
    for kind in ("scale", "zero_point", "global_scale", "scale_ub")
)


def _take(tensors: Tensors, name: str, *dtypes: str) -> Array:
    if name not in tensors:
        raise OperandError(f"tensors: there is no {name}, only {', '.join(tensors) or 'none'}")
    if not tensors[name].dtype.name.startswith(dtypes):
        raise OperandError(f"dtype: {name} is {tensors[name].dtype.name}, and not {dtypes[0]}")
    return tensors[name]


def _matrix(tensors: Tensors, name: str, *dtypes: str) -> Array:
    if (array := _take(tensors, name, *dtypes)).ndim != 2 or not array.size:
        raise OperandError(f"shape: {name} is {array.shape}, and must be a matrix with elements")
    return array


def _require_shape(name: str, array: Array, *shape: int) -> None:
    if array.shape != shape:
        raise OperandError(f"shape: {name} is {array.shape}, where the others need {shape}")


def _only(tensors: Tensors, *known: str) -> None:
    for name in tensors:
        if name not in (*known, "bias") and name not in ACTIVATION_SCALES:
            raise UnsupportedError(f"tensors: {name} is not one of {', '.join(known)}")


def _fields(words: Array, bits: int) -> Array:
    """Unpacks each row's words into a byte for each field, from the lowest bits on."""
    whole = np.ascontiguousarray(words).view(np.uint8)
    return whole if bits == 8 else np.stack([whole & 15, whole >> 4], -1).reshape(len(words), -1)


def _bits(stated: int | None, found: float) -> int:
    if (stated or found) not in (4, 8):
        raise UnsupportedError(f"bits: it is {stated or found:g}, and kernels take 4 or 8")
    if stated not in (None, found):
        raise OperandError(f"bits: it is {stated}, and the tensors' shapes say {found:g}")
    return int(found)


def _group(stated: int | None, k: int, groups: int) -> int:
    """The group size: how many elements of K share a scale."""
    group = k if stated == -1 else stated or k // groups
    if k % group or (not stated and k % groups):
        raise UnsupportedError(f"group_size: K = {k} is no multiple of {stated or 'the group'}")
    if group * groups != k:
        raise OperandError(f"group_size: it is {stated}, and K = {k} has {groups} scales")
    return group


def _sorting(g_idx: Array | None, k: int, group: int) -> Array | None:
    """The order that brings each group's inputs together, or None if they are so already."""
    # compressed-tensors fills it with -1 until it is used.
    if g_idx is None or not g_idx.size or (g_idx == -1).all():
        return None
    _require_shape("g_idx", g_idx, k)
    if g_idx.min() < 0 or g_idx.max() >= k // group:
        raise OperandError(f"g_idx: it names a group that is not among the {k // group}")
    order = np.argsort(g_idx, kind="stable")
    if not np.array_equal(g_idx[order], np.arange(k) // group):
        raise UnsupportedError(f"g_idx: its groups do not all have {group} inputs")
    return None if np.array_equal(order, np.arange(k)) else order


def _integers(
    codes: Rows, k: int, scales: Array, zeros: Array, bits: int, settings: Settings,
    g_idx: Array | None = None,
) -> Source:  # fmt: skip
    """An integer weight, from unsigned codes and zero points, and scales of (N, groups)."""
    n, middle = len(scales), 1 << bits - 1
    group = _group(settings.group, k, scales.shape[1])
    order = _sorting(g_idx, k, group)
    if settings.is_symmetric and (zeros != middle).any():
        raise OperandError(
            f"sym: the config says symmetric, and not all zero points are {middle}; "
            "for GPTQ, see whether checkpoint_format should be gptq or gptq_v2"
        )
    if bits == 8:
        if group != k or (zeros != middle).any():
            raise UnsupportedError("bits: 8 are supported by channel, and with no zero points")
        return Source("int8", (n, k), lambda r: Quantized(codes(r) ^ 128, scales[r, 0]))
    # A scale for the whole row suits any kernel, and those with the largest groups read the least.
    fitting = [each for each in (128, 64, 32) if group % each == 0 and settings.group != -1]
    own = next(iter(fitting), 128)
    if not fitting and group != k:
        raise UnsupportedError(f"group_size: it is {group}, and must be a multiple of 32, or -1")
    copies, factors = -(-group // own), np.ones(n)
    if group == k:  # A factor keeps all the bits of an fp32 scale.
        factors, scales = scales[:, 0], np.ones_like(scales)

    def rows(r: slice) -> Quantized:
        in_order = codes(r) if order is None else codes(r).take(order, 1)
        return Quantized(
            in_order, factors[r], *(np.repeat(x[r], copies, 1) for x in (scales, zeros))
        )

    return Source(f"int4_g{own}", (n, k), rows, order)


def _g_idx(tensors: Tensors, name: str, settings: Settings) -> Array | None:
    """Each input's group, which a checkpoint with reordered inputs must have."""
    is_needed = settings.needs_order and settings.group != -1
    return _take(tensors, name, "int", "uint") if is_needed or name in tensors else None


def _gptq_zeros(words: Array, bits: int, settings: Settings) -> Array:
    """GPTQ's zero points. Version 1 stores each less one, and its writers differ over a 0."""
    if settings.layout == "gptq_v2":
        return _fields(words, bits)
    largest = (1 << bits) - 1
    if settings.is_from_gptqmodel:  # It subtracts from whole words, so a 0 borrows from the next.
        return _fields(words.view(np.uint32) + np.uint32(0xFFFFFFFF // largest), bits)
    return (_fields(words, bits) + np.uint8(1)) & largest


def _gptq(tensors: Tensors, settings: Settings) -> Source:
    _only(tensors, "qweight", "scales", "qzeros", "g_idx")
    if settings.layout not in ("", "gptq", "gptq_v2"):
        raise UnsupportedError(f"checkpoint_format: it is {settings.layout}, not gptq or gptq_v2")
    words, zeros = (_matrix(tensors, name, "int32", "uint32") for name in ("qweight", "qzeros"))
    scales = _matrix(tensors, "scales", "float16", "bfloat16", "float32").astype(np.float32)
    groups, n = scales.shape
    bits = _bits(settings.bits, 32 * zeros.shape[1] / n)
    _require_shape("qweight", words, len(words), n)
    _require_shape("qzeros", zeros, groups, n * bits // 32)
    k = len(words) * 32 // bits
    zeros, g_idx = _gptq_zeros(zeros, bits, settings).T, _g_idx(tensors, "g_idx", settings)
    return _integers(
        lambda r: _fields(words[:, r].T, bits), k, scales.T, zeros, bits, settings, g_idx
    )


def _awq(tensors: Tensors, settings: Settings) -> Source:
    _only(tensors, "qweight", "scales", "qzeros")
    if settings.layout not in ("", "gemm"):
        raise UnsupportedError(f"version: it is {settings.layout}, and only AWQ's gemm is read")
    words, zeros = (_matrix(tensors, name, "int32", "uint32") for name in ("qweight", "qzeros"))
    scales = _matrix(tensors, "scales", "float16", "bfloat16", "float32").astype(np.float32)
    (groups, n), k = scales.shape, len(words)
    if _bits(settings.bits, 32 * zeros.shape[1] / n) != 4:
        raise UnsupportedError("bits: AWQ is read with 4")
    _require_shape("qweight", words, k, n // 8)
    _require_shape("qzeros", zeros, groups, n // 8)

    def columns(packed: Array) -> Array:
        nibbles = _fields(packed, 4).reshape(len(packed), -1, 8)
        return nibbles[..., _AWQ_NIBBLES].reshape(len(packed), -1).T

    def codes(r: slice) -> Array:
        return columns(words[:, r.start // 8 : r.stop // 8])

    return _integers(codes, k, scales.T, columns(zeros), 4, settings)


def _scales_by_row(tensors: Tensors, n: int) -> Array:
    scales = _take(tensors, "weight_scale", "float16", "bfloat16", "float32").astype(np.float32)
    if scales.size == 1 or scales.shape == (n,):
        return np.broadcast_to(scales.reshape(-1, 1), (n, 1))
    if scales.ndim != 2 or len(scales) != n or not scales.size:
        raise UnsupportedError(
            f"weight_scale: {scales.shape} is not by channel or group for N = {n}"
        )
    return scales


def _zeros_by_row(tensors: Tensors, scales: Array, settings: Settings) -> Array:
    """Zero points that are stored one to an element, in the shape of the scales."""
    if "weight_zero_point" not in tensors and settings.is_symmetric is not False:
        return np.zeros(scales.shape, np.float32)
    zeros = _take(tensors, "weight_zero_point", "int", "uint8", "float", "bfloat16")
    if zeros.size != 1 and zeros.shape != scales.shape[:1]:
        _require_shape("weight_zero_point", zeros, *scales.shape)
    return np.broadcast_to(zeros.astype(np.float32).reshape(*zeros.shape[:1], -1), scales.shape)


def _packed_integers(tensors: Tensors, settings: Settings) -> Source:
    _only(
        tensors,
        "weight_packed",
        "weight_scale",
        "weight_shape",
        "weight_zero_point",
        "weight_g_idx",
    )
    words = _matrix(tensors, "weight_packed", "int32")
    if "weight_shape" in tensors or not settings.bits:
        _require_shape("weight_shape", _take(tensors, "weight_shape", "int"), 2)
    guessed = len(words), words.shape[1] * 32 // (settings.bits or 4)
    n, k = map(int, tensors.get("weight_shape", guessed))
    fitting = [bits for bits in (settings.bits or 4, 8) if -(-k * bits // 32) == words.shape[1]]
    bits = _bits(settings.bits, fitting[0] if fitting else 32 * words.shape[1] / max(k, 1))
    _require_shape("weight_packed", words, n, words.shape[1])
    scales = _scales_by_row(tensors, n)
    zeros = np.full(scales.shape, 1 << bits - 1, np.uint8)
    if "weight_zero_point" in tensors or settings.is_symmetric is False:
        packed = _matrix(tensors, "weight_zero_point", "int32")
        _require_shape("weight_zero_point", packed, -(-n * bits // 32), scales.shape[1])
        zeros = _fields(packed.T, bits).T[:n]
    g_idx = _g_idx(tensors, "weight_g_idx", settings)
    return _integers(
        lambda r: _fields(words[r], bits)[:, :k], k, scales, zeros, bits, settings, g_idx
    )


def _unpacked_int4(tensors: Tensors, settings: Settings) -> Source:
    """Reads compressed-tensors' int-quantized format, which gives each 4-bit code a byte."""
    _only(tensors, "weight", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx")
    weight = _matrix(tensors, "weight", "int8")
    k, scales = weight.shape[1], _scales_by_row(tensors, len(weight))
    zeros = _zeros_by_row(tensors, scales, settings)
    if any(x.min() < -8 or x.max() > 7 for x in (weight, zeros)):
        raise OperandError("bits: it is 4, and weight or weight_zero_point has larger values")
    zeros, g_idx = (zeros + 8).astype(np.uint8), _g_idx(tensors, "weight_g_idx", settings)
    return _integers(lambda r: (weight[r] + 8).view(np.uint8), k, scales, zeros, 4, settings, g_idx)


def _bytes(tensors: Tensors, settings: Settings) -> Source:
    _only(tensors, "weight", "weight_scale", "weight_zero_point", "weight_shape")
    weight = _matrix(tensors, "weight", "int8", "float8_e4m3fn")
    if weight.dtype.name.endswith("uz"):
        raise UnsupportedError("dtype: weight is float8_e4m3fnuz, and kernels take float8_e4m3fn")
    _bits(settings.bits, 8)
    scales = _scales_by_row(tensors, len(weight))
    is_fp8 = weight.dtype != np.int8
    if (scales.shape[1] != 1 and not is_fp8) or _zeros_by_row(tensors, scales, settings).any():
        raise UnsupportedError("bits: 8 are supported by channel, and with no zero points")
    if is_fp8 and (scales.shape[1] != 1 or (settings.group or 0) >= weight.shape[1]):
        return fp8_in_groups(weight, scales, settings.group)
    format = "fp8" if is_fp8 else "int8"
    return Source(format, weight.shape, lambda r: Quantized(weight[r].view(np.uint8), scales[r, 0]))


def _fp4(tensors: Tensors, settings: Settings) -> Source:
    """Reads NVFP4 or MXFP4, under compressed-tensors' names or ModelOpt's."""
    name = "weight_packed" if "weight_packed" in tensors else "weight"
    _only(tensors, name, "weight_scale", "weight_global_scale", "weight_scale_2", "weight_shape")
    pairs = _matrix(tensors, name, "uint8")
    scales = _matrix(tensors, "weight_scale", "uint8", "float8_e8m0", "float8_e4m3fn")
    n, k = len(pairs), 2 * pairs.shape[1]
    _bits(settings.bits, 4)
    format, group = ("nvfp4", 16) if scales.dtype.name == "float8_e4m3fn" else ("mxfp4", 32)
    if settings.group not in (None, group):
        raise UnsupportedError(f"group_size: it is {settings.group}, and {format} has {group}")
    _require_shape("weight_scale", scales, n, scales.shape[1])
    _group(group, k, scales.shape[1])
    powers = {"weight_global_scale": -1, "weight_scale_2": 1}
    given = [(tensors[key], power) for key, power in powers.items() if key in tensors]
    if [scale.size for scale, _ in given] != [1] * (format == "nvfp4"):
        raise OperandError("weight_global_scale: NVFP4 has one value of it, and MXFP4 has none")
    with np.errstate(divide="ignore"):
        factors = np.full(n, np.prod([x.astype(np.float64).ravel() ** power for x, power in given]))
    return Source(
        format,
        (n, k),
        lambda r: Quantized(_fields(pairs[r], 4), factors[r], scales[r].view(np.uint8)),
    )


def is_uncompressed(tensors: Mapping[str, Any]) -> bool:
    """Whether the weight is still in floats of 16 bits or more, in NumPy or in PyTorch."""
    dtype = getattr(tensors.get("weight"), "dtype", None)
    return dtype is not None and "float" in str(dtype) and dtype.itemsize > 1


def _compressed(tensors: Tensors, settings: Settings) -> Tensors:
    """Quantises a weight with the scales beside it, as compressed-tensors does in each call."""
    weight = _matrix(tensors, "weight", "float", "bfloat16")
    if settings.bits is None or settings.is_float is None:
        raise OperandError(
            "quantization_config: weight is not compressed, so the config must give its num_bits "
            "and its type"
        )
    bits, (n, k) = _bits(settings.bits, settings.bits), weight.shape
    scales = _scales_by_row(tensors, n)
    is_fp8 = settings.is_float and bits == 8  # Its last block may be narrower than the others.
    group = (width_of if is_fp8 else _group)(settings.group, k, scales.shape[1])
    zeros = _zeros_by_row(tensors, scales, settings)
    # The quotient is rounded as in that library: to the weight's dtype, or for NVFP4 to fp32.
    divisors = scales.astype(weight.dtype)
    if "weight_global_scale" in tensors:
        divisors = scales / tensors["weight_global_scale"].astype(np.float32)
    with np.errstate(all="ignore"):
        values = weight / divisors.repeat(group, 1)[:, :k]
        values = (values + zeros.repeat(group, 1)[:, :k].astype(values.dtype)).astype(np.float32)
    if np.isnan(values).any():
        raise OperandError("weight: it has a NaN, or a weight_scale of 0")
    if not settings.is_float:
        half = 1 << bits - 1
        return {**tensors, "weight": np.rint(values.clip(-half, half - 1)).astype(np.int8)}
    if bits == 8:
        return {**tensors, "weight": values.clip(-448, 448).astype(numpy_type("e4m3"))}
    codes = values.clip(-6, 6).astype(numpy_type("e2m1")).view(np.uint8)
    exact = scales.astype(numpy_type("e4m3") if group == 16 else "float8_e8m0fnu")
    if zeros.any() or (exact.astype(np.float32) != scales).any() or k % 2:
        raise UnsupportedError(
            "weight_scale: these scales or zero points are not NVFP4's or MXFP4's"
        )
    others = {name: x for name, x in tensors.items() if name != "weight_zero_point"}
    return others | {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": exact}


def _compressed_tensors(tensors: Tensors, settings: Settings) -> Source:
    if any(word in settings.layout for word in ("marlin", "sparse", "lut")):
        raise UnsupportedError(f"format: compressed-tensors' {settings.layout} is not read")
    if "weight_scale_inv" in tensors and "weight_scale" not in tensors:
        # Despite its name, it multiplies.
        tensors = {name.removesuffix("_inv"): tensor for name, tensor in tensors.items()}
    tensors, settings = with_blocks_as_groups(tensors, settings)
    if is_uncompressed(tensors):
        tensors = _compressed(tensors, settings)
    name = "weight_packed" if "weight_packed" in tensors else "weight"
    dtype = _take(tensors, name, "int32", "int8", "uint8", "float8_e4m3fn").dtype.name
    if settings.is_float is dtype.startswith("int"):
        raise UnsupportedError(f"type: {name} is {dtype}, which is not the config's kind of number")
    if dtype == "int8" and settings.bits == 4:
        return _unpacked_int4(tensors, settings)
    return {"int32": _packed_integers, "uint8": _fp4}.get(dtype, _bytes)(tensors, settings)


READERS = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_tensors}
# The reader for each `quant_method`. The methods for fp8 and fp4 all name their tensors alike.
METHODS = {"gptq": "gptq", "awq": "awq"} | dict.fromkeys(
    ("compressed-tensors", "modelopt", "fp8", "fbgemm_fp8", "mxfp4", "mxfp8"), "compressed-tensors"
)


def read_checkpoint(tensors: Tensors, format: str, config: Mapping[str, Any]) -> Source:
    """Reads a layer's tensors by the first of the config's schemes that fits them."""
    refusals = []
    for settings in settings_in(config):
        try:
            return READERS[format](tensors, settings)
        except GemmeryError as refusal:
            refusals.append(refusal)
    raise refusals[0]
