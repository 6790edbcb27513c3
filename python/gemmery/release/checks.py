"""The checks that a release must pass: each kernel's trials, and a test of the linked library."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gemmery.bench.verification.session import Record, Session
from gemmery.bench.verification.trials import AT_START, INTEGERS, RANDOM, Scope, Trial
from gemmery.bench.worker import Bench
from gemmery.contracts.cases import Case
from gemmery.contracts.operation import Operation
from gemmery.release.dispatch import as_dispatch_sees
from gemmery.release.selection import CandidateKey, Table, fastest
from gemmery.runtime.abi import Binary


def required_trials(table: Table) -> dict[Scope, list[CandidateKey]]:
    """List the trials that each candidate must pass before it ships.

    Dispatch may give a kernel larger problems than those that it won. So it is also tried on the
    tuned problems that are largest in each size, and a user's kernel far beyond those.
    """
    required: dict[Scope, set[CandidateKey]] = defaultdict(set)
    required[Scope(table.dtype, table.layout)] = set(table.candidates)

    def require(case: Case, candidate: CandidateKey) -> None:
        for scope in Scope.all_of(case):
            required[scope].add(candidate)

    for case in table.timings:
        require(case, table.winner(case))
    for kernel in sorted({name for name, _ in table.candidates}):
        by_case = {
            case: own
            for case, timings in table.timings.items()
            if (own := {c: timing for c, timing in timings.items() if c[0] == kernel})
        }
        furthest = {
            max(by_case, key=lambda case: (case.extents[axis], -math.prod(case.extents)))
            for axis in range(len(table.operation.signature.sizes) * bool(by_case))
        }
        for case in sorted(furthest):
            require(case, fastest(by_case[case]))
        if kernel in table.limits:
            largest = max(by_case, key=lambda case: math.prod(case.extents) * case.batch)
            scope = Scope(table.dtype, table.layout, beyond=tuple(sorted({*furthest, largest})))
            required[scope] |= {each for each in table.candidates if each[0] == kernel}
    return {scope: sorted(candidates) for scope, candidates in required.items()}


@dataclass(frozen=True)
class Fault:
    detail: str
    culprit: CandidateKey | None = None  # None where dispatch is at fault, rather than a kernel


@dataclass(frozen=True)
class LibraryCheck:
    """One part of the test of a linked library through its dispatch."""

    operation: Operation
    scope: Scope
    candidates: Sequence[CandidateKey]  # those that dispatch may choose
    may_decline: bool = False


def first_fault(bench: Bench, library: Path, check: LibraryCheck) -> Fault | None:
    """Run a check, in a worker."""
    binary = bench.binary(library)
    if case := check.scope.case:
        return next(_on_a_tuned_problem(bench, binary, check, case), None)
    return next(_on_edge_cases(bench, binary, check), None)


def library_checks(tables: Sequence[Table]) -> Iterator[LibraryCheck]:
    # Dispatch cannot tell some problems apart, such as groups whose row counts are on the device.
    winners: dict[object, list[CandidateKey]] = defaultdict(list)
    for table in tables:
        for case in table.timings:
            winners[_dispatch_key(table, case)].append(table.winner(case))
    for table in tables:
        edges = Scope(table.dtype, table.layout)
        yield LibraryCheck(table.operation, edges, table.candidates, not table.takes_any_shape)
        for case in table.timings:
            yield LibraryCheck(table.operation, Scope.of(case), winners[_dispatch_key(table, case)])


def _dispatch_key(table: Table, case: Case) -> object:
    """Return what dispatch sees of a problem. The stride of an extent of 1 is ignored."""
    views, setting = as_dispatch_sees(table, case)
    geometry = (
        (view.dtype, *((n, stride * (n > 1)) for n, stride in zip(*view[2:], strict=True)))
        for view in views
    )
    return table.operation.name, setting, *geometry


def _faults_of(records: Sequence[Record]) -> Iterator[Fault]:
    for record in records:
        if record.fault:
            name = " ".join(record.culprit).strip()
            yield Fault(f"{name} is wrong {record.fault}", record.culprit)


def _on_edge_cases(bench: Bench, binary: Binary, check: LibraryCheck) -> Iterator[Fault]:
    """Run all trials through dispatch, and the simplest again on each kernel by its name."""
    trials, dispatched = check.scope.trials(check.operation), Record(binary)
    Session(bench.device, check.operation, [dispatched], bench.announce).run(trials)
    yield from _faults_of([dispatched])
    if dispatched.declined and not check.may_decline:
        yield Fault(f"it declines {dispatched.declined[0]}")

    plainest = [
        replace(trial, placements=(AT_START,))
        for trial in trials
        if trial.recipe == INTEGERS and not trial.case.scalars
    ]
    first_options = dict(reversed(check.candidates))
    forced = [Record(binary, options, kernel) for kernel, options in first_options.items()]
    Session(bench.device, check.operation, forced, bench.announce).run(plainest)
    yield from _faults_of(forced)


def _on_a_tuned_problem(
    bench: Bench, binary: Binary, check: LibraryCheck, case: Case
) -> Iterator[Fault]:
    recipe = INTEGERS if check.operation.checker.is_exact(case, INTEGERS.init) else RANDOM
    record = Record(binary)
    session = Session(bench.device, check.operation, [record], bench.announce)
    session.run([Trial(case, recipe, (AT_START,))])
    if record.declined:
        yield Fault(f"it declines {record.declined[0]}")
    if record.culprit not in check.candidates:
        chosen, winner = " ".join(record.culprit), " ".join(check.candidates[0])
        yield Fault(f"{case} gets {chosen}, not its winner {winner}")
    yield from _faults_of([record])
