"""The state of a search: its space, and the candidates that it has tried on each problem."""

import functools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

from gemmery.bench.rankings import Built, Outcome, Ranking, Task, outcomes_for
from gemmery.files import digest
from gemmery.results.measurement import Measurement
from gemmery.search.budget import Budget
from gemmery.search.record import Record
from gemmery.search.space import Candidate, Problem, SearchSpace
from gemmery.search.strategy import Try
from gemmery.search.sweep_grids import SweepGrids
from gemmery.sweep.expansion import Kernel

_REMEMBERED_ESTIMATES = 100_000
_Row = tuple[int, str, str]  # a problem's index, a kernel, and options with the problem's pins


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
        problems = [Problem(task.kind, tuple(task.case.extents)) for task in tasks]
        givens = [(t.case.for_estimates, dict(t.problem.pins)) for t in tasks]

        @functools.lru_cache(_REMEMBERED_ESTIMATES)
        def estimate(candidate: Candidate, problem: int) -> float:
            return grids.estimate(candidate, *givens[problem])

        self.space = SearchSpace(
            grids.grids, problems, starts, estimate if grids.has_estimates else None
        )
        # A different space, seed or problem list gets its own record.
        name = digest(grids.identity, seed, [(astuple(t.case), t.problem.pins) for t in tasks])
        self.record = Record(folder / "searches" / f"{name[:16]}.json", grids.grids)
        # The journal stores no crashes or time-outs; this avoids repeating them within a run.
        self.unrecorded: dict[_Row, Measurement] = {}

    def kernels(self) -> dict[str, Kernel]:
        """Return the kernels that were tried, each with the options that it was tried with."""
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
        """List each task's outcomes. A kernel that `package` added runs on every task."""
        rows = sorted(set(map(self.row, self.record.tries)))
        by_name, tried = {b.kernel.name: b for b in libraries}, {name for _, name, _ in rows}
        added = [built for name, built in by_name.items() if name not in tried]
        outcomes = [outcomes_for(task, added) for task in self.tasks]
        for row in rows:
            problem, name, options = row
            outcomes[problem].append(Outcome(by_name[name], options, self.unrecorded.get(row)))
        return outcomes

    def summary(self, rankings: Sequence[Ranking]) -> Mapping[str, Any]:
        """Summarise for run.json how close each round came to the best screen time."""
        times = {
            (problem, outcome.built.kernel.name, outcome.options): outcome.screen_ms
            for problem, ranking in enumerate(rankings)
            for outcome in ranking.eligible
        }
        best, bests, first = [math.inf] * len(rankings), [], 0
        for totals in self.record.rounds:
            for each in self.record.tries[first : totals.tries]:
                best[each.problem] = min(best[each.problem], times.get(self.row(each), math.inf))
            bests.append(best.copy())
            first = totals.tries
        rounds = []
        for totals, then in zip(self.record.rounds, bests, strict=True):
            shares = [end / t for end, t in zip(best, then, strict=True) if end < math.inf] or [0]
            rounds.append(
                vars(totals)
                | {"mean": round(statistics.fmean(shares), 4), "lowest": round(min(shares), 4)}
            )
        return {
            "identity": self.record.identity,
            "axis": "seconds" if self.budget.is_time else "kernels",
            "points": sum(grid.size for grid in self.grids.grids),
            "rounds": rounds,
        }
