"""Launches kernels on operands that border unmapped memory, with poison between their rows."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from gemmery.bench.verification.buffers import POISON, Buffer, padded
from gemmery.bench.verification.datasets import Dataset, place
from gemmery.bench.verification.mismatches import WrongResult
from gemmery.bench.verification.plans import PlannedCandidate
from gemmery.contracts.device import Device, Region, Span
from gemmery.contracts.operands import Operand, span_of
from gemmery.runtime.abi import View
from gemmery.runtime.dtypes import bytes_of


@dataclass(frozen=True)
class Placement:
    """Where operands lie in guarded memory. Operands cycle through the gaps and offsets."""

    at_end: bool = False  # next to the unmapped memory after them, not before
    gaps: tuple[int, ...] = (0,)  # elements of padding after each row
    offsets: tuple[int, ...] = (0,)  # elements from the unmapped memory
    in_bytes: bool = False  # gaps and offsets count bytes, rounded up to whole elements
    alignment: int = 1  # each start is rounded down to a multiple of this many bytes

    def __str__(self) -> str:
        side = "end just before" if self.at_end else "start just after"
        words = [f"operands that {side} unmapped memory"] * (not any(self.offsets))
        unit = " bytes" * self.in_bytes
        words += [f"leading dimensions padded by {self.gaps}{unit}"] * any(self.gaps)
        words += [f"offsets of {self.offsets}{unit}"] * any(self.offsets)
        return " and ".join(words)

    def view(self, index: int, operand: Operand) -> tuple[View, int]:
        """Return an operand's view at address 0, and the bytes it needs with its offset."""
        gap = 0 if operand.dense else self.gaps[index % len(self.gaps)]
        offset = self.offsets[index % len(self.offsets)]
        unit = bytes_of(operand.dtype, operand.alignment) if self.in_bytes else 1
        gap, offset = (-(-each // unit) * operand.alignment for each in (gap, offset))
        view = operand.view(0, gap)
        return view, bytes_of(view.dtype, span_of(view) + offset)


class GuardedOperands:
    """Guarded memory for a problem's operands in some placements, poisoned between launches."""

    def __init__(
        self,
        device: Device,
        operands: Sequence[Operand],
        placements: Sequence[Placement],
        held: ExitStack,
    ) -> None:
        self._device = device
        self._regions = [
            held.enter_context(device.guarded(max(p.view(index, each)[1] for p in placements)))
            for index, each in enumerate(operands)
        ]
        memory, self._copies = place(device, operands)  # as the last launch left them
        self._poison = Buffer(device, 8)
        held.callback(memory.free)
        held.callback(self._poison.free)
        self.poison()
        self._poisoned = self._checksum_regions()

    def _checksum_regions(self) -> list[int]:
        return self._device.checksums([_whole(region) for region in self._regions])

    def poison(self) -> None:
        for region in self._regions:
            start, size = _whole(region)
            self._device.fill(start, POISON, size)

    def views(self, operands: Sequence[Operand], placement: Placement) -> list[View]:
        views = []
        for index, (operand, region) in enumerate(zip(operands, self._regions, strict=True)):
            view, size = placement.view(index, operand)
            start = region.size - size if placement.at_end else size - _span_bytes(view)
            start -= start % placement.alignment
            views.append(view._replace(address=region.address + start))
        return views

    def launch(
        self,
        candidate: PlannedCandidate,
        operands: Sequence[Operand],
        views: Sequence[View],
        addresses: Sequence[int],
        dataset: Dataset,
        over_last_results: bool = False,
    ) -> float:
        """Launch a candidate, and return a rough time.

        The inputs are copied in just before the launch and the outputs out just after it, on the
        same stream. A kernel that works on another stream therefore fails.
        """
        device, inputs = self._device, iter(dataset.inputs)
        candidate.poison_workspace()
        device.stall()
        for operand, view, copy in zip(operands, views, self._copies, strict=True):
            if operand.is_read or over_last_results:
                self._move(view, next(inputs) if operand.is_read else copy)
        seconds = device.stopwatch(lambda: candidate.run(addresses))
        for index in sorted(range(len(views)), key=lambda i: not operands[i].is_written):
            self._move(self._copies[index], views[index])
            self._erase(views[index])
        return seconds()

    def check(
        self, candidate: PlannedCandidate, operands: Sequence[Operand], dataset: Dataset
    ) -> None:
        """Raises WrongResult unless the last launch wrote the right outputs and nothing else."""
        device = self._device
        device.wait_for_all_streams()
        candidate.check_workspace()
        dataset.check([self.results(operands)], candidate.tile)
        checksums = self._checksum_regions()
        for operand, now, poisoned in zip(operands, checksums, self._poisoned, strict=True):
            if now != poisoned:
                raise WrongResult(f"it wrote around {operand.name}, or after its launch had ended")
        read = (pair for pair in zip(operands, self._copies, strict=True) if pair[0].is_read)
        inputs = [(*x, y) for x, y in zip(read, dataset.inputs, strict=True) if not x[0].is_written]
        checksums = device.checksums(
            [(view.address, padded(operand.bytes)) for operand, *views in inputs for view in views]
        )
        for (operand, *_), now, before in zip(inputs, checksums[::2], checksums[1::2], strict=True):
            if now != before:
                raise WrongResult(f"it wrote to its input {operand.name}")

    def results(self, operands: Sequence[Operand]) -> list[int]:
        """List the addresses of dense copies of the last launch's outputs."""
        copies = zip(operands, self._copies, strict=True)
        return [copy.address for each, copy in copies if each.is_written]

    def _move(self, to: View, source: View) -> None:
        if to.strides == source.strides:  # one of them is always dense
            self._device.copy(to.address, source.address, _span_bytes(to))
        else:
            self._device.copy_elements(to, source)

    def _erase(self, view: View) -> None:
        """Poison only a view's own elements, so that a write into a gap stays visible."""
        if span_of(view) == math.prod(view.shape):
            self._device.fill(view.address, POISON, _span_bytes(view))
        else:
            everywhere = (0,) * len(view.shape)
            poison = view._replace(address=self._poison.address(), strides=everywhere)
            self._device.copy_elements(view, poison)


def _span_bytes(view: View) -> int:
    return bytes_of(view.dtype, span_of(view))


def _whole(region: Region) -> Span:
    return region.address - region.margin, region.size + 2 * region.margin
