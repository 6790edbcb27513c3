"""Runs trials on candidates. Each trial is set up once, for all of them."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from gemmery.bench.verification.buffers import Workspace, require_memory
from gemmery.bench.verification.datasets import Dataset, operation_errors
from gemmery.bench.verification.guarded import GuardedOperands, Placement
from gemmery.bench.verification.inputs import Recipe
from gemmery.bench.verification.mismatches import NearMiss, WrongResult
from gemmery.bench.verification.plans import PlannedCandidate
from gemmery.bench.verification.trials import AT_START, Trial
from gemmery.bench.verification.truncation import Roundings
from gemmery.contracts.cases import Case
from gemmery.contracts.checker import OperationError
from gemmery.contracts.device import Device
from gemmery.contracts.operation import Operation
from gemmery.runtime import OperandError, UnsupportedError
from gemmery.runtime.abi import Binary

# A kernel counts as caching its results only if new inputs are this much slower in every attempt.
_ATTEMPTS, _SLOWER_FACTOR, _SLOWER_SECONDS = 12, 2, {"cpu": 1e-4}
_SLOWER_SECONDS_ON_A_GPU = 1e-5


@dataclass(frozen=True)
class Running:
    """What a worker is about to launch, so that a crash can be traced to it."""

    index: int  # of the candidate
    trial: str = ""


Announce = Callable[[Running | None], None]  # None precedes Gemmery's own work


@dataclass(eq=False)
class Record:
    """One candidate's results so far in a session."""

    binary: Binary
    options: str = ""
    kernel: str | None = None  # None leaves the choice to the library
    fault: str = ""
    is_near_miss: bool = False
    culprit: tuple[str, str] = ("", "")  # the kernel and options of the last launch
    taken: int = 0
    seconds: float = 0  # of its longest launch
    roundings: Roundings = field(default_factory=Roundings)
    declined: list[str] = field(default_factory=list)


class _Problem:
    """One problem's guarded memory, and the launches on it."""

    def __init__(
        self, session: "Session", case: Case, placements: Sequence[Placement], held: ExitStack
    ) -> None:
        self._session, device = session, session.device
        with operation_errors(session.operation, case):
            operands = session.operation.signature.operands(case)
        require_memory(device, 2 * sum(o.bytes for o in operands) + 2 * Dataset.bytes_for(operands))
        self._memory = GuardedOperands(device, operands, placements, held)
        self._workspace = Workspace(device)
        held.callback(self._workspace.free)

    def launcher(
        self, record: Record, case: Case, placement: Placement
    ) -> Callable[[Dataset, bool], float]:
        """Plan a call, and return a function that launches and checks it on a dataset."""
        operation, memory = self._session.operation, self._memory
        operands = operation.signature.operands(case)
        views = memory.views(operands, placement)
        call = operation.signature.call(case, views)
        candidate = PlannedCandidate(
            self._session.device, self._workspace, record.binary, operation.name, call,
            record.options, record.kernel,
        )  # fmt: skip
        record.culprit = candidate.call.choice[:2]
        addresses = [view.address for view in call[0]]

        def launch(dataset: Dataset, over_last_results: bool) -> float:
            seconds = memory.launch(
                candidate, operands, views, addresses, dataset, over_last_results
            )
            record.seconds = max(record.seconds, seconds)
            if dataset.expected:
                memory.check(candidate, operands, dataset)
                dataset.add_roundings(memory.results(operands), record.roundings)
            return seconds

        return launch

    @contextmanager
    def attempt(self, index: int, record: Record, label: str) -> Iterator[None]:
        self._session.announce(Running(index, label))
        try:
            yield
            record.taken += 1
        except (UnsupportedError, OperandError) as refusal:
            record.declined.append(f"{label}: {refusal}")
            self._memory.poison()
        except WrongResult as error:
            record.fault, record.is_near_miss = f"on {label}: {error}", isinstance(error, NearMiss)
            self._memory.poison()
        self._session.announce(None)


@dataclass
class Session:
    device: Device
    operation: Operation
    records: Sequence[Record]
    announce: Announce = lambda running: None

    def _still_passing(self) -> list[tuple[int, Record]]:
        return [(index, record) for index, record in enumerate(self.records) if not record.fault]

    def run(self, trials: Sequence[Trial]) -> None:
        self.announce(None)
        for _, group in itertools.groupby(trials, lambda trial: trial.case.sizes):
            its = list(group)
            if not self._still_passing():
                return
            with ExitStack() as held:
                placements = [each for trial in its for each in (*trial.placements, *trial.one_of)]
                problem = _Problem(self, its[0].case, placements, held)
                for trial in its:
                    self._run_one(problem, trial)

    def _run_one(self, problem: _Problem, trial: Trial) -> None:
        if not self._still_passing():
            return
        with ExitStack() as held:
            try:
                dataset = held.enter_context(self._dataset(trial.case, trial.recipe))
            except (OperationError, MemoryError):
                if trial.is_optional:
                    return
                raise
            if trial.must_fail_zeros and dataset.unchecked_outputs():
                return
            earlier = trial.earlier and self._dataset(
                trial.case, trial.earlier, with_reference=False
            )
            if earlier:
                held.enter_context(earlier)
            served: set[Record] = set()
            for position, placement in enumerate((*trial.placements, *trial.one_of)):
                label = f"{trial.case}, with {trial.recipe.description}, and {placement}"
                for index, record in self._still_passing():
                    if record in served:
                        continue
                    with problem.attempt(index, record, label):
                        launch = problem.launcher(record, trial.case, placement)
                        if earlier:
                            launch(earlier, False)
                        launch(dataset, bool(earlier))
                        if position >= len(trial.placements):
                            served.add(record)

    def _dataset(self, case: Case, recipe: Recipe, with_reference: bool = True) -> Dataset:
        return Dataset(self.device, self.operation, case, recipe, with_reference)

    def reject_cached_results(self, case: Case) -> None:
        """Fail a kernel that caches results, which is fast only on a sweep's repeated inputs.

        Noise only lengthens a time, so one new input that is fast enough clears a kernel.
        """
        slack = _SLOWER_SECONDS.get(self.device.kind, _SLOWER_SECONDS_ON_A_GPU)
        suspects: dict[int, list[tuple[float, float]]] = {i: [] for i, _ in self._still_passing()}
        with ExitStack() as held:
            problem = _Problem(self, case, [AT_START], held)
            old = held.enter_context(self._dataset(case, Recipe(seed=1), with_reference=False))
            for attempt in range(1, _ATTEMPTS + 1):
                if not suspects:
                    return
                with self._dataset(case, Recipe(seed=1 + attempt), with_reference=False) as new:
                    for index in list(suspects):
                        times = suspects.pop(index)
                        with problem.attempt(
                            index, self.records[index], f"{case}, with new inputs"
                        ):
                            launch = problem.launcher(self.records[index], case, AT_START)
                            _, first, _, again = (launch(d, False) for d in (old, new, new, new))
                            times.append((first, again))
                            first, again = min(times)[0], statistics.median(t[1] for t in times)
                            if first <= _SLOWER_FACTOR * again + slack:
                                continue
                            suspects[index] = times
                            if attempt == _ATTEMPTS:
                                raise WrongResult(
                                    f"it takes {first / again:.1f} times as long as on inputs that "
                                    "it has seen, so it keeps something from one launch to the next"
                                )
