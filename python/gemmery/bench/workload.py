"""One problem's operands for timing, kept on the device from one kernel to the next."""

from collections.abc import Sequence
from contextlib import ExitStack

from gemmery.bench.method import Inputs
from gemmery.bench.sanitizers import fenced
from gemmery.bench.verification.buffers import POISON, Buffer, Workspace, require_memory
from gemmery.bench.verification.datasets import (
    Dataset,
    operation_errors,
    place,
    require_failing_zeros,
)
from gemmery.bench.verification.inputs import Recipe
from gemmery.bench.verification.mismatches import UNKNOWN_TILE, WrongResult
from gemmery.bench.verification.plans import PlannedCandidate
from gemmery.contracts.cases import Case
from gemmery.contracts.device import Comparison, Device
from gemmery.contracts.operation import Launch, Operation
from gemmery.runtime.abi import Binary

MOST_SETS = 256  # smaller problems get a cache flush before each sample instead
_MOST_LAUNCHES = 1024


class Workload:
    """Sets of operands that together overflow the cache.

    Each set holds one of two datasets, and switches to the other after use. A launch reads one set
    and writes alternately to that set or the next, so an output never already holds its expected
    values. `sets` lists those pairings.
    """

    def __init__(self, device: Device, operation: Operation, case: Case, inputs: Inputs) -> None:
        self.device, self.operation, self.case = device, operation, case
        self.timing = inputs.timing
        with operation_errors(operation, case):
            self.operands = operands = operation.signature.operands(case)
            self.flops, self.least_bytes = operation.flops(case), operation.least_bytes_moved(case)
            bytes_moved = operation.bytes_moved(case)
        footprint = max(sum(operand.bytes for operand in operands), 1)
        rotation_bytes = device.info.method.rotations * device.info.cache_bytes
        # Only what a launch touches displaces the cache, and that may be a few of many experts.
        touched = max(min(footprint, bytes_moved), 1)
        self.set_count = count = min(max(2 * -(-rotation_bytes // (2 * touched)), 2), MOST_SETS)
        self.needs_flush = count * touched < rotation_bytes
        self._eviction_bytes = min(rotation_bytes, 2 * device.info.cache_bytes)
        require_memory(device, count * footprint + 3 * Dataset.bytes_for(operands) + rotation_bytes)

        with ExitStack() as self._held:
            self._fill(inputs, rotation_bytes)
            self._held = self._held.pop_all()

    def _fill(self, inputs: Inputs, rotation_bytes: int) -> None:
        device, operation, case, operands = self.device, self.operation, self.case, self.operands
        count = self.set_count
        self.workspace = Workspace(device)
        self._held.callback(self.workspace.free)
        self._eviction = self._buffer(rotation_bytes if self.needs_flush else self._eviction_bytes)
        self._buffers = [self._buffer(operand.bytes, count) for operand in operands]
        self.integers, *self.timed = (
            self._held.enter_context(Dataset(device, operation, case, Recipe("", init, seed)))
            for init, seed in (
                ("integers", 3 * inputs.seed),
                (inputs.init, 3 * inputs.seed + 1),
                (inputs.init, 3 * inputs.seed + 2),
            )
        )
        # An operand that is updated in place is valid for only one launch.
        self._updates_in_place = any(each.is_read and each.is_written for each in operands)
        shifts = (0,) if self._updates_in_place else (0, 1)
        self._pairings = [(i, (i + shift) % count) for shift in shifts for i in range(count)]
        self.sets = [
            [
                operand.view(buffer.address(written if operand.is_written else read))
                for operand, buffer in zip(operands, self._buffers, strict=True)
            ]
            for read, written in self._pairings
        ]
        signature = operation.signature
        self._addresses = [[v.address for v in signature.call(case, s)[0]] for s in self.sets]
        self._extents = [
            [(view.address, operand.bytes) for view, operand in zip(views, operands, strict=True)]
            for views in self.sets
        ]
        self._next = 0
        self._contents = [self.timed[index % 2] for index in range(count)]
        self._input_checksums: dict[Dataset, list[int]] = {}
        for dataset in (self.integers, *self.timed):
            self._load(0, dataset)
            self._input_checksums[dataset] = self._checksum_inputs(0)
        self.reset()

    def _buffer(self, size: int, copies: int = 1) -> Buffer:
        buffer = Buffer(self.device, size, copies)
        self._held.callback(buffer.free)
        return buffer

    def free(self) -> None:
        self._held.close()

    def audit(self) -> None:
        """Check the operation's reference, and that its tolerance can reject a result."""
        require_failing_zeros(self.operation, self.case, self.timed)
        memory, scratch = place(self.device, [each.reference for each in self.integers.written])
        with operation_errors(self.operation, self.case):
            self.operation.checker.audit(self.device, self.case, self.timed[0].inputs, scratch)
        memory.free()

    def plan(
        self, binary: Binary, options: str = "", kernel: str | None = None
    ) -> PlannedCandidate:
        call = self.operation.signature.call(self.case, self.sets[0])
        return PlannedCandidate(
            self.device, self.workspace, binary, self.operation.name, call, options, kernel
        )

    def launcher(self, candidate: PlannedCandidate) -> Launch:
        def launch(index: int) -> None:
            candidate.run(self._addresses[index])

        return fenced(launch, self._extents) if self.device.kind == "cpu" else launch

    def baseline(self) -> Launch:
        with operation_errors(self.operation, self.case):
            baseline = self.operation.baselines[self.device.kind]
            return baseline.launcher(self.device, self.case, self.sets)

    def reset(self) -> None:
        """Reload every set, undoing whatever a wrong kernel wrote."""
        for dataset in (self.integers, *self.timed):
            dataset.require_intact()
        for buffer in self._buffers:
            buffer.poison_all()
        for index in range(self.set_count):
            self._load(index, self.timed[index % 2])

    def _load(self, index: int, dataset: Dataset) -> None:
        read = (pair for pair in zip(self.operands, self._buffers, strict=True) if pair[0].is_read)
        for (operand, buffer), source in zip(read, dataset.inputs, strict=True):
            self.device.copy(buffer.address(index), source.address, operand.bytes)
        self._contents[index] = dataset

    def _poison_outputs(self, index: int) -> None:
        for operand, buffer in zip(self.operands, self._buffers, strict=True):
            if not operand.is_read:
                buffer.poison(operand.bytes, index)

    def _checksum_inputs(self, index: int) -> list[int]:
        pairs = zip(self.operands, self._buffers, strict=True)
        inputs = (buffer for operand, buffer in pairs if not operand.is_written)
        return self.device.checksums([buffer.with_guard_bands(index) for buffer in inputs])

    def replay_length(self, launch_seconds: float, replay_seconds: float) -> int:
        most = self.set_count if self.needs_flush or self._updates_in_place else _MOST_LAUNCHES
        count = max(min(round(replay_seconds / max(launch_seconds, 1e-7)), most), 1)
        # A graph replays the same launches each time, so it must cover every set.
        return -(-count // self.set_count) * self.set_count if self.device.replays_graphs else count

    def take(self, count: int) -> list[int]:
        """Return the next `count` indices into `sets`, continuing the rotation."""
        first, self._next = self._next, (self._next + count) % len(self.sets)
        return [(first + step) % len(self.sets) for step in range(count)]

    def flush_cache(self) -> None:
        if self.needs_flush:
            self.device.fill(self._eviction.address(), POISON, self._eviction.size)

    def check(self, used: Sequence[int], candidate: PlannedCandidate | None) -> Comparison:
        """Raise WrongResult unless these launches wrote the right outputs and nothing else."""
        read, written = self._pairings[used[0]]
        outputs = [p for p in zip(self.operands, self._buffers, strict=True) if p[0].is_written]
        for operand, buffer in outputs:
            if side := buffer.overrun(operand.bytes, written):
                raise WrongResult(f"it wrote {side} of {operand.name}")
        if candidate:
            candidate.check_workspace()
        due = {to: self._contents[of] for of, to in map(self._pairings.__getitem__, used)}
        for dataset in dict.fromkeys(due.values()):
            results = [[b.address(to) for _, b in outputs] for to in due if due[to] is dataset]
            comparison = dataset.check(results, candidate.tile if candidate else UNKNOWN_TILE)
        if self._checksum_inputs(read) != self._input_checksums[self._contents[read]]:
            raise WrongResult("it wrote to its inputs")
        return comparison

    def renew(self, used: Sequence[int]) -> None:
        """Swap the inputs of these launches to the other dataset, and poison their outputs."""
        pairings = [self._pairings[index] for index in used]
        for read in dict.fromkeys(read for read, _ in pairings):
            self._load(read, self.timed[self._contents[read] is self.timed[0]])
        # Evict the new inputs, or the next launches would pay for their write-back.
        self.device.read_through(self._eviction.address(), self._eviction_bytes)
        for written in dict.fromkeys(written for _, written in pairings):
            self._poison_outputs(written)

    def verify(
        self, dataset: Dataset, launch: Launch, candidate: PlannedCandidate | None = None
    ) -> tuple[Comparison, float]:
        """Launch once on the first set and check it. Return the comparison and a rough time."""
        before = self._contents[0]
        self._load(0, dataset)
        if candidate:
            candidate.poison_workspace()
        seconds = self.device.stopwatch(lambda: launch(0))()
        comparison = self.check([0], candidate)
        self._load(0, before)
        self._poison_outputs(0)
        return comparison, seconds
