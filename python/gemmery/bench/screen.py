"""The screen: each candidate that the journal lacks, once, on whichever device is free."""

import functools
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gemmery.bench.contests import Contest, Outcome
from gemmery.bench.health import Health
from gemmery.bench.method import Inputs
from gemmery.bench.pool import Job, Pool
from gemmery.bench.supervisor import Supervisor
from gemmery.progress import Progress
from gemmery.results.journal import Journal, Key
from gemmery.results.measurement import Measurement, Status

_STRIKES = 3  # crashes or time-outs in a row, after which a candidate sits out this run
_FAILURES_BEFORE_EXAMINING = 3
_MOST_IN_A_JOB = 32


@dataclass(eq=False)
class _Screen:
    """One measurement. Several outcomes share it if they have the same bytes and problem."""

    contest: Contest
    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def outcome(self) -> Outcome:
        return self.outcomes[0]

    @property
    def result(self) -> Measurement | None:
        return self.outcome.screen

    def settle(self, result: Measurement | None) -> None:
        for outcome in self.outcomes:
            outcome.screen = result


@dataclass
class _Doubts:
    """A device's failures since it last showed that it works."""

    screens: list[_Screen] = field(default_factory=list)
    limit: int = _FAILURES_BEFORE_EXAMINING


class Screening:
    def __init__(
        self,
        journal: Journal,
        pool: Pool,
        health: Health,
        inputs: Inputs,
        progress: Progress,
        again: bool,
    ) -> None:
        self._journal, self._pool, self._health = journal, pool, health
        self._inputs, self._progress, self._again = inputs, progress, again
        self._turn = threading.Lock()
        self._strikes: dict[Key, list[Measurement]] = defaultdict(list)
        self._sat_out: dict[Key, list[_Screen]] = defaultdict(list)
        self._doubts: dict[Supervisor, _Doubts] = defaultdict(_Doubts)
        self._done = self._total = 0

    def run(self, contests: Sequence[Contest]) -> None:
        screens = self._missing(contests)
        self._total = len(screens)
        # A retired device's last failures are withdrawn, which takes another pass.
        while pending := [screen for screen in screens if screen.result is None]:
            self._done = self._total - len(pending)
            self._progress.advance("Measuring", self._done, self._total)
            self._pool.run(self._jobs(pending), self._withdraw)
            in_doubt = [device for device, doubts in list(self._doubts.items()) if doubts.screens]
            self._pool.run_on(in_doubt, self._examine)
        self._doubts.clear()

    def _missing(self, contests: Sequence[Contest]) -> list[_Screen]:
        screens: dict[tuple[str, Key], _Screen] = {}
        for contest in contests:
            known = {} if self._again else self._journal.screens(contest.setting)
            for outcome in (each for each in contest.outcomes if each.screen is None):
                if outcome.built.error:
                    outcome.screen = Measurement(Status.BUILD_FAILED, outcome.built.error)
                elif outcome.key in known:
                    outcome.screen = known[outcome.key]
                    self._health.note(contest, outcome)
                else:
                    screen = screens.setdefault((contest.setting, outcome.key), _Screen(contest))
                    screen.outcomes.append(outcome)
        return list(screens.values())

    def _jobs(self, screens: Sequence[_Screen]) -> Iterator[Job]:
        by_problem: dict[str, list[_Screen]] = defaultdict(list)
        for screen in screens:
            by_problem[screen.contest.setting].append(screen)
        size = min(-(-len(screens) // self._pool.width()), _MOST_IN_A_JOB)
        for problem, its in by_problem.items():
            for first in range(0, len(its), size):
                yield Job(problem, functools.partial(self._screen, its[first : first + size]))

    def _screen(self, screens: Sequence[_Screen], supervisor: Supervisor) -> None:
        task = screens[0].contest.task
        screens = [each for each in screens if each.result is None and not self._sits_out(each)]
        results = supervisor.screen_each(
            task.operation,
            task.case,
            self._inputs,
            [screen.outcome.candidate for screen in screens],
        )
        for screen, result in zip(screens, results, strict=True):
            self._record(screen, result)
            doubts = self._doubts[supervisor]
            if result.status == Status.OK:
                self._doubts[supervisor] = _Doubts()
            elif result.status == Status.WRONG or not result.is_final:
                doubts.screens.append(screen)
                if len(doubts.screens) >= doubts.limit:
                    self._examine(supervisor)

    def _sits_out(self, screen: _Screen) -> bool:
        with self._turn:
            strikes = self._strikes.get(screen.outcome.key, [])
            if len(strikes) < _STRIKES:
                return False
            detail = f"not run after {_STRIKES} failures in a row: {strikes[-1].detail}"
            screen.settle(Measurement(strikes[-1].status, detail))
            self._sat_out[screen.outcome.key].append(screen)
            self._count_done()
            return True

    def _record(self, screen: _Screen, result: Measurement) -> None:
        contest, key = screen.contest, screen.outcome.key
        if result.is_final:
            problem = str(contest.task.case)
            self._journal.record_screen(
                contest.checker_hash, contest.setting, key, problem, result, self._again
            )
        with self._turn:
            screen.settle(result)
            if result.status in (Status.CRASHED, Status.TIMEOUT):
                self._strikes[key].append(result)
            elif result.status == Status.OK:
                self._strikes.pop(key, None)
            self._count_done()
        self._health.note(contest, screen.outcome)
        self._progress.count("measured")

    def _count_done(self) -> None:
        self._done += 1
        self._progress.advance("Measuring", min(self._done, self._total), self._total)

    def _examine(self, supervisor: Supervisor) -> None:
        doubts = self._doubts[supervisor]
        if self._health.examine(supervisor, doubts.screens[-1].contest):
            # Ever more rarely, so that a sweep of broken kernels is not slowed by the controls.
            self._doubts[supervisor] = _Doubts(limit=2 * doubts.limit)

    def _withdraw(self, supervisor: Supervisor) -> None:
        for screen in self._doubts.pop(supervisor, _Doubts()).screens:
            key = screen.outcome.key
            if screen.result and screen.result.is_final:
                self._journal.forget_screen(screen.contest.setting, key)
            with self._turn:
                self._strikes.pop(key, None)
                for each in (screen, *self._sat_out.pop(key, [])):
                    each.settle(None)
