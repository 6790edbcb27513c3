"""The verdicts of trials, read from the journal or else obtained from a worker."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from gemmery.bench.checker_hash import checker_hash_of
from gemmery.bench.method import Candidate
from gemmery.bench.placement import model_and_driver
from gemmery.bench.supervisor import SetupFailure, Supervisor, WorkerFailure
from gemmery.bench.verification.trials import Scope
from gemmery.contracts.device import DeviceInfo
from gemmery.contracts.limits import Limits
from gemmery.contracts.operation import Operation
from gemmery.results.journal import Journal, Key
from gemmery.results.measurement import Measurement, Status


def passed(verdict: Measurement) -> bool:
    """Whether a verdict is a pass. Declining every trial counts as one."""
    return verdict.is_final and verdict.status != Status.WRONG


def _with_scalar_limits(
    supervisor: Supervisor,
    operation: Operation,
    scope: Scope,
    candidate: Candidate,
    verdict: Measurement,
) -> Measurement:
    """Add the verified scalar ranges to a verdict. A value that crashes or hangs ends a range."""
    fatal: set[str] = set()
    while verdict.status == Status.OK and operation.checker.is_users:
        try:
            arguments = operation, scope, candidate, fatal
            found = supervisor.call("scalar_limits", *arguments, timeout=supervisor.timeout)
        except WorkerFailure as failure:
            if failure.running is None or failure.running.trial in fatal:
                raise SetupFailure(f"could not try the scalars of {scope}: {failure}") from None
            fatal.add(failure.running.trial)
            continue
        return replace(verdict, detail=(Limits.from_json(verdict.detail) | found).as_json())
    return verdict


class Verdicts:
    def __init__(self, journal: Journal, device: DeviceInfo | str, again: bool = False) -> None:
        """`device` may be a `model_and_driver` string. `again` ignores stored verdicts."""
        self._journal, self._again = journal, again
        self._device = device if isinstance(device, str) else model_and_driver(device)
        self._new: dict[tuple[str, str], dict[Key, Measurement]] = {}

    def known(self, operation: Operation, scope: Scope) -> dict[Key, Measurement]:
        place = checker_hash_of(operation), str(scope)
        stored = {} if self._again else self._journal.trials(*place, self._device)
        return stored | self._new.get(place, {})

    def obtain(
        self,
        supervisor: Supervisor,
        operation: Operation,
        scope: Scope,
        candidates: Mapping[Key, Candidate],
        check_device: Callable[[], object] = lambda: None,
    ) -> dict[Key, Measurement]:
        """Run the missing trials. After a failure, `check_device` may reject the device."""
        known = self.known(operation, scope)
        if missing := [key for key in candidates if key not in known]:
            found = supervisor.run_trials(operation, scope, [candidates[key] for key in missing])
            if not all(map(passed, found)):
                check_device()
            for key, verdict in zip(missing, found, strict=True):
                if scope.beyond:
                    verdict = _with_scalar_limits(
                        supervisor, operation, scope, candidates[key], verdict
                    )
                self.record(operation, scope, key, known.setdefault(key, verdict))
        return {key: known[key] for key in candidates}

    def record(self, operation: Operation, scope: Scope, key: Key, verdict: Measurement) -> None:
        place = checker_hash_of(operation), str(scope)
        self._new.setdefault(place, {})[key] = verdict
        if verdict.is_final:
            self._journal.record_trial(*place, self._device, key, verdict)
