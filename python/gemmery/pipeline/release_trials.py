"""The trials and the final check that kernels must pass to be released."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gemmery.bench.method import Candidate
from gemmery.bench.rankings import Built
from gemmery.bench.supervisor import Supervisor, WorkerFailure
from gemmery.bench.verdicts import Verdicts, passed
from gemmery.bench.verification.trials import Scope
from gemmery.contracts.limits import Limits
from gemmery.errors import BuildError
from gemmery.pipeline.steps import Steps
from gemmery.release.checks import check_release, required_trials
from gemmery.release.selection import CandidateKey, Table
from gemmery.results.measurement import Measurement, Status


@dataclass(frozen=True)
class ReleaseTrials:
    """Runs a release's trials. A failure is stored in the journal, and bars the kernel."""

    steps: Steps
    verdicts: Verdicts
    supervisor: Supervisor | None  # without a device, only the journal's verdicts count
    libraries: Mapping[str, Built]

    def try_kernels(self, tables: Sequence[Table]) -> None:
        """Require every kernel to pass its trials, and widen the tables' limits to match."""
        for table in tables:
            for scope, shipped in required_trials(table).items():
                for (name, options), verdict in self._verdicts(table, scope, shipped).items():
                    if not passed(verdict):
                        raise BuildError(
                            "a kernel failed its check, so nothing was released: "
                            f"{f'{name} {options}'.strip()}: {verdict.status} {verdict.detail}"
                        )
                    if scope.beyond:
                        table.limits[name] |= Limits.from_json(verdict.detail)
            for limits in dict.fromkeys(map(str, table.limits.values())):
                self.steps.progress.note(f"{table.operation.name} is verified for {limits}.")

    def _verdicts(
        self, table: Table, scope: Scope, shipped: Sequence[CandidateKey]
    ) -> dict[CandidateKey, Measurement]:
        keys = {(name, o): (self.libraries[name].sha256, o) for name, o in shipped}
        if self.supervisor:
            candidates = {k: Candidate(self.libraries[n].whole(), o) for (n, o), k in keys.items()}
            with self.steps.claim_device():
                found = self.verdicts.obtain(self.supervisor, table.operation, scope, candidates)
        else:
            found = self.verdicts.known(table.operation, scope)
        for name, _ in (each for each, key in keys.items() if key not in found):
            raise BuildError(
                f"no device here can try {name} on {scope}, and {self.steps.selection.journal} "
                "has no verdict for it. Run `package` once on the device's machine, and copy its "
                "journal here with results.csv"
            )
        return {each: found[key] for each, key in keys.items()}

    def check_library(self, library: Path, tables: Sequence[Table]) -> None:
        assert self.supervisor
        try:
            with self.steps.claim_device():
                timeout = self.steps.settings.timeout
                fault = self.supervisor.call(check_release, library, tables, timeout=timeout)
            detail = fault and fault.detail
        except WorkerFailure as failure:
            fault = None
            detail = f"on {failure.running.trial}: {failure}" if failure.running else str(failure)
        if fault and fault.culprit:
            name, options = fault.culprit
            finding = Measurement(Status.WRONG, f"in a release, {detail}", in_trials=True)
            key = self.libraries[name].sha256, options
            self.verdicts.record(tables[fault.table].operation, fault.scope, key, finding)
        if detail:
            raise BuildError(
                f"the linked library failed its check, so nothing was released: {detail}"
            )
