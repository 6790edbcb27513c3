"""A layer's operands, with each weight packed."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gemmery.contracts.cases import Case, Shape
from gemmery.contracts.operands import Array, Operand
from gemmery.contracts.signature import Call
from gemmery.operations.gemm.fusion import Fusion
from gemmery.operations.gemm.signature import GemmSignature
from gemmery.operations.gemm.variant import Variant
from gemmery.operations.quantized.samples import KEPT_SAMPLES, Sample, group_of
from gemmery.quantization.formats import FORMATS, TILE_ROWS
from gemmery.quantization.packing import pack
from gemmery.quantization.weights import source_of
from gemmery.runtime.abi import View


def _origin(random: np.random.Generator, shape: Shape, exact: bool) -> Array:
    return np.array([random.integers(2**31), exact])


@functools.lru_cache(maxsize=KEPT_SAMPLES)
def _packed(sample: Sample) -> Array:
    return pack(source_of(sample.tensors, "compressed-tensors", sample.config))


class QuantizedSignature(GemmSignature):
    """A layer's signature with packed weights.

    After the output comes each weight's origin: the seed of its checkpoint, and whether that is
    exact. Kernels do not get the origins. The reference draws the same checkpoints from them.
    """

    def __init__(self, variant: Variant, format: str) -> None:
        super().__init__(variant, is_plain=False)
        self.format, self.ordered = format, (0,)

    def sample(self, case: Case, origin: Sequence[int] | Array) -> Sample:
        return Sample(self.format, case.dtype, case.n, case.k, int(origin[0]), bool(origin[1]))

    def operands(self, case: Case) -> tuple[Operand, ...]:
        def fill(random: np.random.Generator, shape: Shape, exact: bool) -> Array:
            return _packed(self.sample(case, _origin(random, shape, exact)))

        count, shape = self.variant.b_tensors, FORMATS[self.format].packed_shape(case.n, case.k)
        x, *others = super().operands(case)
        if count > 1:  # An infinite up times a gate that has underflowed is NaN only sometimes.
            x = replace(x, extremes=("large", "small", "nan"))
        weights = [Operand("weight", "uint8", shape, fill=fill, alignment=16)] * count
        origins = [Operand("origin", "int32", (2,), fill=_origin, twin=1 + i) for i in range(count)]
        return (x, *weights, *others[count:], *origins)

    def call(self, case: Case, views: Sequence[View]) -> Call:
        return super().call(case, views[: -self.variant.b_tensors])

    def rows_of(self, weight: View, first: int, count: int) -> View:
        address = weight.address + first // TILE_ROWS * weight.strides[0]
        return weight._replace(address=address, shape=(-(-count // TILE_ROWS), weight.shape[1]))

    def refusal(self, case: Case) -> str | None:
        if case.k % group_of(self.format) or not case.n * case.k:
            return f"{self.format} needs N above 0, and K a multiple of {group_of(self.format)}"
        if any(part % TILE_ROWS for part in Fusion.of(case.fusion).parts[:-1]):
            return f"every part but the last must be a multiple of {TILE_ROWS} to be timed"
        return super().refusal(case)

    def headers(self) -> list[str]:
        return [*super().headers(), "common/packed.hpp"]

    def members(self, dtype: str) -> list[str]:
        return [
            *super().members(dtype),
            "static constexpr bool kPacksWeights = true",
            f"using Weights = {FORMATS[self.format].cpp_type}",
        ]

    def traits(self, dtype: str) -> dict[str, object]:
        return {"kind": "quantized", "projections": self.most_projections}
