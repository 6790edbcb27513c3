"""One set of inputs on the device, with the expected outputs."""

import functools
import itertools
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import numpy as np

from gemmery.bench.reads import OPERATION_READS
from gemmery.bench.verification.buffers import Buffer, padded
from gemmery.bench.verification.inputs import Recipe, write_inputs
from gemmery.bench.verification.mismatches import (
    NearMiss,
    WrongResult,
    describe_mismatches,
    passing_tolerance,
    within_tolerance,
)
from gemmery.bench.verification.review import Review
from gemmery.bench.verification.truncation import SAMPLED_ELEMENTS, Roundings
from gemmery.contracts.cases import Case
from gemmery.contracts.checker import OperationError
from gemmery.contracts.device import Comparison, Device
from gemmery.contracts.operands import Operand
from gemmery.contracts.operation import Operation
from gemmery.contracts.tolerance import Tolerance
from gemmery.runtime import DeviceError, GemmeryError
from gemmery.runtime.abi import View
from gemmery.runtime.dtypes import DTYPES

_FLUSHED = 2.0**-126  # fp32's smallest normal number, below which hardware may give zero
# An operation's absolute tolerance assumes results of ordinary size. With scaled inputs it is taken
# as a share of the largest result instead, within these limits.
_LEAST_SHARE, _MOST_SHARE = 2.0**-10, 2.0**-3


