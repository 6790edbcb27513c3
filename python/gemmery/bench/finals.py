"""The final rounds, which time a problem's finalists and baseline interleaved on one device."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gemmery.bench.health import Health
from gemmery.bench.method import Inputs
from gemmery.bench.pool import Job, Pool
from gemmery.bench.rankings import Outcome, Ranking
from gemmery.bench.supervisor import Supervisor, WorkerFailure
from gemmery.contracts.method import Method
from gemmery.files import digest
from gemmery.progress import Progress
from gemmery.results.journal import Journal
from gemmery.results.measurement import Measurement, Status


@dataclass(frozen=True)
class _Round:
    finalists: list[Outcome]
    baseline: str

    @property
    def key(self) -> str:
        return digest([outcome.key for outcome in self.finalists], self.baseline)


@dataclass
class Finals:
    journal: Journal
    pool: Pool
    health: Health
    inputs: Inputs
    progress: Progress
    method: Method
    again: bool  # ignore the rounds that earlier runs stored
    _new_rounds: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by setting

    def run(self, rankings: Sequence[Ranking]) -> None:
        # Rankings with one setting may share a round, so they run in sequence on one device.
        unsettled: dict[str, list[Ranking]] = defaultdict(list)
        for ranking in rankings:
            if not self._load_round(ranking):
                unsettled[ranking.setting].append(ranking)
        finished: list[str] = []

        def run_all(setting: str, supervisor: Supervisor) -> None:
            self.progress.advance("Final rounds", len(finished), len(unsettled))
            for ranking in unsettled[setting]:
                while not self._load_round(ranking):
                    self._run_round(ranking, supervisor)
            finished.append(setting)

        self.pool.run(Job(setting, functools.partial(run_all, setting)) for setting in unsettled)

    def _round(self, ranking: Ranking) -> _Round:
        ranked = sorted(ranking.eligible, key=lambda outcome: outcome.screen_ms)
        finalists = ranked[: self.method.finalists]
        if not any(outcome.repeatable for outcome in finalists):  # a release needs a repeatable one
            finalists += [outcome for outcome in ranked if outcome.repeatable][:1]
        baseline_failed = ranking.baseline is not None and ranking.baseline.status != Status.OK
        return _Round(
            sorted(finalists, key=lambda outcome: outcome.key),
            "" if baseline_failed else ranking.baseline_name,
        )

    def _load_round(self, ranking: Ranking) -> bool:
        """Load the final round's results from the journal. Return False if it has yet to run."""
        for outcome in ranking.outcomes:
            outcome.final = None
        final = self._round(ranking)
        if not final.finalists:
            return True
        if self.again and final.key not in self._new_rounds[ranking.setting]:
            return False
        results = self.journal.final(ranking.setting, final.key)
        if results is None:
            return False
        for outcome, result in zip(final.finalists, results, strict=False):
            outcome.final = result
        if final.baseline:
            ranking.baseline = results[-1]
        return True

    def _run_round(self, ranking: Ranking, supervisor: Supervisor) -> None:
        """Run and record a final round, or disqualify the candidate that failed in it."""
        final, task = self._round(ranking), ranking.task
        if refusal := supervisor.prepare(task.operation, task.case, self.inputs):
            self.health.examine(supervisor, ranking)
            for outcome in final.finalists:
                outcome.screen = refusal
            return
        try:
            results = supervisor.final_round(
                [outcome.candidate for outcome in final.finalists], bool(final.baseline)
            )
            failures = [(i, r) for i, r in enumerate(results) if r.status != Status.OK]
        except WorkerFailure as failure:
            failures = [(failure.running.index if failure.running else 0, failure.measurement)]
        if failures:
            self.health.examine(supervisor, ranking)
            self._disqualify(ranking, final.finalists, *failures[0])
            return
        new_rounds = self._new_rounds[ranking.setting]
        self.journal.record_final(
            ranking.setting, final.key, results, self.again and not new_rounds
        )
        new_rounds.add(final.key)
        self.progress.count("final rounds")

    def _disqualify(
        self, ranking: Ranking, finalists: Sequence[Outcome], index: int, failure: Measurement
    ) -> None:
        if index == len(finalists):
            ranking.baseline = failure
            return
        outcome, problem = finalists[index], str(ranking.task.case)
        outcome.screen = result = replace(failure, detail=f"in the final round: {failure.detail}")
        if failure.status == Status.WRONG:
            self.journal.record_screen(
                ranking.checker_hash, ranking.setting, outcome.key, problem, result, True
            )
