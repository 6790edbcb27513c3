"""Tells a failing device from a failing kernel by running kernels that are known to pass."""

import threading
from collections import defaultdict

from gemmery.bench.method import Inputs
from gemmery.bench.pool import Pool
from gemmery.bench.rankings import Outcome, Ranking
from gemmery.bench.supervisor import Supervisor
from gemmery.results.measurement import Status

_CONTROLS = 2


class Health:
    def __init__(self, pool: Pool, inputs: Inputs) -> None:
        self._pool, self._inputs = pool, inputs
        self._lock = threading.Lock()
        self._passed: dict[Ranking, dict[str, Outcome]] = defaultdict(dict)  # by library
        self._failed_libraries: set[str] = set()

    def note(self, ranking: Ranking, outcome: Outcome) -> None:
        """Remember the result of a screen, whether new or from the journal."""
        assert outcome.screen is not None
        with self._lock:
            if outcome.screen.status == Status.OK:
                self._passed[ranking].setdefault(outcome.built.sha256, outcome)
            elif outcome.screen.status != Status.UNSUPPORTED:
                self._failed_libraries.add(outcome.built.sha256)

    def _controls(self, near: Ranking) -> list[tuple[Ranking, Outcome]]:
        """Pick passing kernels, preferring the current problem and those that never failed."""
        with self._lock:
            ranking = near if near in self._passed else next(iter(self._passed), None)
            if ranking is None:
                return []
            outcomes = sorted(
                self._passed[ranking].values(),
                key=lambda outcome: outcome.built.sha256 in self._failed_libraries,
            )
        return [(ranking, outcomes[index % len(outcomes)]) for index in range(_CONTROLS)]

    def examine(self, supervisor: Supervisor, near: Ranking) -> bool:
        """Retire the device if it fails every control. Return False if there is no control."""
        if not self._pool.has_another(supervisor):
            return True  # its work cannot move elsewhere, so its results stand
        cause = ""
        for ranking, outcome in self._controls(near):
            task = ranking.task
            [result] = supervisor.screen_each(
                task.operation, task.case, self._inputs, [outcome.candidate]
            )
            if result.status == Status.OK:
                return True
            cause = (
                f"it fails {outcome.built.kernel.name}, which has passed before: {result.detail}"
            )
        if cause:
            self._pool.retire_unless_last(supervisor, cause)
        return bool(cause)
