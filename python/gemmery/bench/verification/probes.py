"""Single trials beyond the tuned problems, each with what it cost."""

import time
import tracemalloc
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from gemmery.bench.verification.datasets import blaming
from gemmery.bench.verification.session import Record, Session
from gemmery.bench.verification.trials import Trial
from gemmery.contracts.cases import Case
from gemmery.contracts.checker import OperationError
from gemmery.contracts.operands import Operand
from gemmery.runtime import UnsupportedError


@dataclass(frozen=True)
class Cost:
    seconds: float = 0  # of this thread, so that other work on the machine does not count
    bytes: float = 0  # the most that Python and NumPy held


@dataclass(frozen=True)
class Outcome:
    """Of a kernel that is in no list, nothing could be learnt."""

    passed: list[Record]
    declined: list[Record]
    failed: dict[Record, str]
    faults: dict[Record, str]  # without those that roundings explain
    cost: Cost


def probe(session: Session, records: Sequence[Record], trials: Sequence[Trial]) -> Outcome:
    """The records themselves stay as they are."""
    fresh = {r: Record(r.binary, r.options, r.kernel) for r in records}
    # The others keep their places, by which a crash is traced, and sit this one out.
    entered = [fresh.get(r) or replace(r, fault="not entered") for r in session.records]
    began = time.thread_time()
    tracemalloc.start()
    # Where the reference or the memory gives out, nothing is taken.
    with suppress(OperationError, UnsupportedError, MemoryError):
        replace(session, records=entered).hold(trials)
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
    """Its sizes, and then its batch."""
    return (*case.extents, case.batch)


def resized(case: Case, changes: dict[int, int]) -> Case:
    *extents, batch = (changes.get(axis, old) for axis, old in enumerate(axes_of(case)))
    return replace(case, extents=tuple(extents), batch=batch, groups=())


def operands_of(session: Session, case: Case) -> Sequence[Operand]:
    """Empty where the operation does not exist at these sizes."""
    signature = session.operation.signature
    with suppress(OperationError), blaming(session.operation, case):
        if not signature.refusal(case):
            operands = signature.operands(case)
            return operands if any(each.is_written and each.elements for each in operands) else ()
    return ()


def smaller_cases(session: Session, tuned: Sequence[Case], floors: Sequence[int]) -> Iterator[Case]:
    """The tuned problems with each size lowered to each floor in turn, and then as they are.

    A size that the restrictions keep from the floor goes to the least power of two that they allow.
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
