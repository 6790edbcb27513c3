"""Random layers in compressed-tensors' layouts, and the weights that they stand for.

The dequantiser here is the reference's. It shares nothing with the packer or the kernels.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemmery.contracts.operands import Array
from gemmery.runtime.dtypes import numpy_type

KEPT_SAMPLES = 12  # A problem and its trials draw five for each weight.
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_GROUPS = {
    "int4_g128": 128, "int4_g64": 64, "int4_g32": 32, "fp8_g128": 128, "fp8_g32": 32, "mxfp4": 32,
    "nvfp4": 16,
}  # fmt: skip
# The root mean square of a code. Scales make up for it and for K, so that outputs are near 1.
_TYPICAL = {"int4": 6.5, "int8": 74, "fp8": 100, "mxfp4": 2.9, "nvfp4": 2.9}


def group_of(format: str) -> int:
    """What K must be a multiple of."""
    return _GROUPS.get(format, 1)


@dataclass(frozen=True)
class Sample:
    """One random layer. With `exact`, its weights are chosen so that sums are exact."""

    format: str
    dtype: str
    n: int
    k: int
    seed: int
    exact: bool

    @property
    def tensors(self) -> dict[str, Array]:
        return _drawn(self)

    @property
    def config(self) -> dict[str, int | None]:
        return {"group_size": _GROUPS.get(self.format)}

    def weights(self, rows: slice, xp: Any = np, device: Any = None) -> Any:
        """The dequantised weights of these rows, as (rows, K) in fp64. `xp` is NumPy or PyTorch."""
        tensors, index = self.tensors, np.arange(self.n)[rows]
        on_device = functools.partial(xp.asarray, device=device)
        scales = tensors["weight_scale"][rows].astype(np.float64)
        scales = 2 ** (scales - 127) if self.format == "mxfp4" else scales
        scales /= tensors.get("weight_global_scale", 1)
        codes = tensors["weight" if "weight" in tensors else "weight_packed"][rows]
        stored = on_device(on_device(codes.view(np.uint8)), dtype=xp.int32)
        values = on_device(self._values_of_bytes(codes.dtype))[stored].reshape(*scales.shape, -1)
        if "weight_zero_point" in tensors:
            zeros = tensors["weight_zero_point"][index // 8] >> 4 * (index[:, None] % 8) & 15
            values -= on_device(zeros)[..., None]
        values *= on_device(scales)[..., None]
        return values.reshape(len(index), self.k)

    def _values_of_bytes(self, stored_as: Any) -> Array:
        """The value of each byte, or the two values of a byte of 4-bit codes, low half first."""
        every = np.arange(256, dtype=np.uint8)
        if "weight" in self.tensors:
            return np.array(every.view(stored_as), np.float64)
        halves = np.stack([every & 15, every >> 4], axis=1)
        is_integer = self.format.startswith("int4")
        return halves.astype(np.float64) if is_integer else np.concatenate([_E2M1, -_E2M1])[halves]


@functools.lru_cache(maxsize=KEPT_SAMPLES)
def _drawn(sample: Sample) -> dict[str, Array]:
    random, n, k = np.random.default_rng(sample.seed), sample.n, sample.k
    kind = sample.format.partition("_")[0]
    typical = 5 if sample.exact and kind == "fp8" else _TYPICAL[kind]
    unit = 2.0 ** -math.ceil(math.log2(1.5 * typical * math.sqrt(k)))
    shape = (n, k // _GROUPS.get(sample.format, k))
    scales = random.choice((0.5, 1, 2), shape) if sample.exact else random.uniform(0.5, 2, shape)

    def bits(dtype: Any, *shape: int) -> Array:
        count = math.prod(shape) * np.dtype(dtype).itemsize
        words = random.bit_generator.random_raw(-(-count // 8))
        return np.reshape(np.asarray(words).view(np.uint8)[:count].view(dtype), shape)

    if kind == "int4":
        return {
            "weight_packed": bits(np.int32, n, k // 8),
            "weight_scale": (scales * unit).astype(numpy_type(sample.dtype)),
            "weight_zero_point": bits(np.int32, -(-n // 8), shape[1]),
            "weight_shape": np.array([n, k]),
        }
    if kind == "mxfp4":
        exponents = np.rint(np.log2(scales * unit) + 127).astype(np.uint8)
        return {"weight_packed": bits(np.uint8, n, k // 2), "weight_scale": exponents}
    if kind == "nvfp4":
        return {
            "weight_packed": bits(np.uint8, n, k // 2),
            "weight_scale": (scales * 128).astype(numpy_type("e4m3")),
            "weight_global_scale": np.array([(128 if sample.exact else 131) / unit], np.float32),
        }
    weight = bits(np.int8, n, k)
    if kind == "fp8" and sample.exact:
        weight = (np.arange(-8, 8).astype(numpy_type("e4m3")))[weight & 15]
    elif kind == "fp8":
        weight = (weight * (weight & 127 != 127)).view(numpy_type("e4m3"))  # 127 is NaN
    return {"weight": weight, "weight_scale": (scales * unit).astype(np.float32)}
