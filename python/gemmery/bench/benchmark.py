"""Runs the screens, final rounds and winners' trials that the journal lacks."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property

from gemmery.bench.checker_hash import checker_hash_of
from gemmery.bench.finals import Finals
from gemmery.bench.health import Health
from gemmery.bench.method import METHOD_VERSION, Inputs
from gemmery.bench.pool import Pool
from gemmery.bench.rankings import Outcome, Ranking, Task
from gemmery.bench.screen import Screener
from gemmery.bench.verdicts import Verdicts
from gemmery.bench.winners import WinnersTrials
from gemmery.contracts.device import DeviceInfo
from gemmery.files import digest
from gemmery.progress import Progress
from gemmery.results.journal import Journal


@dataclass
class Benchmark:
    journal: Journal
    pool: Pool
    device: DeviceInfo  # every device in the pool is of this model
    baselines: Mapping[str, str]  # the vendor library's name, by operation
    inputs: Inputs
    progress: Progress

    @cached_property
    def _health(self) -> Health:
        return Health(self.pool, self.inputs)

    def screen(self, rankings: Sequence[Ranking], remeasure: bool = False) -> None:
        shared = self.journal, self.pool, self._health, self.inputs, self.progress
        Screener(*shared, remeasure).run(rankings)

    def decide(self, rankings: Sequence[Ranking], remeasure: bool) -> None:
        """Find each problem's winner. With `remeasure`, stored rows stay until replaced."""
        self.screen(rankings, remeasure)
        health = self._health
        shared = self.journal, self.pool, health, self.inputs, self.progress
        finals = Finals(*shared, self.device.method, remeasure)
        verdicts = Verdicts(self.journal, self.device, remeasure)
        trials = WinnersTrials(self.journal, verdicts, self.pool, health, self.progress)
        if remeasure:
            trials.retry_findings(rankings)
        trials.apply_findings(rankings)
        # When a winner fails its trials, the remaining candidates get a new final round.
        finals.run(rankings)
        while trials.run(rankings):
            finals.run(rankings)
        self.progress.finish()

    def ranking(self, task: Task, outcomes: list[Outcome]) -> Ranking:
        device, checker_hash = self.device, checker_hash_of(task.operation)
        method = METHOD_VERSION, astuple(device.method), astuple(self.inputs)
        setting = digest(checker_hash, str(task.case), method, device.model, device.driver)[:32]
        baseline = task.operation.baselines.get(device.kind)
        has_baseline = baseline and task.case.dtype in (baseline.dtypes or task.operation.dtypes)
        name = self.baselines[task.operation.name] if has_baseline else ""
        return Ranking(task, checker_hash, setting, outcomes, name)
