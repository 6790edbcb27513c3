"""A GEMM layer whose variant also names the format of its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from gemmery.archs import Arch
from gemmery.contracts.cases import Case
from gemmery.contracts.operation import Baseline
from gemmery.contracts.ops import Op
from gemmery.contracts.parameters import Parameter, Value
from gemmery.operations.gemm import Gemm
from gemmery.operations.gemm.fusion import LAYERS
from gemmery.operations.quantized.baseline import baselines_for
from gemmery.operations.quantized.checker import QuantizedChecker
from gemmery.operations.quantized.signature import QuantizedSignature
from gemmery.quantization.formats import FORMATS, Format

_OWN_FILES = ("operations/quantized/*.py", "operations/pytorch.py", "quantization/*.py")


@dataclass(frozen=True)
class Quantized(Gemm):
    weights: str = "int4_g128"

    dtypes = ("fp16", "bf16")
    layouts = ("rcr",)  # type: ignore[assignment]
    synonyms = ()
    source_files = (*Gemm.source_files, *_OWN_FILES)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        name = f"quantized_{self.weights}_{self.layer}" if self.layer else "quantized"
        object.__setattr__(self, "name", name)

    @property
    def format(self) -> Format:
        return FORMATS[self.weights]

    @property
    def signature(self) -> QuantizedSignature:
        return QuantizedSignature(self, self.weights)

    @property
    def checker(self) -> QuantizedChecker:  # type: ignore[override]
        return QuantizedChecker(self.signature)

    @property
    def baselines(self) -> Mapping[str, Baseline]:
        return baselines_for(self.signature)

    def bytes_moved(self, case: Case) -> int:
        operands = self.signature.operands(case)[: -self.b_tensors]
        return sum(each.bytes for each in operands)

    @property
    def variant_values(self) -> Mapping[str, Value]:  # type: ignore[override]
        return {"weights": self.weights, "layer": self.layer}

    def variant_parameters(self, ops: Mapping[str, Op]) -> tuple[Parameter, ...]:
        return Parameter("weights", "int4_g128", tuple(FORMATS)), Parameter(
            "layer", "linear", LAYERS
        )

    def variant(self, values: Mapping[str, Value], arch: Arch, ops: Mapping[str, Op]) -> Self:
        defaults = {
            p.name: p.default for p in super().variant_parameters(ops) if p.default is not None
        }
        layer = super().variant({**defaults, "layer": values["layer"]}, arch, ops)
        variant = replace(layer, weights=str(values["weights"]))
        object.__setattr__(variant, "source_digest", layer.source_digest)
        return variant

    def kernel_name(self, dtype: str, layout: str, spelled: str) -> str:
        return f"{self.name}_{dtype}_{spelled}"


QUANTIZED = Quantized()
