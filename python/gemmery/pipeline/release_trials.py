"""The trials and the final check that kernels must pass to be released."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gemmery.bench.method import Candidate
from gemmery.bench.parallel_checks import Check, run_checks
from gemmery.bench.rankings import Built
from gemmery.bench.supervisor import Supervisor, WorkerFailure
from gemmery.bench.verdicts import Verdicts, passed
from gemmery.bench.verification.trials import Scope
from gemmery.contracts.limits import Limits
from gemmery.errors import BuildError
from gemmery.pipeline.steps import Steps
from gemmery.release.checks import Fault, LibraryCheck, first_fault, library_checks, required_trials
from gemmery.release.selection import CandidateKey, Table
from gemmery.results.journal import Key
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
        required = [(table, *each) for table in tables for each in required_trials(table).items()]
        self._run(
            Check(table.operation, scope, partial(self._obtain, table, scope, shipped))
            for table, scope, shipped in required
            if not self.verdicts.known(table.operation, scope).keys()
            >= set(map(self._key, shipped))
        )
        for table, scope, shipped in required:
            for (name, _), verdict in self._passes(table, scope, shipped):
                if scope.beyond:
                    table.limits[name] |= Limits.from_json(verdict.detail)
        for table in tables:
            for limits in dict.fromkeys(map(str, table.limits.values())):
                self.steps.progress.note(f"{table.operation.name} is verified for {limits}.")

    def check_library(self, library: Path, tables: Sequence[Table]) -> None:
        self._run(
            Check(each.operation, each.scope, partial(self._check_library, library, each))
            for each in library_checks(tables)
        )

    def _key(self, candidate: CandidateKey) -> Key:
        return self.libraries[candidate[0]].sha256, candidate[1]

    def _run(self, checks: Iterable[Check]) -> None:
        if self.supervisor:
            with self.steps.claim_device():
                run_checks(self.supervisor, checks)

    def _obtain(
        self, table: Table, scope: Scope, shipped: Sequence[CandidateKey], supervisor: Supervisor
    ) -> None:
        candidates = {self._key(x): Candidate(self.libraries[x[0]].whole(), x[1]) for x in shipped}
        self.verdicts.obtain(supervisor, table.operation, scope, candidates)
        self._passes(table, scope, shipped)

    def _passes(
        self, table: Table, scope: Scope, shipped: Sequence[CandidateKey]
    ) -> list[tuple[CandidateKey, Measurement]]:
        """Return each candidate's verdict, or raise BuildError unless all are passes."""
        known = self.verdicts.known(table.operation, scope)
        for candidate in shipped:
            verdict = known.get(self._key(candidate))
            if verdict is None:
                raise BuildError(
                    f"no device here can try {candidate[0]} on {scope}, and "
                    f"{self.steps.selection.journal} has no verdict for it. Run `package` once on "
                    "the device's machine, and copy its journal here with results.csv"
                )
            if not passed(verdict):
                raise BuildError(
                    "a kernel failed its check, so nothing was released: "
                    f"{' '.join(candidate).strip()}: {verdict.status} {verdict.detail}"
                )
        return [(candidate, known[self._key(candidate)]) for candidate in shipped]

    def _check_library(self, library: Path, check: LibraryCheck, supervisor: Supervisor) -> None:
        try:
            fault = supervisor.call(first_fault, library, check, timeout=supervisor.timeout)
        except WorkerFailure as failure:
            where = f"on {failure.running.trial}: " if failure.running else ""
            fault = Fault(f"{where}{failure}")
        if fault and fault.culprit:
            finding = Measurement(Status.WRONG, f"in a release, {fault.detail}", in_trials=True)
            self.verdicts.record(check.operation, check.scope, self._key(fault.culprit), finding)
        if fault:
            raise BuildError(
                f"the linked library failed its check, so nothing was released: {fault.detail}"
            )
