"""The process in which kernels run, so that a crash or a hang costs only one measurement."""

import errno
import os
import pkgutil
import signal
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from gemmery.bench.devices.discovery import open_device, warm_up
from gemmery.bench.method import Candidate, Inputs
from gemmery.bench.reads import OPERATION_READS
from gemmery.bench.sanitizers import NeedsRestart, open_binary
from gemmery.bench.timer import Timed, interleave, screen
from gemmery.bench.verification.large_sizes import LargeSizes
from gemmery.bench.verification.mismatches import WrongResult
from gemmery.bench.verification.plans import PlannedCandidate
from gemmery.bench.verification.scalar_ranges import scalar_limits
from gemmery.bench.verification.session import Announce, Record, Running, Session
from gemmery.bench.verification.trials import Scope
from gemmery.bench.workload import Workload
from gemmery.contracts.cases import Case
from gemmery.contracts.checker import OperationError
from gemmery.contracts.device import DeviceInfo
from gemmery.contracts.limits import Limits
from gemmery.contracts.operation import Operation
from gemmery.machine import end_with_parent
from gemmery.plugins import imports
from gemmery.results.measurement import Measurement, Status
from gemmery.runtime import GemmeryError, UnsupportedError
from gemmery.runtime.abi import Binary


def _as_refusal(error: Exception) -> Measurement:
    """Turn an unsupported or out-of-memory error into a refusal. Raise any other OSError."""
    if isinstance(error, UnsupportedError):
        return Measurement(Status.UNSUPPORTED, str(error))
    if isinstance(error, OSError) and error.errno != errno.ENOMEM:
        raise error
    return Measurement(Status.UNSUPPORTED, f"memory: {error or 'the host has too little'}")


def _verdict(record: Record, status: Status, detail: str = "") -> Measurement:
    """Report a record's fault if it has one, and otherwise this status and detail."""
    if record.fault:
        return Measurement(Status.WRONG, record.fault, in_trials=True)
    return Measurement(status, detail)


