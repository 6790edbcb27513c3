"""The final rounds: a problem's finalists and its baseline, by turns, on one device."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gemmery.bench.contests import Contest, Outcome
from gemmery.bench.health import Health
from gemmery.bench.method import Inputs
from gemmery.bench.pool import Job, Pool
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
    again: bool  # only the rounds that are held from now on count
    _held: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by setting

    def run(self, contests: Sequence[Contest]) -> None:
        # Contests with one setting may have the same round, so one device takes them in turn.
        unsettled: dict[str, list[Contest]] = defaultdict(list)
        for contest in contests:
            if not self._settle(contest):
                unsettled[contest.setting].append(contest)
        finished: list[str] = []

        def hold_all(setting: str, supervisor: Supervisor) -> None:
            self.progress.advance("Final rounds", len(finished), len(unsettled))
            for contest in unsettled[setting]:
                while not self._settle(contest):
                    self._hold(contest, supervisor)
            finished.append(setting)

        self.pool.run(Job(setting, functools.partial(hold_all, setting)) for setting in unsettled)

    def _round(self, contest: Contest) -> _Round:
        ranked = sorted(contest.eligible, key=lambda outcome: outcome.screen_ms)
        finalists = ranked[: self.method.finalists]
        if not any(outcome.repeatable for outcome in finalists):  # a release needs one that is
            finalists += [outcome for outcome in ranked if outcome.repeatable][:1]
        baseline_failed = contest.baseline is not None and contest.baseline.status != Status.OK
        return _Round(
            sorted(finalists, key=lambda outcome: outcome.key),
            "" if baseline_failed else contest.baseline_name,
        )

    def _settle(self, contest: Contest) -> bool:
        """From the journal. False if the round has yet to be held."""
        for outcome in contest.outcomes:
            outcome.final = None
        final = self._round(contest)
        if not final.finalists:
            return True
        if self.again and final.key not in self._held[contest.setting]:
            return False
        results = self.journal.final(contest.setting, final.key)
        if results is None:
            return False
        for outcome, result in zip(final.finalists, results, strict=False):
            outcome.final = result
        if final.baseline:
            contest.baseline = results[-1]
        return True

    def _hold(self, contest: Contest, supervisor: Supervisor) -> None:
        """Records the round, or strikes out whoever failed in it."""
        final, task = self._round(contest), contest.task
        if refusal := supervisor.prepare(task.operation, task.case, self.inputs):
            self.health.examine(supervisor, contest)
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
            self.health.examine(supervisor, contest)
            self._strike_out(contest, final.finalists, *failures[0])
            return
        held = self._held[contest.setting]
        self.journal.record_final(contest.setting, final.key, results, self.again and not held)
        held.add(final.key)
        self.progress.count("final rounds")

    def _strike_out(
        self, contest: Contest, finalists: Sequence[Outcome], index: int, failure: Measurement
    ) -> None:
        if index == len(finalists):
            contest.baseline = failure
            return
        outcome, problem = finalists[index], str(contest.task.case)
        outcome.screen = result = replace(failure, detail=f"in the final round: {failure.detail}")
        if failure.status == Status.WRONG:
            self.journal.record_screen(
                contest.checker_hash, contest.setting, outcome.key, problem, result, True
            )
