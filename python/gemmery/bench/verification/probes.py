"""Runs single trials beyond the tuned problems, and measures what they cost."""

import time
import tracemalloc
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from gemmery.bench.verification.datasets import operation_errors
from gemmery.bench.verification.session import Record, Session
from gemmery.bench.verification.trials import Trial
from gemmery.contracts.cases import Case
from gemmery.contracts.checker import OperationError
from gemmery.contracts.operands import Operand
from gemmery.runtime import UnsupportedError


@dataclass(frozen=True)
class Cost:
    seconds: float = 0  # this thread's CPU time, which ignores other load
    bytes: float = 0  # the peak memory of Python and NumPy


@dataclass(frozen=True)
class Outcome:
    """The kernels' results in a probe. A kernel is in no list if nothing could be learnt."""

    passed: list[Record]
    declined: list[Record]
    failed: dict[Record, str]
    faults: dict[Record, str]  # the failures that rounding does not explain
    cost: Cost


def probe(session: Session, records: Sequence[Record], trials: Sequence[Trial]) -> Outcome:
    """Run trials on some of a session's records, without changing those records."""
    fresh = {r: Record(r.binary, r.options, r.kernel) for r in records}
    # Other records are skipped but keep their indices, which identify a crash.
    entered = [fresh.get(r) or replace(r, fault="not entered") for r in session.records]
    began = time.thread_time()
    tracemalloc.start()
    # If the reference fails or memory runs out, no trial counts as passed.
    with suppress(OperationError, UnsupportedError, MemoryError):
        replace(session, records=entered).run(trials)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    seconds = max([time.thread_time() - began, *(each.seconds for each in fresh.values())])
    return Outcome(
        [r for r, own in fresh.items() if own.taken >= len(trials) and not own.fault],
        [r for r, own in fresh.items() if own.declined and not own.fault],
        {r: own.fault for r, own in fresh.items() if own.fault},
        {r: own.fault for r, own in fresh.items() if own.fault and not own.is_near_miss},
        Cost(seconds, peak),
    )


def axes_of(case: Case) -> tuple[int, ...]:
    """Return a problem's sizes, followed by its batch."""
    return (*case.extents, case.batch)


def resized(case: Case, changes: dict[int, int]) -> Case:
    *extents, batch = (changes.get(axis, old) for axis, old in enumerate(axes_of(case)))
    return replace(case, extents=tuple(extents), batch=batch, groups=())


def operands_of(session: Session, case: Case) -> Sequence[Operand]:
    """Return a problem's operands, or none if the operation does not exist at these sizes."""
    signature = session.operation.signature
    with suppress(OperationError), operation_errors(session.operation, case):
        if not signature.refusal(case):
            operands = signature.operands(case)
            return operands if any(each.is_written and each.elements for each in operands) else ()
    return ()


def smaller_cases(session: Session, tuned: Sequence[Case], floors: Sequence[int]) -> Iterator[Case]:
    """Yield the tuned problems with their sizes lowered to each floor, and then unchanged.

    If the restrictions forbid the floor, a size takes the least power of two that they allow.
    """
    for floor in floors:
        for case in tuned:
            case = resized(case, {})
            everything = range(len(case.extents))
            for axes in [tuple(everything), *((a,) for a in (*everything, len(everything)) * 2)]:
                sizes = axes_of(case)
                for size in (floor << shift for shift in range(32 if len(axes) == 1 else 1)):
                    lowered = resized(case, {axis: min(size, sizes[axis]) for axis in axes})
                    if operands_of(session, lowered):
                        case = lowered
                        break
            yield case
    yield from tuned
