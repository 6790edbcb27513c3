"""One set of inputs on the device, with the outputs that they must give."""

import itertools
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import numpy as np

from gemmery.bench.reads import OPERATION_READS
from gemmery.bench.verification.buffers import Buffer, padded
from gemmery.bench.verification.inputs import Recipe, write_inputs
from gemmery.bench.verification.mismatches import WrongResult, describe_mismatches
from gemmery.model.cases import Case
from gemmery.model.checker import OperationError
from gemmery.model.device import Comparison, Device
from gemmery.model.operands import Operand
from gemmery.model.operation import Operation
from gemmery.model.tolerance import Tolerance
from gemmery.runtime import DeviceError, GemmeryError
from gemmery.runtime.abi import View

_FLUSHED = 2.0**-126  # fp32's smallest normal number, below which hardware may give zero
# An operation's absolute tolerance is for results of ordinary size. With scaled inputs it counts
# as a share of the largest result instead, within these limits.
_LEAST_SHARE, _MOST_SHARE = 2.0**-10, 2.0**-3


@contextmanager
def blaming(operation: Operation, case: Case | str) -> Iterator[None]:
    """Around an operation's own code, whose failure must not count against a kernel."""
    OPERATION_READS.turn_to(operation)
    try:
        with np.errstate(all="ignore"):
            yield
    except OperationError as error:
        raise OperationError(f"the operation {operation.name}, on {case}: {error}") from None
    except (GemmeryError, MemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
        raise OperationError(
            f"the operation {operation.name}, on {case}: in {own[-1].name}, line "
            f"{own[-1].lineno}: {type(error).__name__}: {error}"
        ) from None


class Dataset:
    """No kernel is given its memory: it is copied to where the operands lie."""

    def __init__(
        self, device: Device, operation: Operation, case: Case, recipe: Recipe, judged: bool = True
    ) -> None:
        """Unless it is `judged`, it has no reference."""
        self._device = device
        with blaming(operation, case):
            operands = operation.signature.operands(case)
            read = [each for each in operands if each.is_read]
            self.written = [each for each in operands if each.is_written and judged]
            self._memory, views = place(device, [*read, *(o.reference for o in self.written)])
            self.inputs, self.expected = views[: len(read)], views[len(read) :]
            write_inputs(device, case, read, self.inputs, recipe)
            if judged:
                operation.checker.write_reference(device, case, self.inputs, self.expected)
            self._tolerances = [
                self._tolerance(operation, case, recipe, *each)
                for each in zip(self.written, self.expected, strict=True)
            ]
        self._checksum = self._memory.checksum()

    @staticmethod
    def bytes_for(operands: Sequence[Operand]) -> int:
        return sum(o.bytes * o.is_read + o.reference.bytes * o.is_written for o in operands)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._memory.free()

    def _tolerance(
        self, operation: Operation, case: Case, recipe: Recipe, output: Operand, expected: View
    ) -> Tolerance | None:
        exact = operation.checker.is_exact(case, recipe.init) and not recipe.hardened
        own = operation.checker.tolerance(case, output)
        if own is None or (exact and not recipe.scaled):
            return None
        if not (recipe.scaled or recipe.hardened):
            return own
        absolute = own.absolute
        if recipe.scaled:
            itself = self._device.compare([expected.address], expected.dtype, expected, None)
            share = _LEAST_SHARE if exact else min(max(absolute, _LEAST_SHARE), _MOST_SHARE)
            underflow = Tolerance.one_rounding(output.dtype).absolute
            absolute = share * itself.largest_reference + underflow
        return Tolerance(own.relative, absolute + _FLUSHED)

    def check(self, results: Sequence[Sequence[int]], tile: tuple[int, int]) -> Comparison:
        """Raises WrongResult. Each result has the address of a dense copy of each output."""
        comparisons = []
        for index, (output, expected) in enumerate(zip(self.written, self.expected, strict=True)):
            addresses, tolerance = [each[index] for each in results], self._tolerances[index]
            comparisons.append(self._device.compare(addresses, output.dtype, expected, tolerance))
            for address in addresses if comparisons[-1].mismatches else ():
                self._explain(output, address, expected, tolerance, tile)
        non_zero = sum(each.non_zero for each in comparisons)
        worst = max(comparisons, key=lambda each: each.max_rel)
        return Comparison(0, non_zero, worst.largest_error, worst.largest_reference)

    def _explain(
        self,
        output: Operand,
        address: int,
        expected: View,
        tolerance: Tolerance | None,
        tile: tuple[int, int],
    ) -> None:
        device = self._device
        if not (count := device.compare([address], output.dtype, expected, tolerance).mismatches):
            return
        self.require_intact()
        found, right = device.read(output.view(address)), device.read(expected)
        which = f" of {output.name}" if len(self.written) > 1 else ""
        raise WrongResult(
            f"{count} of {output.elements} elements{which} "
            f"{'are out of tolerance' if tolerance else 'differ in the exact check'}; "
            + describe_mismatches(found, right, tolerance, tile)
        )

    def require_intact(self) -> None:
        if self._memory.checksum() != self._checksum:
            raise DeviceError("a stray write damaged the reference")


def place(device: Device, operands: Sequence[Operand]) -> tuple[Buffer, list[View]]:
    """One buffer, and a dense view in it for each operand."""
    starts = list(itertools.accumulate((padded(each.bytes) for each in operands), initial=0))
    memory = Buffer(device, starts[-1])
    placed = zip(operands, starts, strict=False)
    return memory, [operand.view(memory.address() + start) for operand, start in placed]
