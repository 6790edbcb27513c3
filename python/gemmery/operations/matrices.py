"""An operation that is written as a class: matrices of M, N and K in, and one matrix out.

`gemmery.authoring` exports it as `Operation`. It adapts those methods to the contract.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from gemmery.contracts.cases import Case, Shape
from gemmery.contracts.checker import Checker, OperationError
from gemmery.contracts.device import Device
from gemmery.contracts.distributions import FOR_ANY_OPERATION
from gemmery.contracts.operands import EXTREMES, Array, Operand
from gemmery.contracts.operation import Operation
from gemmery.contracts.signature import Signature, SizeSource
from gemmery.contracts.tolerance import Tolerance
from gemmery.runtime.abi import MOST_DIMENSIONS, View
from gemmery.runtime.dtypes import DTYPES, numpy_type

_SIDES = ("M", "N", "K")
_EDGE_SHAPES = ((128, 256, 256), (130, 77, 203), (1, 8, 8), (37, 264, 136))


class MatrixCase(Case):
    """Makes a case from M, N and K."""

    def __new__(  # type: ignore[misc]
        cls, dtype: str, layout: str, m: int, n: int, k: int, batch: int = 1,
        groups: tuple[Shape, ...] = (),
    ) -> Case:  # fmt: skip
        return Case(dtype, layout, _SIDES, (m, n, k), batch, groups)


class MatrixOperation(Operation):
    """A subclass sets `name` and `dtypes`, and writes the abstract methods."""

    sides = "MN"  # the sizes that its problems must give; the others are then 1
    extremes: tuple[str, ...] = EXTREMES

    @abstractmethod
    def operands(self, case: Case) -> tuple[Operand, ...]:
        """The inputs, then the output, which is row-major."""

    @abstractmethod
    def reference(self, inputs: Sequence[Array]) -> Array: ...

    @abstractmethod
    def tolerance(self, case: Case) -> Tolerance:
        """For inputs of zero mean and unit variance."""

    def is_exact(self, init: str) -> bool:
        """Whether the output on that kind of input must be the reference rounded, to the bit."""
        return False

    def trial_cases(self, dtype: str, layout: str) -> list[Case]:
        """Small problems with awkward sides, but for those that its own methods cannot take."""
        cases = []
        for shape in _EDGE_SHAPES:
            case = self.signature.case(dtype, layout, *shape[: 3 if "K" in self.sides else 2])
            with suppress(Exception), np.errstate(all="ignore"):
                *inputs, output = self.operands(case)
                result = self.reference([np.ones(o.shape, numpy_type(o.dtype)) for o in inputs])
                cases += [case] * (result.shape == output.shape)
        return cases

    def headers(self) -> list[str]:
        return Signature.headers(self.signature)

    def definition(self, dtype: str, layout: str) -> str:
        return Signature.definition(self.signature, dtype, layout)

    @property
    def signature(self) -> Signature:
        return _Signature(self)

    @property
    def checker(self) -> Checker:
        return _Checker(self)

    def mistakes(self) -> Iterator[str]:
        """What the class states that no call could hold."""
        if self.sides not in ("M", "MN", "MNK"):
            yield f"its sides are {self.sides!r}, not MN or MNK; declare_operation takes any sizes"
        try:
            operands = self.operands(MatrixCase(self.dtypes[0], self.layouts[0], *_EDGE_SHAPES[0]))
        except Exception:  # it may take only some sizes, and a problem's own failure is reported
            return
        if not isinstance(operands, tuple | list) or not all(
            isinstance(each, Operand) for each in operands
        ):
            yield "its `operands` must return a tuple of Operands"
        for each in operands:
            if each.dtype not in DTYPES or DTYPES[each.dtype].bits < 8:
                yield f"{each.name} has the dtype {each.dtype!r}, which no call can hold"
            if not 1 + (not each.row_major) <= len(each.shape) <= MOST_DIMENSIONS:
                yield f"{each.name} has the shape {each.shape}, which no call can hold"


class _Signature(Signature):
    sizes = _SIDES
    size_sources = (SizeSource(-1, 0), SizeSource(-1, -1), SizeSource(0, -1))

    def __init__(self, operation: MatrixOperation) -> None:
        self._operation = operation
        self.pins = {"split_k": 1}  # a problem file may have been written for a GEMM
        self.size_defaults = {side: 1 for side in _SIDES if side not in operation.sides}

    def operands(self, case: Case) -> tuple[Operand, ...]:
        *inputs, output = self._operation.operands(case)
        extremes = self._operation.extremes
        return (*(replace(each, extremes=extremes) for each in inputs), replace(output, role="out"))

    def headers(self) -> list[str]:
        return self._operation.headers()

    def definition(self, dtype: str, layout: str) -> str:
        return self._operation.definition(dtype, layout)


class _Checker(Checker):
    def __init__(self, operation: MatrixOperation) -> None:
        self._operation = operation
        if not type(operation).__module__.startswith("gemmery.operations."):
            self.is_users, self.distributions = True, FOR_ANY_OPERATION

    def evaluate(self, device: Device, case: Case, inputs: Sequence[Array]) -> Sequence[Array]:
        return [self._operation.reference(inputs)]

    def write_reference(
        self, device: Device, case: Case, inputs: Sequence[View], expected: Sequence[View]
    ) -> None:
        [output] = expected
        result = self._operation.reference([device.read(view) for view in inputs])
        if (shape := getattr(result, "shape", None)) != output.shape:
            raise OperationError(f"its reference has the shape {shape}, not {output.shape}")
        device.write(output, result)

    def tolerance(self, case: Case, output: Operand) -> Tolerance:
        return self._operation.tolerance(case)

    def edge_cases(self, dtype: str, layout: str) -> list[Case]:
        return self._operation.trial_cases(dtype, layout)

    def is_exact(self, case: Case, init: str) -> bool:
        return self._operation.is_exact(init)
