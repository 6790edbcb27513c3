"""Measures what the journal lacks: the screen, the final rounds, and the winners' trials."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property

from gemmery.bench.checker_hash import checker_hash_of
from gemmery.bench.contests import Built, Contest, Outcome, Task, outcomes_for
from gemmery.bench.finals import Finals
from gemmery.bench.health import Health
from gemmery.bench.method import METHOD_VERSION, Inputs
from gemmery.bench.pool import Pool
from gemmery.bench.screen import Screening
from gemmery.bench.verdicts import Verdicts
from gemmery.bench.winners import WinnersTrials
from gemmery.contracts.device import DeviceInfo
from gemmery.files import digest
from gemmery.progress import Progress
from gemmery.results.journal import Journal

__all__ = ["Built", "Campaign", "Task"]


@dataclass
class Campaign:
    journal: Journal
    pool: Pool
    device: DeviceInfo  # all in the pool are of its model
    inputs: Inputs
    progress: Progress

    def run(
        self,
        tasks: Sequence[Task],
        libraries: Sequence[Built],
        baselines: Mapping[str, str],  # by operation
        remeasure: bool,
    ) -> list[Contest]:
        """Tries every candidate on every problem of its kind."""
        contests = [self.contest(task, outcomes_for(task, libraries), baselines) for task in tasks]
        self.decide(contests, remeasure)
        return contests

    @cached_property
    def _health(self) -> Health:
        return Health(self.pool, self.inputs)

    def screen(self, contests: Sequence[Contest], remeasure: bool = False) -> None:
        shared = self.journal, self.pool, self._health, self.inputs, self.progress
        Screening(*shared, remeasure).run(contests)

    def decide(self, contests: Sequence[Contest], remeasure: bool) -> None:
        """With `remeasure`, each stored row stays until a new one replaces it."""
        self.screen(contests, remeasure)
        health = self._health
        shared = self.journal, self.pool, health, self.inputs, self.progress
        finals = Finals(*shared, self.device.method, remeasure)
        verdicts = Verdicts(self.journal, self.device, remeasure)
        trials = WinnersTrials(self.journal, verdicts, self.pool, health, self.progress)
        if remeasure:
            trials.retry_findings(contests)
        trials.apply_findings(contests)
        # A winner that fails its trials leaves, and then others meet in a new round.
        finals.run(contests)
        while trials.run(contests):
            finals.run(contests)
        self.progress.finish()

    def contest(self, task: Task, outcomes: list[Outcome], baselines: Mapping[str, str]) -> Contest:
        device, checker_hash = self.device, checker_hash_of(task.operation)
        method = METHOD_VERSION, astuple(device.method), astuple(self.inputs)
        setting = digest(checker_hash, str(task.case), method, device.model, device.driver)[:32]
        baseline = task.operation.baselines.get(device.kind)
        has_baseline = baseline and task.case.dtype in (baseline.dtypes or task.operation.dtypes)
        name = baselines[task.operation.name] if has_baseline else ""
        return Contest(task, checker_hash, setting, outcomes, name)
