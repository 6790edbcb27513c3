"""No candidate is reported as a winner before it has passed its trials."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gemmery.bench.contests import Contest, Outcome
from gemmery.bench.health import Health
from gemmery.bench.pool import Job, Pool
from gemmery.bench.supervisor import Supervisor
from gemmery.bench.verdicts import Verdicts, passed
from gemmery.bench.verification.trials import Scope
from gemmery.progress import Progress
from gemmery.results.journal import Finding, Journal
from gemmery.results.measurement import Measurement, Status

_Request = tuple[Contest, Scope, Outcome]


def _scopes(contest: Contest) -> tuple[Scope, Scope]:
    case = contest.task.case
    return Scope(case.dtype, case.layout), Scope.of(case)


@dataclass
class WinnersTrials:
    journal: Journal
    verdicts: Verdicts
    pool: Pool
    health: Health
    progress: Progress

    def run(self, contests: Sequence[Contest]) -> bool:
        """Goes down each ranking until a candidate passes. True if any was ruled out."""
        before = [contest.eligible for contest in contests]
        self.apply_findings(contests)
        while requests := [request for contest in contests if (request := self._next(contest))]:
            self._hold(requests)
            self.apply_findings(contests)
        return before != [contest.eligible for contest in contests]

    def _next(self, contest: Contest) -> _Request | None:
        """The edge cases come first, since they are the cheaper."""
        if leader := contest.leader:
            for scope in _scopes(contest):
                verdict = self.verdicts.known(contest.task.operation, scope).get(leader.key)
                if verdict is None:
                    return contest, scope, leader
                if not passed(verdict):  # it hung, or did not fit; the next run tries again
                    leader.screen = verdict
                    return self._next(contest)
        return None

    def _findings(self, contest: Contest) -> Iterable[tuple[Scope, Outcome, Finding]]:
        """Those on its problem or on the edge cases, each with the rows that it concerns."""
        scopes = {str(scope): scope for scope in _scopes(contest)}
        for finding in self.journal.findings(contest.checker_hash):
            if finding.scope in scopes:
                its = [each for each in contest.outcomes if each.built.sha256 == finding.key[0]]
                for outcome in [each for each in its if each.key == finding.key] or its:
                    yield scopes[finding.scope], outcome, finding

    def retry_findings(self, contests: Sequence[Contest]) -> None:
        self._hold(
            (contest, scope, Outcome(outcome.built, finding.key[1]))
            for contest in contests
            for scope, outcome, finding in self._findings(contest)
        )

    def apply_findings(self, contests: Sequence[Contest]) -> None:
        """Whoever made them: this sweep, another one, `package` or `selftest`."""
        checker_hashes = {contest.checker_hash for contest in contests}
        wrong = {
            checker_hash: self.journal.wrong_libraries([checker_hash])
            for checker_hash in checker_hashes
        }
        for contest in (each for each in contests if wrong[each.checker_hash]):
            for outcome in contest.outcomes:
                if problem := wrong[contest.checker_hash].get(outcome.built.sha256):
                    outcome.barred = f"wrong on {problem}"
            for _, outcome, finding in self._findings(contest):
                if outcome.screen and outcome.screen.status == Status.OK:
                    outcome.screen = Measurement(Status.WRONG, finding.detail, in_trials=True)

    def _hold(self, requests: Iterable[_Request]) -> None:
        batches: dict[tuple[str, Scope], list[_Request]] = defaultdict(list)
        for request in requests:
            batches[request[0].checker_hash, request[1]].append(request)
        finished: list[Scope] = []

        def hold(batch: Sequence[_Request], supervisor: Supervisor) -> None:
            self.progress.advance("Trying the winners", len(finished), len(batches))
            contest, scope, _ = batch[0]
            candidates = {outcome.key: outcome.candidate for _, _, outcome in batch}
            examine = functools.partial(self.health.examine, supervisor, contest)
            self.verdicts.obtain(supervisor, contest.task.operation, scope, candidates, examine)
            finished.append(scope)

        self.pool.run(Job(str(key), functools.partial(hold, its)) for key, its in batches.items())
