"""Measures what the journal lacks, problem by problem: the screen, then the final rounds."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path

from gemmery.bench.journal import Journal, Key
from gemmery.bench.method import METHOD_VERSION, METHODS, Candidate, Inputs, Measurement, Status
from gemmery.bench.supervisor import Supervisor, WorkerFailure
from gemmery.files import digest
from gemmery.operations.operation import Case, Operation
from gemmery.progress import Progress
from gemmery.sweep.expansion import Kernel
from gemmery.sweep.problems import Problem
from gemmery.toolchains.toolchain import Resources

_STRIKES = 3  # crashes or time-outs in a row, after which a candidate sits out this run


@dataclass(frozen=True)
class Task:
    operation: Operation
    case: Case
    problem: Problem
    index: int


@dataclass(frozen=True)
class Built:
    kernel: Kernel
    path: Path
    sha256: str = ""  # none if it failed to build
    resources: Resources = field(default_factory=Resources)
    error: str = ""


@dataclass
class Entry:
    """One candidate on one problem."""

    built: Built
    options: str
    screen: Measurement | None = None
    final: Measurement | None = None
    barred: str = ""  # why it may not win

    @property
    def key(self) -> Key:
        return self.built.sha256, self.options

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.built.path, self.options)

    @property
    def repeatable(self) -> bool:
        return self.built.kernel.family.is_repeatable(self.options)


@dataclass
class Contest:
    task: Task
    setting: str
    entries: list[Entry]
    baseline: Measurement | None = None

    @property
    def winner(self) -> Entry | None:
        timed = [(e.final.latency_ms, e) for e in self.entries if e.final and e.final.latency_ms]
        return min(timed, key=lambda pair: pair[0])[1] if timed else None


def _entries_for(task: Task, libraries: Sequence[Built]) -> list[Entry]:
    entries = []
    for built in libraries:
        kernel = built.kernel
        if (kernel.operation.name, kernel.dtype, kernel.layout) == (
            task.operation.name, task.case.dtype, task.case.layout,
        ):  # fmt: skip
            entries += [Entry(built, options) for options in kernel.spellings(task.problem.split_k)]
    return entries


@dataclass
class Campaign:
    journal: Journal
    supervisor: Supervisor
    inputs: Inputs
    progress: Progress
    claim_device: Callable[[], None]  # called before each use of the device

    def run(
        self, tasks: Sequence[Task], libraries: Sequence[Built], remeasure: bool
    ) -> list[Contest]:
        device = self.supervisor.device
        conditions = (
            METHOD_VERSION,
            astuple(METHODS[device.kind]),
            astuple(self.inputs),
            device.model,
            device.driver,
        )
        contests = [
            Contest(
                t,
                digest(t.operation.name, t.operation.source_digest, str(t.case), conditions)[:32],
                _entries_for(t, libraries),
            )
            for t in tasks
        ]
        if remeasure:
            for contest in contests:
                self.journal.forget(contest.setting, (entry.key for entry in contest.entries))
        self._screen(contests)
        wrong = self.journal.wrong_libraries()
        for done, contest in enumerate(contests):
            for entry in contest.entries:
                if entry.built.sha256 in wrong:
                    entry.barred = f"wrong on {wrong[entry.built.sha256]}"
            while not self._hold_final(contest, done, len(contests)):
                pass
        self.progress.finish()
        return contests

    def _prepare(self, contest: Contest) -> Measurement | None:
        self.claim_device()
        return self.supervisor.prepare(contest.task.operation, contest.task.case, self.inputs)

    def _screen(self, contests: Sequence[Contest]) -> None:
        pending = []
        for contest in contests:
            known = self.journal.screens(contest.setting)
            for entry in contest.entries:
                failed = (
                    Measurement(Status.BUILD_FAILED, entry.built.error)
                    if entry.built.error
                    else None
                )
                entry.screen = failed or known.get(entry.key)
                if entry.screen is None:
                    pending.append((contest, entry, known))

        strikes: Counter[Key] = Counter()
        last_failure: dict[Key, Measurement] = {}
        for done, (contest, entry, known) in enumerate(pending):
            self.progress.advance("Measuring", done, len(pending))
            if entry.key in known:  # another name for the same bytes
                entry.screen = known[entry.key]
            elif strikes[entry.key] >= _STRIKES:
                cause = last_failure[entry.key]
                entry.screen = Measurement(
                    cause.status, f"not run after {_STRIKES} failures in a row: {cause.detail}"
                )
            else:
                entry.screen = result = self._prepare(contest) or self.supervisor.screen(
                    entry.candidate
                )
                self.progress.count("measured")
                if result.is_final:
                    self.journal.record_screen(
                        contest.setting, entry.key, str(contest.task.case), result
                    )
                    known[entry.key] = result
                if result.status in (Status.CRASHED, Status.TIMEOUT):
                    strikes[entry.key] += 1
                    last_failure[entry.key] = result
                elif result.status == Status.OK:
                    strikes[entry.key] = 0

    def _finalists(self, contest: Contest) -> list[Entry]:
        timed = [
            (e.screen.latency_ms, e)
            for e in contest.entries
            if e.screen and e.screen.latency_ms and not e.barred
        ]
        ranked = [entry for _, entry in sorted(timed, key=lambda pair: pair[0])]
        finalists = ranked[: METHODS[self.supervisor.device.kind].finalists]
        if not any(entry.repeatable for entry in finalists):  # a release needs one that is
            finalists += [entry for entry in ranked if entry.repeatable][:1]
        return sorted(finalists, key=lambda entry: entry.key)

    def _hold_final(self, contest: Contest, done: int, total: int) -> bool:
        """False if a finalist failed in it and was struck out, so that it must be held again."""
        finalists = self._finalists(contest)
        if not finalists:
            return True
        baseline = contest.task.operation.baseline_name(self.supervisor.device.kind)
        if contest.baseline is not None:  # it has failed
            baseline = ""
        contenders = digest([entry.key for entry in finalists], baseline)
        results = self.journal.final(contest.setting, contenders)
        if results is None:
            self.progress.advance("Final rounds", done, total)
            if refusal := self._prepare(contest):
                for entry in finalists:
                    entry.screen = refusal
                return False
            try:
                results = self.supervisor.final_round(
                    [e.candidate for e in finalists], bool(baseline)
                )
            except WorkerFailure as failure:
                return self._strike_out(
                    contest, finalists, failure.running or 0, failure.measurement
                )
            for index, result in enumerate(results):
                if result.status != Status.OK:
                    return self._strike_out(contest, finalists, index, result)
            self.journal.record_final(contest.setting, contenders, results)
            self.progress.count("final rounds")
        for entry, result in zip(finalists, results, strict=False):
            entry.final = result
        if baseline:
            contest.baseline = results[-1]
        return True

    @staticmethod
    def _strike_out(
        contest: Contest, finalists: Sequence[Entry], index: int, failure: Measurement
    ) -> bool:
        if index == len(finalists):
            contest.baseline = failure
        else:
            finalists[index].screen = Measurement(
                failure.status, f"in the final round: {failure.detail}"
            )
        return False