@contextmanager
def operation_errors(operation: Operation, case: Case | str) -> Iterator[None]:
    """Run an operation's own code, so that a failure is its error and not a kernel's."""
    OPERATION_READS.switch_to(operation)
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
    """Inputs and their reference. Kernels get copies, and never see this memory."""

    def __init__(
        self,
        device: Device,
        operation: Operation,
        case: Case,
        recipe: Recipe,
        with_reference: bool = True,
    ) -> None:
        """Without a reference, a dataset can be launched on but not checked."""
        self._device, self._operation, self._case, self._recipe = device, operation, case, recipe
        with operation_errors(operation, case):
            self._operands = operands = operation.signature.operands(case)
        read = [each for each in operands if each.is_read]
        self.written = [each for each in operands if each.is_written and with_reference]
        self._memory, views = place(device, [*read, *(o.reference for o in self.written)])
        self.inputs, self.expected = views[: len(read)], views[len(read) :]
        try:
            with operation_errors(operation, case):
                write_inputs(device, case, read, self.inputs, recipe)
                operation.checker.complete_inputs(device, case, self.inputs)
                if with_reference:
                    operation.checker.write_reference(device, case, self.inputs, self.expected)
                self._tolerances = [
                    self._tolerance(*each) for each in zip(self.written, self.expected, strict=True)
                ]
        except (OperationError, MemoryError) as error:
            self._memory.free()
            if isinstance(error, OperationError) and (advice := self._advice_on_integers):
                raise OperationError(f"{error}.{advice}") from None
            raise
        self._first_checksums = self._checksums()

    @staticmethod
    def bytes_for(operands: Sequence[Operand]) -> int:
        return sum(o.bytes * o.is_read + o.reference.bytes * o.is_written for o in operands)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._memory.free()

    def _tolerance(self, output: Operand, expected: View) -> Tolerance | None:
        checker, recipe = self._operation.checker, self._recipe
        exact = checker.is_exact(self._case, recipe.init) and not recipe.hardened
        own = checker.tolerance(self._case, output)
        is_scaled = recipe.scaled or recipe.distribution
        if own is None or (exact and not is_scaled):
            return None
        if not (is_scaled or recipe.hardened):
            return own
        absolute = own.absolute
        if is_scaled and DTYPES[output.dtype].is_float:
            share = _LEAST_SHARE if exact else min(max(absolute, _LEAST_SHARE), _MOST_SHARE)
            shrinks = not recipe.distribution or recipe.distribution.scale < 1
            if not (recipe.distribution and checker.is_users):
                absolute = share * self._largest(expected) + absolute * (not shrinks)
            elif shrinks:  # the review allows more where these inputs need it
                absolute = min(absolute, _LEAST_SHARE * self._largest(expected))
            absolute += Tolerance.one_rounding(output.dtype).absolute
        return Tolerance(own.relative, absolute + _FLUSHED)

    def _largest(self, view: View) -> float:
        return self._device.compare([view.address], view.dtype, view, None).largest_reference

    def unchecked_outputs(self) -> dict[str, str]:
        """Map each output whose tolerance would pass all zeros to an explanation."""
        return {
            output.name: f"with relative {own.relative:.2g} and absolute {own.absolute:.2g}, an "
            f"output of zeros would pass, since no result is above {largest:.2g}"
            for output, view, own in zip(self.written, self.expected, self._tolerances, strict=True)
            if own and 0 < (largest := self._largest(view)) <= own.relative * largest + own.absolute
        }

    def check(self, results: Sequence[Sequence[int]], tile: tuple[int, int]) -> Comparison:
        """Raise WrongResult on a mismatch. Each result lists its dense outputs' addresses."""
        comparisons = []
        for index, (output, expected) in enumerate(zip(self.written, self.expected, strict=True)):
            addresses, tolerance = [each[index] for each in results], self._tolerances[index]
            comparisons.append(self._device.compare(addresses, output.dtype, expected, tolerance))
            for address in addresses if comparisons[-1].mismatches else ():
                self._raise_if_wrong(index, address, tile)
        non_zero = sum(each.non_zero for each in comparisons)
        worst = max(comparisons, key=lambda each: each.max_rel)
        return Comparison(0, non_zero, worst.largest_error, worst.largest_reference)

    def _raise_if_wrong(self, index: int, address: int, tile: tuple[int, int]) -> None:
        device, is_users = self._device, self._operation.checker.is_users
        output, expected, own = self.written[index], self.expected[index], self._tolerances[index]
        if not device.compare([address], output.dtype, expected, own).mismatches:
            return
        self.require_intact()
        found, right = device.read(output.view(address)), device.read(expected)
        wrong = ~within_tolerance(found, right, own)
        if is_users:
            with operation_errors(self._operation, self._case):
                wrong = self._review.faults(index, found, wrong, own)
        if not wrong.any():  # the device may round a borderline element the other way
            return
        which = f" of {output.name}" if len(self.written) > 1 else ""
        text = (
            f"{np.count_nonzero(wrong)} of {output.elements} elements{which} "
            f"{'are out of tolerance' if own else 'differ in the exact check'}; "
            + describe_mismatches(found, right, wrong, tile)
        )
        bits = [DTYPES[each.dtype].bits for each in self._operands if DTYPES[each.dtype].is_float]
        if is_users and bits and (wider := passing_tolerance(found, right, wrong, own, min(bits))):
            stated = f"{{relative: {wider.relative:g}, absolute: {wider.absolute:g}}}"
            stated = f"{{{output.name}: {stated}}}" if which else stated
            raise NearMiss(
                f"{text}. Every miss is as small as roundings make them, so if the kernel only "
                f"rounds in another way, `tolerance: {stated}` would pass"
            )
        advice = self._advice_on_integers
        raise WrongResult(f"{text}.{advice}" if advice else text)

    @functools.cached_property
    def _review(self) -> Review:
        inputs = [self._device.read(view) for view in self.inputs]
        checker = self._operation.checker
        return Review(self._device, checker, self._case, self._recipe, self._operands, inputs)

    @property
    def _advice_on_integers(self) -> str:
        names = [each.name for each in self._operands if each.spans_integers]
        advice = "may hold any value of its type; a `fill` states a narrower domain, as for indices"
        return f" The input {' or '.join(names)} {advice}" if names else ""

    def add_roundings(self, addresses: Sequence[int], roundings: Roundings) -> None:
        """Sample how dense outputs were rounded, unless the operation states a tolerance."""
        device = self._device
        for output, address, expected in zip(self.written, addresses, self.expected, strict=True):
            if output.dtype in ("fp16", "bf16") and not self._operation.checker.states_tolerance:
                count = min(output.elements, SAMPLED_ELEMENTS)
                found = device.download(address, count, output.dtype)
                roundings.add(found, device.download(expected.address, count, expected.dtype))

    def _checksums(self) -> list[int]:
        return self._device.checksums([self._memory.with_guard_bands()])

    def require_intact(self) -> None:
        if self._checksums() != self._first_checksums:
            raise DeviceError("a stray write damaged the reference")


def require_failing_zeros(operation: Operation, case: Case, datasets: Sequence[Dataset]) -> None:
    """Raise OperationError if a user's tolerance passes zeros on all of these datasets."""
    unchecked = [each.unchecked_outputs() for each in datasets if operation.checker.is_users]
    for name, reason in unchecked[-1].items() if unchecked else ():
        if all(name in each for each in unchecked):
            raise OperationError(
                f"the operation {operation.name}, on {case}: the tolerance of {name} cannot fail: "
                f"{reason}. Keep `relative` far below 1, and `absolute` far below the results"
            )


def place(device: Device, operands: Sequence[Operand]) -> tuple[Buffer, list[View]]:
    """Allocate one buffer with a dense view for each operand."""
    starts = list(itertools.accumulate((padded(each.bytes) for each in operands), initial=0))
    memory = Buffer(device, starts[-1])
    placed = zip(operands, starts, strict=False)
    return memory, [operand.view(memory.address() + start) for operand, start in placed]
