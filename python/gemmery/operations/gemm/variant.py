"""What a GEMM variant computes."""

from dataclasses import dataclass

from gemmery.calls.gemm_abi import SCALINGS
from gemmery.contracts.ops import Op

FP8 = {"fp8": "e4m3", "bf8": "e5m2"}  # by Composable Kernel's names
PRESHUFFLES = ("32x8", "32x16", "32x32", "32x64", "16x16", "16x32", "16x64", "16x128")


def activation_of(op: Op) -> str:
    """An op's name as an activation: gelu_tanh for BiasGeluTanh, and none for Bias."""
    return op.name.removeprefix("Bias").lower().replace("gelutanh", "gelu_tanh") or "none"


@dataclass(frozen=True)
class Variant:
    """E = op(a_op(As) b_op(Bs), Ds). With no field set, a plain GEMM."""

    batching: str = ""
    streamed: bool = False
    preshuffle: tuple[int, ...] = ()  # the warp tile's n and k
    op: Op | None = None
    a_op: Op | None = None
    b_op: Op | None = None
    a_tensors: int = 1
    b_tensors: int = 1
    d_tensors: int = 0
    output: str = ""
    scales: str = ""
    fast_accumulation: bool = False
    fp8_suffix: str = ""  # "fnuz" on an arch with that encoding
    layer: str = ""  # linear or gated
    activations: tuple[Op, ...] = ()  # the activations that a layer's call may choose

    @property
    def ops(self) -> list[Op]:
        return [op for op in (self.a_op, self.b_op, self.op, *self.activations) if op]

    def activation_named(self, name: str) -> Op | None:
        return next((op for op in self.activations if activation_of(op) == name), None)

    @property
    def multi_abd(self) -> bool:
        return self.a_op is not None

    @property
    def scaling(self) -> tuple[str, str]:
        """How A and B are each scaled: by "tensor", "line" or "block", or "" for not at all."""
        return SCALINGS[self.scales]

    def promotes(self, dtype: str) -> bool:
        return dtype in FP8 and not self.fast_accumulation

    def input_type(self, dtype: str) -> str:
        return FP8[dtype] + self.fp8_suffix if dtype in FP8 else dtype

    def output_type(self, dtype: str) -> str:
        return self.output or ("fp16" if dtype in FP8 else dtype)

    def features(self, dtype: str) -> frozenset[str]:
        present = {
            self.batching: self.batching,
            "streamed": self.streamed,
            "preshuffle": self.preshuffle,
            "multi_abd" if self.multi_abd else "multi_d": self.op,
            self.layer: self.layer,
            "fp8": dtype in FP8,
        }
        return frozenset(name for name, is_present in present.items() if is_present)
