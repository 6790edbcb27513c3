"""The screen, which verifies and times each new candidate once, on any free device."""

import functools
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gemmery.bench.health import Health
from gemmery.bench.method import Inputs
from gemmery.bench.pool import Job, Pool
from gemmery.bench.rankings import Outcome, Ranking
from gemmery.bench.supervisor import Supervisor
from gemmery.progress import Progress
from gemmery.results.journal import Journal, Key
from gemmery.results.measurement import Measurement, Status

_MOST_CRASHES = 3  # after this many crashes or time-outs, a candidate is skipped
_FAILURES_BEFORE_EXAMINING = 3
_MOST_IN_A_JOB = 32


@dataclass(eq=False)
class _Screen:
    """One measurement, shared by the outcomes that have the same library, options and problem."""

    ranking: Ranking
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
class _RecentFailures:
    """A device's failures since its last success."""

    screens: list[_Screen] = field(default_factory=list)
    limit: int = _FAILURES_BEFORE_EXAMINING


@dataclass
class Screener:
    journal: Journal
    pool: Pool
    health: Health
    inputs: Inputs
    progress: Progress
    again: bool  # ignore the screens that earlier runs stored

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._crashes: dict[Key, list[Measurement]] = defaultdict(list)
        self._skipped: dict[Key, list[_Screen]] = defaultdict(list)
        self._recent: dict[Supervisor, _RecentFailures] = defaultdict(_RecentFailures)
        self._done = self._total = 0

    def run(self, rankings: Sequence[Ranking]) -> None:
        screens = self._missing(rankings)
        self._total = len(screens)
        # A retired device's last failures are withdrawn, and measured again in another pass.
        while pending := [screen for screen in screens if screen.result is None]:
            self._done = self._total - len(pending)
            self.progress.advance("Measuring", self._done, self._total)
            self.pool.run(self._jobs(pending), self._withdraw)
            suspects = [device for device, recent in list(self._recent.items()) if recent.screens]
            self.pool.run_on(suspects, self._examine)
        self._recent.clear()

    def _missing(self, rankings: Sequence[Ranking]) -> list[_Screen]:
        screens: dict[tuple[str, Key], _Screen] = {}
        for ranking in rankings:
            known = {} if self.again else self.journal.screens(ranking.setting)
            for outcome in (each for each in ranking.outcomes if each.screen is None):
                if outcome.built.error:
                    outcome.screen = Measurement(Status.BUILD_FAILED, outcome.built.error)
                elif outcome.key in known:
                    outcome.screen = known[outcome.key]
                    self.health.note(ranking, outcome)
                else:
                    screen = screens.setdefault((ranking.setting, outcome.key), _Screen(ranking))
                    screen.outcomes.append(outcome)
        return list(screens.values())

    def _jobs(self, screens: Sequence[_Screen]) -> Iterator[Job]:
        by_problem: dict[str, list[_Screen]] = defaultdict(list)
        for screen in screens:
            by_problem[screen.ranking.setting].append(screen)
        size = min(-(-len(screens) // self.pool.width()), _MOST_IN_A_JOB)
        for problem, its in by_problem.items():
            for first in range(0, len(its), size):
                yield Job(problem, functools.partial(self._screen, its[first : first + size]))

    def _screen(self, screens: Sequence[_Screen], supervisor: Supervisor) -> None:
        task = screens[0].ranking.task
        screens = [each for each in screens if each.result is None and not self._skips(each)]
        results = supervisor.screen_each(
            task.operation, task.case, self.inputs, [screen.outcome.candidate for screen in screens]
        )
        for screen, result in zip(screens, results, strict=True):
            self._record(screen, result)
            recent = self._recent[supervisor]
            if result.status == Status.OK:
                self._recent[supervisor] = _RecentFailures()
            elif result.status == Status.WRONG or not result.is_final:
                recent.screens.append(screen)
                if len(recent.screens) >= recent.limit:
                    self._examine(supervisor)

    def _skips(self, screen: _Screen) -> bool:
        with self._lock:
            failures = self._crashes.get(screen.outcome.key, [])
            if len(failures) < _MOST_CRASHES:
                return False
            detail = f"not run after {_MOST_CRASHES} failures in a row: {failures[-1].detail}"
            screen.settle(Measurement(failures[-1].status, detail))
            self._skipped[screen.outcome.key].append(screen)
            self._count_done()
            return True

    def _record(self, screen: _Screen, result: Measurement) -> None:
        ranking, key = screen.ranking, screen.outcome.key
        if result.is_final:
            problem = str(ranking.task.case)
            self.journal.record_screen(
                ranking.checker_hash, ranking.setting, key, problem, result, self.again
            )
        with self._lock:
            screen.settle(result)
            if result.status in (Status.CRASHED, Status.TIMEOUT):
                self._crashes[key].append(result)
            elif result.status == Status.OK:
                self._crashes.pop(key, None)
            self._count_done()
        self.health.note(ranking, screen.outcome)
        self.progress.count("measured")

    def _count_done(self) -> None:
        self._done += 1
        self.progress.advance("Measuring", min(self._done, self._total), self._total)

    def _examine(self, supervisor: Supervisor) -> None:
        recent = self._recent[supervisor]
        if self.health.examine(supervisor, recent.screens[-1].ranking):
            # The limit doubles, so that controls do not slow a sweep of broken kernels.
            self._recent[supervisor] = _RecentFailures(limit=2 * recent.limit)

    def _withdraw(self, supervisor: Supervisor) -> None:
        for screen in self._recent.pop(supervisor, _RecentFailures()).screens:
            key = screen.outcome.key
            if screen.result and screen.result.is_final:
                self.journal.forget_screen(screen.ranking.setting, key)
            with self._lock:
                self._crashes.pop(key, None)
                for each in (screen, *self._skipped.pop(key, [])):
                    each.settle(None)
