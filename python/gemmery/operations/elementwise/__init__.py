"""Convert, square and add, between fp32, fp16 and bf16.

This operation meets the contract directly, because its output may be one of its inputs, which a
declaration does not allow.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from gemmery.archs import Arch
from gemmery.contracts.cases import Case
from gemmery.contracts.checker import Checker
from gemmery.contracts.device import Device
from gemmery.contracts.operands import Operand
from gemmery.contracts.operation import Operation
from gemmery.contracts.ops import Op
from gemmery.contracts.parameters import Parameter, Value
from gemmery.contracts.signature import Signature, SizeSource
from gemmery.contracts.tolerance import Tolerance
from gemmery.runtime.abi import View

_FUNCTORS = {"convert": "PassThrough", "square": "Square", "add": "MultiDAdd"}
_TYPES = ("fp32", "fp16", "bf16")
_EDGE_SHAPES = ((128, 256), (130, 77), (1, 8), (37, 264))


@dataclass
class ElementwiseSignature(Signature):
    op: str
    output: str

    # A GEMM's problem file serves here too, so K and split_k are accepted and have no effect.
    sizes = ("M", "N", "K")
    size_defaults = MappingProxyType({"K": 1})
    pins = MappingProxyType({"split_k": 1})
    size_sources = (SizeSource(-1, 0), SizeSource(-1, -1), SizeSource(0, -1))

    @property
    def _inputs(self) -> str:
        return "XY" if self.op == "add" else "X"

    def operands(self, case: Case) -> tuple[Operand, ...]:
        shape = (case.m, case.n)
        inputs = (Operand(name, case.dtype, shape) for name in self._inputs)
        return (*inputs, Operand("the output", self.output, shape, role="out"))

    def headers(self) -> list[str]:
        return ["common/elements.hpp", "ops/builtin.hpp"]

    def definition(self, dtype: str, layout: str) -> str:
        return (
            "struct Variant {\n"
            f"  using Element = gemmery::{dtype.capitalize()};\n"
            f"  using Output = gemmery::{self.output.capitalize()};\n"
            f"  using Op = gemmery::ops::{_FUNCTORS[self.op]};\n"
            f"  static constexpr int kInputs = {len(self._inputs)};\n"
            "};\n"
        )


@dataclass
class ElementwiseChecker(Checker):
    signature: ElementwiseSignature

    def write_reference(
        self, device: Device, case: Case, inputs: Sequence[View], expected: Sequence[View]
    ) -> None:
        """The result is defined as the fp32 one, rounded to the output's type."""
        x, *others = (device.read(view).astype(np.float32, copy=False) for view in inputs)
        device.write(expected[0], x * x if self.signature.op == "square" else sum(others, x))

    def tolerance(self, case: Case, output: Operand) -> Tolerance:
        return Tolerance.one_rounding(output.dtype)

    def edge_cases(self, dtype: str, layout: str) -> list[Case]:
        return [self.signature.case(dtype, layout, *shape) for shape in _EDGE_SHAPES]

    def is_exact(self, case: Case, init: str) -> bool:
        return True


@dataclass(frozen=True)
class Elementwise(Operation):
    name: str = "elementwise"
    op: str = "convert"
    output: str = "fp32"

    dtypes = _TYPES
    layouts = ("rrr",)
    synonyms = (("rrrr", "rrr"),)
    source_digest = "elementwise"
    source_files = ("operations/elementwise/*.py",)

    @property
    def signature(self) -> ElementwiseSignature:
        return ElementwiseSignature(self.op, self.output)

    @property
    def checker(self) -> ElementwiseChecker:
        return ElementwiseChecker(self.signature)

    @property
    def variant_values(self) -> Mapping[str, Value]:  # type: ignore[override]
        return {"op": self.op, "output": self.output}

    def variant_parameters(self, ops: Mapping[str, Op]) -> tuple[Parameter, ...]:
        return Parameter("op", "convert", tuple(_FUNCTORS)), Parameter("output", choices=_TYPES)

    def variant(self, values: Mapping[str, Value], arch: Arch, ops: Mapping[str, Op]) -> Operation:
        op, output = str(values["op"]), str(values["output"])
        return Elementwise(f"elementwise_{op}_to_{output}", op, output)

    def kernel_name(self, dtype: str, layout: str, spelled: str) -> str:
        """The name starts as a GEMM kernel's does, because some tools split names that way."""
        return f"gemm_{dtype}_{layout}_{self.name}_{spelled}"


ELEMENTWISE = Elementwise()
