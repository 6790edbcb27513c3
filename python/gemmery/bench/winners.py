"""The trials that a candidate must pass before it is reported as a winner."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gemmery.bench.health import Health
from gemmery.bench.method import Candidate
from gemmery.bench.parallel_checks import Check, run_checks
from gemmery.bench.pool import Job, Pool
from gemmery.bench.rankings import Outcome, Ranking, complete_drafts
from gemmery.bench.supervisor import Supervisor
from gemmery.bench.verdicts import Verdicts, passed
from gemmery.bench.verification.trials import Scope
from gemmery.progress import Progress
from gemmery.results.journal import Finding, Journal
from gemmery.results.measurement import Measurement, Status

_Request = tuple[Ranking, Scope, Outcome]


def _scopes(ranking: Ranking) -> tuple[Scope, ...]:
    case = ranking.task.case
    return Scope(case.dtype, case.layout), *Scope.all_of(case)


@dataclass
class WinnersTrials:
    journal: Journal
    verdicts: Verdicts
    pool: Pool
    health: Health
    progress: Progress

    def run(self, rankings: Sequence[Ranking]) -> bool:
        """Go down each ranking until a candidate passes. Return True if any was ruled out."""
        before = [ranking.eligible for ranking in rankings]
        self.apply_findings(rankings)
        while requests := [request for ranking in rankings if (request := self._next(ranking))]:
            self._run_trials(requests)
            self.apply_findings(rankings)
        return before != [ranking.eligible for ranking in rankings]

    def _next(self, ranking: Ranking) -> _Request | None:
        """Find the leader's next missing trials. The edge cases come first, being cheaper."""
        if leader := ranking.leader:
            for scope in _scopes(ranking):
                verdict = self.verdicts.known(ranking.task.operation, scope).get(leader.key)
                if verdict is None:
                    return ranking, scope, leader
                if not passed(verdict):  # it hung or did not fit, so the next run retries
                    leader.screen = verdict
                    return self._next(ranking)
        return None

    def _findings(self, ranking: Ranking) -> Iterable[tuple[Scope, Outcome, Finding]]:
        """Yield the failed trials on this problem or the edge cases, with the outcomes affected."""
        scopes = {str(scope): scope for scope in _scopes(ranking)}
        for finding in self.journal.findings(ranking.checker_hash):
            if finding.scope in scopes:
                its = [each for each in ranking.outcomes if each.built.sha256 == finding.key[0]]
                for outcome in [each for each in its if each.key == finding.key] or its:
                    yield scopes[finding.scope], outcome, finding

    def retry_findings(self, rankings: Sequence[Ranking]) -> None:
        self._run_trials(
            (ranking, scope, Outcome(outcome.built, finding.key[1]))
            for ranking in rankings
            for scope, outcome, finding in self._findings(ranking)
        )

    def apply_findings(self, rankings: Sequence[Ranking]) -> None:
        """Bar the kernels found wrong by any sweep, by `package` or by `selftest`."""
        checker_hashes = {ranking.checker_hash for ranking in rankings}
        wrong = {
            checker_hash: self.journal.wrong_libraries([checker_hash])
            for checker_hash in checker_hashes
        }
        for ranking in (each for each in rankings if wrong[each.checker_hash]):
            for outcome in ranking.outcomes:
                if problem := wrong[ranking.checker_hash].get(outcome.built.sha256):
                    outcome.barred = f"wrong on {problem}"
            for _, outcome, finding in self._findings(ranking):
                if outcome.screen and outcome.screen.status == Status.OK:
                    outcome.screen = Measurement(Status.WRONG, finding.detail, in_trials=True)

    def _run_trials(self, requests: Iterable[_Request]) -> None:
        batches: dict[tuple[str, Scope], list[_Request]] = defaultdict(list)
        for request in requests:
            batches[request[0].checker_hash, request[1]].append(request)
        finished: list[Scope] = []
        complete_drafts(outcome.built for its in batches.values() for _, _, outcome in its)

        def run_batch(batch: Sequence[_Request], supervisor: Supervisor) -> None:
            self.progress.advance("Trying the winners", len(finished), len(batches))
            ranking, scope, _ = batch[0]
            candidates = {x.key: Candidate(x.built.whole(), x.options) for _, _, x in batch}
            examine = functools.partial(self.health.examine, supervisor, ranking)
            self.verdicts.obtain(supervisor, ranking.task.operation, scope, candidates, examine)
            finished.append(scope)

        checks = [
            Check(its[0][0].task.operation, scope, functools.partial(run_batch, its))
            for (_, scope), its in batches.items()
        ]
        count = min(self.pool.width(), len(checks))
        self.pool.run(
            Job(f"trials {i}", functools.partial(run_checks, checks=checks[i::count]))
            for i in range(count)
        )
