"""The checks that a release must pass: each kernel's trials, and a test of the linked library."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gemmery.bench.sanitizers import open_binary
from gemmery.bench.verification.session import Record, Session
from gemmery.bench.verification.trials import AT_START, INTEGERS, RANDOM, Scope, Trial
from gemmery.bench.worker import Bench
from gemmery.contracts.cases import Case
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
    for case in table.timings:
        required[Scope.of(case)].add(table.winner(case))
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
            required[Scope.of(case)].add(fastest(by_case[case]))
        if kernel in table.limits:
            largest = max(by_case, key=lambda case: math.prod(case.extents) * case.batch)
            scope = Scope(table.dtype, table.layout, beyond=tuple(sorted({*furthest, largest})))
            required[scope] |= {each for each in table.candidates if each[0] == kernel}
    return {scope: sorted(candidates) for scope, candidates in required.items()}


@dataclass(frozen=True)
class Fault:
    detail: str
    table: int  # an index into the tables
    scope: Scope
    culprit: CandidateKey | None = None  # None where dispatch is at fault, rather than a kernel


def check_release(bench: Bench, library: Path, tables: Sequence[Table]) -> Fault | None:
    """Test the linked library through its dispatch, in a worker, and return the first fault."""
    binary = open_binary(library)
    # Dispatch cannot tell some problems apart, such as groups whose row counts are on the device.
    winners: dict[object, list[CandidateKey]] = defaultdict(list)
    for table in tables:
        for case in table.timings:
            winners[_dispatch_key(table, case)].append(table.winner(case))
    for index, table in enumerate(tables):
        scope = Scope(table.dtype, table.layout)
        for detail, culprit in _on_edge_cases(bench, binary, table, scope):
            return Fault(detail, index, scope, culprit)
        for case in table.timings:
            allowed = winners[_dispatch_key(table, case)]
            for detail, culprit in _on_a_tuned_problem(bench, binary, table, case, allowed):
                return Fault(detail, index, Scope.of(case), culprit)
    return None


def _dispatch_key(table: Table, case: Case) -> object:
    """Return what dispatch sees of a problem. The stride of an extent of 1 is ignored."""
    views, setting = as_dispatch_sees(table, case)
    geometry = (
        (view.dtype, *((n, stride * (n > 1)) for n, stride in zip(*view[2:], strict=True)))
        for view in views
    )
    return table.operation.name, setting, *geometry


_Faults = Iterator[tuple[str, CandidateKey | None]]


def _faults_of(records: Sequence[Record]) -> _Faults:
    for record in records:
        if record.fault:
            yield f"{' '.join(record.culprit).strip()} is wrong {record.fault}", record.culprit


def _on_edge_cases(bench: Bench, binary: Binary, table: Table, scope: Scope) -> _Faults:
    """Run all trials through dispatch, and the simplest again on each kernel by its name."""
    trials, dispatched = scope.trials(table.operation), Record(binary)
    Session(bench.device, table.operation, [dispatched], bench.announce).run(trials)
    yield from _faults_of([dispatched])
    if dispatched.declined and table.takes_any_shape:
        yield f"it declines {dispatched.declined[0]}", None

    plainest = [
        replace(trial, placements=(AT_START,))
        for trial in trials
        if trial.recipe == INTEGERS and not trial.case.scalars
    ]
    first_options = dict(reversed(table.candidates))
    forced = [Record(binary, options, kernel) for kernel, options in first_options.items()]
    Session(bench.device, table.operation, forced, bench.announce).run(plainest)
    yield from _faults_of(forced)


def _on_a_tuned_problem(
    bench: Bench, binary: Binary, table: Table, case: Case, winners: Sequence[CandidateKey]
) -> _Faults:
    recipe = INTEGERS if table.operation.checker.is_exact(case, INTEGERS.init) else RANDOM
    record = Record(binary)
    session = Session(bench.device, table.operation, [record], bench.announce)
    session.run([Trial(case, recipe, (AT_START,))])
    if record.declined:
        yield f"it declines {record.declined[0]}", None
    if record.culprit not in winners:
        yield f"{case} gets {' '.join(record.culprit)}, not its winner {' '.join(winners[0])}", None
    yield from _faults_of([record])
