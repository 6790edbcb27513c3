"""Convert, square and add, from any of three types to any."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gemmery.archs import Arch
from gemmery.contracts.cases import Case
from gemmery.contracts.operands import Array, Operand
from gemmery.contracts.operation import Operation
from gemmery.contracts.ops import Op
from gemmery.contracts.parameters import Parameter, Value
from gemmery.contracts.tolerance import Tolerance
from gemmery.operations.matrices import MatrixOperation

_FUNCTORS = {"convert": "PassThrough", "square": "Square", "add": "MultiDAdd"}
_TYPES = ("fp32", "fp16", "bf16")


@dataclass(frozen=True)
class Elementwise(MatrixOperation):
    op: str = "convert"
    output: str = "fp32"

    kind = "elementwise"
    dtypes = _TYPES
    layouts = ("rrr",)
    synonyms = (("rrrr", "rrr"),)
    source_digest = "elementwise"

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", f"elementwise_{self.op}_to_{self.output}")

    @property
    def inputs(self) -> int:
        return 2 if self.op == "add" else 1

    @property
    def variant_values(self) -> Mapping[str, Value]:  # type: ignore[override]
        return {"op": self.op, "output": self.output}

    def variant_parameters(self, ops: Mapping[str, Op]) -> tuple[Parameter, ...]:
        return Parameter("op", "convert", tuple(_FUNCTORS)), Parameter("output", choices=_TYPES)

    def variant(self, values: Mapping[str, Value], arch: Arch, ops: Mapping[str, Op]) -> Operation:
        return Elementwise(str(values["op"]), str(values["output"]))

    def kernel_name(self, dtype: str, layout: str, spelled: str) -> str:
        """Every built-in kernel's name starts alike, which tools that split it rely on."""
        return f"gemm_{dtype}_{layout}_{self.name}_{spelled}"

    def headers(self) -> list[str]:
        return ["common/elements.hpp", "ops/builtin.hpp"]

    def definition(self, dtype: str, layout: str) -> str:
        return (
            "struct Variant {\n"
            f"  using Element = gemmery::{dtype.capitalize()};\n"
            f"  using Output = gemmery::{self.output.capitalize()};\n"
            f"  using Op = gemmery::ops::{_FUNCTORS[self.op]};\n"
            f"  static constexpr int kInputs = {self.inputs};\n"
            "};\n"
        )

    def operands(self, case: Case) -> tuple[Operand, ...]:
        shape = (case.m, case.n)
        inputs = (Operand(name, case.dtype, shape) for name in "XY"[: self.inputs])
        return (*inputs, Operand("the output", self.output, shape))

    def reference(self, inputs: Sequence[Array]) -> Array:
        """In fp32, which is what defines the result."""
        x, *others = (each.astype(np.float32, copy=False) for each in inputs)
        return x * x if self.op == "square" else sum(others, x)

    def is_exact(self, init: str) -> bool:
        return True

    def tolerance(self, case: Case) -> Tolerance:
        return Tolerance.one_rounding(self.output)


ELEMENTWISE = Elementwise()
