"""Times the winners of an earlier build against this build's, interleaved on one device."""

import functools
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from gemmery.bench.method import Candidate
from gemmery.bench.rankings import Task
from gemmery.bench.supervisor import Supervisor, WorkerFailure
from gemmery.compare.matches import ProblemRows
from gemmery.compare.turns import STOPPING_ROUNDS, PairedSeries, Series, key_of
from gemmery.errors import BuildError
from gemmery.files import write_atomically
from gemmery.pipeline.comparison import earlier_results, races_file, stored_comparison
from gemmery.pipeline.steps import Steps
from gemmery.results.files import RESULT_COLUMNS, read_rows
from gemmery.results.measurement import Status
from gemmery.toolchains.trailer import read_intact

_Side = dict[tuple[str, str], Candidate]  # by kernel and options


def race_winners(steps: Steps) -> None:
    comparison, libraries = stored_comparison(steps), _Libraries(steps)
    tasks = {(*t.kind, t.case.sizes, str(t.index)): t for t in steps.selection.tasks()}
    pairs = [
        (winner, match, {(row.kernel, row.options) for row in (winner.before, winner.after)})
        for winner, match in zip(comparison.winners, comparison.matches, strict=True)
        if winner.before and winner.after
    ]
    races = {}
    with steps.supervisor() as supervisor:
        for done, (winner, match, winners) in enumerate(pairs):
            steps.progress.advance("Timing both builds by turns", done, len(pairs))
            # Noise may have chosen the winners, so each build also runs the other's winner.
            before = libraries.side(match.before, winners, earlier=True)
            after = libraries.side(match.after, winners, earlier=False)
            with steps.claim_device():
                task = tasks[winner.problem[:5]]
                race = _race(steps, supervisor, task, before, after, len(pairs))
            races[key_of(winner)] = asdict(race)
    write_atomically(races_file(steps), json.dumps(races, indent=1) + "\n")


class _Libraries:
    def __init__(self, steps: Steps) -> None:
        self._steps, self._earlier = steps, earlier_results(steps).path
        rows = read_rows(self._earlier, RESULT_COLUMNS)
        self._measured = {row["kernel"]: row["library_sha256"] for row in rows}

    def side(self, rows: ProblemRows, winners: set[tuple[str, str]], earlier: bool) -> _Side:
        able = (
            k for k in sorted(winners & rows.keys()) if rows[k].screen_ms and not rows[k].barred
        )
        find = self._earlier_library if earlier else self._own_library
        return {(kernel, options): Candidate(find(kernel), options) for kernel, options in able}

    def _own_library(self, kernel: str) -> Path:
        selection = self._steps.selection
        return selection.kernel_file(selection.expansion.kernels[kernel], ".so")

    def _earlier_library(self, kernel: str) -> Path:
        """Find the earlier library, preferring an identical one here so that it is timed once."""
        own = (
            [self._own_library(kernel)] if kernel in self._steps.selection.expansion.kernels else []
        )
        folder = self._earlier.parent.parent / "kernels"
        for path in (*own, *self._earlier_files.get(kernel, ())):
            if (intact := read_intact(path)) and intact.sha256 == self._measured[kernel]:
                return path
        raise BuildError(
            f"{folder} lacks the {kernel}.so that {self._earlier} measured; build there again, "
            "or name that file in against= to compare stored times"
        )

    @functools.cached_property
    def _earlier_files(self) -> Mapping[str, list[Path]]:
        files = defaultdict(list)
        for path in (self._earlier.parent.parent / "kernels").rglob("*.so"):
            files[path.stem].append(path)
        return files


def _race(
    steps: Steps, supervisor: Supervisor, task: Task, before: _Side, after: _Side, problems: int
) -> PairedSeries:
    """Time both sides. A failing earlier candidate is dropped; a failing new one ends the race."""
    inputs = steps.settings.inputs
    times: dict[Candidate, list[float]] = {c: [] for c in (*before.values(), *after.values())}

    def fastest(side: _Side) -> Series | None:
        timed = (Series(*key, times[each]) for key, each in side.items() if times.get(each))
        return min(timed, key=lambda series: series.mean_ms, default=None)

    rounds = 0
    while True:
        if refusal := supervisor.prepare(task.operation, task.case, inputs):
            raise BuildError(f"cannot time {task.case} by turns: {refusal.detail}")
        order = list(times)[:: -1 if rounds % 2 else 1]
        try:
            results = supervisor.final_round(order, False)
            failures = [
                (c, r) for c, r in zip(order, results, strict=False) if r.status != Status.OK
            ]
        except WorkerFailure as failure:
            failures = [
                (order[failure.running.index if failure.running else 0], failure.measurement)
            ]
        if failures:
            failed, result = failures[0]
            steps.progress.note(f"{failed.library} on {task.case}: {result.status} {result.detail}")
            if failed in after.values():
                return PairedSeries(fastest(before), None)
            del times[failed]
            continue
        for candidate, result in zip(order, results, strict=True):
            assert result.latency_ms is not None
            times[candidate].append(result.latency_ms)
        rounds += 1
        race = PairedSeries(fastest(before), fastest(after))
        if rounds == STOPPING_ROUNDS[-1] or (
            rounds in STOPPING_ROUNDS and race.is_decided(problems, steps.settings.threshold)
        ):
            return race