class Bench:
    """The worker's state. The supervisor calls its methods, or sends functions that take it."""

    def __init__(self, info: DeviceInfo, verifier: Path, announce: Announce) -> None:
        self.device = open_device(info, verifier)
        self.announce = announce  # reports what is about to run, and restarts the time-out
        self._binaries: dict[Path, Binary] = {}
        self._workload: Workload | None = None
        self._audited: set[tuple[str, str, Case]] = set()

    @property
    def workload(self) -> Workload:
        assert self._workload is not None
        return self._workload

    def binary(self, library: Path) -> Binary:
        if library not in self._binaries:
            self._binaries[library] = open_binary(library)
        return self._binaries[library]

    def free_bytes(self) -> int:
        return self.device.free_bytes()

    def _drop_workload(self) -> None:
        if self._workload is not None:
            self._workload.free()
            self._workload = None

    def prepare(self, operation: Operation, case: Case, inputs: Inputs) -> Measurement | None:
        """Set up a problem. Return a refusal if it does not fit."""
        self._drop_workload()
        try:
            self._workload = Workload(self.device, operation, case, inputs)
            if (audit := (operation.name, operation.source_digest, case)) not in self._audited:
                self._workload.audit()
                self._audited.add(audit)
        except (UnsupportedError, MemoryError, OSError) as error:
            self._drop_workload()
            return _as_refusal(error)
        return None

    def _plan(self, candidate: Candidate) -> PlannedCandidate:
        return self.workload.plan(self.binary(candidate.library), candidate.options)

    def screen(self, candidate: Candidate) -> Measurement:
        try:
            return screen(self.workload, self._plan(candidate))
        except UnsupportedError as error:
            return _as_refusal(error)
        except (MemoryError, OSError) as error:
            self.workload.reset()
            return _as_refusal(error)
        except WrongResult as error:
            self.workload.reset()
            return Measurement(Status.WRONG, str(error))

    def final_round(self, finalists: Sequence[Candidate], with_baseline: bool) -> list[Measurement]:
        """Time the finalists. After a failure the list ends with it, and holds no times."""
        workload, running = self.workload, 0

        def announce(index: int) -> None:
            nonlocal running
            self.announce(Running(running := index))

        try:
            contenders = []
            for index, finalist in enumerate(finalists):
                announce(index)
                contenders.append(Timed.of(workload, self._plan(finalist)))
            if with_baseline:
                announce(len(finalists))
                contenders.append(Timed(workload.baseline()))
            return interleave(workload, contenders, announce)
        except (UnsupportedError, WrongResult) as error:
            workload.reset()
            status = Status.WRONG if isinstance(error, WrongResult) else Status.UNSUPPORTED
            return [*[Measurement(Status.OK)] * running, Measurement(status, str(error))]

    def _session(self, operation: Operation, candidates: Sequence[Candidate]) -> Session:
        self.announce(None)
        self._drop_workload()
        records = [Record(self.binary(c.library), c.options, c.kernel) for c in candidates]
        return Session(self.device, operation, records, self.announce)

    def scalar_limits(
        self, operation: Operation, scope: Scope, candidate: Candidate, fatal: Collection[str]
    ) -> Limits:
        return scalar_limits(self._session(operation, [candidate]), scope.beyond, fatal)

    def run_trials(
        self, operation: Operation, scope: Scope, candidates: Sequence[Candidate]
    ) -> list[Measurement]:
        """Run a scope's trials. Beyond the tuned sizes, a passing verdict's detail holds limits."""
        session = self._session(operation, candidates)
        records = session.records
        if scope.beyond:
            limits = LargeSizes(session, scope.beyond).limits()
            pairs = zip(records, limits, strict=True)
            return [_verdict(record, Status.OK, its.as_json()) for record, its in pairs]
        try:
            if scope.case and scope.is_timed:
                session.reject_cached_results(scope.case)
            else:
                session.run(scope.trials(operation))
        except (UnsupportedError, MemoryError, OSError) as error:
            return [_as_refusal(error)] * len(records)
        except OperationError as error:
            if scope.case:
                raise
            hint = "That is an edge case; if the operation has no such sizes, add a restriction."
            raise OperationError(f"{error}. {hint}") from None
        return [_verdict(each, Status.OK if each.taken else Status.UNSUPPORTED) for each in records]


def main() -> None:
    descriptor, parent = map(int, sys.argv[1:])
    end_with_parent(parent, signal.SIGKILL)
    connection = Connection(descriptor)

    def announce(running: Running | None) -> None:
        connection.send(("running", running))

    def reply(function: Callable[[], Any]) -> None:
        try:
            connection.send(("result", function()))
        except NeedsRestart as need:
            connection.send(("restart", need.environment))
        except GemmeryError as error:
            kind = "mistake" if isinstance(error, OperationError) else "error"
            connection.send((kind, str(error)))
            os._exit(1)  # the context may be broken, and tearing it down may hang

    benches: list[Bench] = []  # one, once it has been made
    info = connection.recv()
    bench_type = pkgutil.resolve_name(info.bench)
    with suppress(GemmeryError):  # Opening the device fails again, and is reported then.
        warm_up(info)
    announce(None)
    while callable(message := connection.recv()):  # These are an early worker's warm-ups.
        with suppress(Exception):  # The work that needs it fails again, and is reported.
            message()
        announce(None)
    verifier, imports.search_path[:] = message
    OPERATION_READS.start(info.bench, lambda reads: connection.send(("reads", reads)))
    reply(lambda: benches.append(bench_type(info, verifier, announce)))
    while True:
        function, arguments = connection.recv()
        method = getattr(type(benches[0]), function) if isinstance(function, str) else function
        reply(lambda: method(benches[0], *arguments))  # noqa: B023 (called at once)
