"""A selection's search: its space, and the candidates that it has tried on each problem."""

import functools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

from gemmery.bench.contests import Built, Contest, Outcome, Task, outcomes_for
from gemmery.files import digest
from gemmery.results.measurement import Measurement
from gemmery.search.budget import Budget
from gemmery.search.record import Record
from gemmery.search.space import Candidate, Problem, SearchSpace
from gemmery.search.strategy import Try
from gemmery.search.sweep_grids import SweepGrids
from gemmery.sweep.expansion import Kernel

_REMEMBERED_ESTIMATES = 100_000
_Row = tuple[int, str, str]  # a problem, a kernel, and its options after the problem's pins


class SearchState:
    def __init__(
        self,
        grids: SweepGrids,
        starts: Sequence[Candidate],
        tasks: Sequence[Task],
        budget: Budget,
        seed: int,
        folder: Path,
    ) -> None:
        self.grids, self.tasks, self.budget, self.seed = grids, tasks, budget, seed
        problems = [
            Problem((t.operation.name, t.case.dtype, t.case.layout), tuple(t.case.extents))
            for t in tasks
        ]
        givens = [({"batch": t.case.batch} | t.case.by_name, dict(t.problem.pins)) for t in tasks]

        @functools.lru_cache(_REMEMBERED_ESTIMATES)
        def estimate(candidate: Candidate, problem: int) -> float:
            return grids.estimate(candidate, *givens[problem])

        self.space = SearchSpace(
            grids.grids, problems, starts, estimate if grids.has_estimates else None
        )
        # Another space, seed or list of problems is another search, and leaves this one whole.
        name = digest(grids.identity, seed, [(astuple(t.case), t.problem.pins) for t in tasks])
        self.record = Record(folder / "searches" / f"{name[:16]}.json", grids.grids)
        # The journal keeps no crash or time-out, and these need not be suffered twice in a run.
        self.unrecorded: dict[_Row, Measurement] = {}

    def kernels(self) -> dict[str, Kernel]:
        """Those that were tried, each with the options that it was tried with."""
        kernels: dict[str, Kernel] = {}
        for candidate in dict.fromkeys(each.candidate for each in self.record.tries):
            kernel = self.grids.kernel(candidate)
            kernels.setdefault(kernel.name, kernel).option_sets.update(kernel.option_sets)
        return kernels

    def row(self, tried: Try) -> _Row:
        candidate, pins = tried.candidate, dict(self.tasks[tried.problem].problem.pins)
        [options] = self.grids.kernel(candidate).spellings(pins) if pins else [candidate.options]
        return tried.problem, candidate.kernel, options

    def outcomes(self, libraries: Iterable[Built]) -> list[list[Outcome]]:
        """For each task. A kernel that `package` has added runs on all of them."""
        rows = sorted(set(map(self.row, self.record.tries)))
        by_name, tried = {b.kernel.name: b for b in libraries}, {name for _, name, _ in rows}
        added = [built for name, built in by_name.items() if name not in tried]
        outcomes = [outcomes_for(task, added) for task in self.tasks]
        for row in rows:
            problem, name, options = row
            outcomes[problem].append(Outcome(by_name[name], options, self.unrecorded.get(row)))
        return outcomes

    def summary(self, contests: Sequence[Contest]) -> Mapping[str, Any]:
        """For run.json: after each round, how near its best screen each problem had come."""
        times = {
            (problem, outcome.built.kernel.name, outcome.options): outcome.screen_ms
            for problem, contest in enumerate(contests)
            for outcome in contest.eligible
        }
        best, bests, first = [math.inf] * len(contests), [], 0
        for milestone in self.record.rounds:
            for each in self.record.tries[first : milestone.tries]:
                best[each.problem] = min(best[each.problem], times.get(self.row(each), math.inf))
            bests.append(best.copy())
            first = milestone.tries
        rounds = []
        for milestone, then in zip(self.record.rounds, bests, strict=True):
            shares = [end / t for end, t in zip(best, then, strict=True) if end < math.inf] or [0]
            rounds.append(
                vars(milestone)
                | {"mean": round(statistics.fmean(shares), 4), "lowest": round(min(shares), 4)}
            )
        return {
            "identity": self.record.identity,
            "axis": "seconds" if self.budget.is_time else "kernels",
            "points": sum(grid.size for grid in self.grids.grids),
            "rounds": rounds,
        }
