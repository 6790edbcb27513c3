"""Picks the kernels that go into a release, from stored results."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gemmery.bench.rankings import Built
from gemmery.contracts.cases import Case
from gemmery.contracts.limits import Limits
from gemmery.contracts.operation import Operation
from gemmery.errors import BuildError, InputError
from gemmery.locations import is_shipped_family
from gemmery.results.files import Row
from gemmery.results.measurement import FAILURES, Status
from gemmery.sweep.documents import Entry
from gemmery.sweep.existing.family import ExistingFamily
from gemmery.sweep.expansion import Kernel
from gemmery.sweep.problems import read_problems
from gemmery.sweep.routes import Kind

CandidateKey = tuple[str, str]  # a kernel's name and its run-time options
# Finalists this close count as tied and all ship, which gives dispatch more tiles for new shapes.
_TIE = 1.01
_FAR_BEHIND = 1.4


@dataclass(frozen=True)
class Timing:
    screen_ms: float
    final_ms: float | None
    cost: float

    @property
    def rank(self) -> tuple[float, float]:
        """The sort key: the final round's time, and then the screening time."""
        return self.final_ms or math.inf, self.screen_ms


Timings = dict[Case, dict[CandidateKey, Timing]]


@dataclass(frozen=True)
class Table:
    """The dispatch table for one operation, dtype and layout."""

    operation: Operation
    dtype: str
    layout: str
    candidates: list[CandidateKey]
    timings: Timings
    # The sizes that each user's kernel may get: those it was timed on, until trials widen them.
    limits: dict[str, Limits] = field(default_factory=dict)
    takes_any_shape: bool = False
    shortlisted: frozenset[CandidateKey] = frozenset()  # those timed on only some problems

    def winner(self, case: Case) -> CandidateKey:
        return fastest(self.timings[case])

    def log_ratios(self, case: Case) -> list[float | None]:
        """Each candidate's time over its estimate, as a logarithm, or None if it is not known.

        Shortlisted candidates share a unit, so one that was not timed here gets the others' median.
        So does one that is far behind, since that says little of the problems that suit it.
        """
        timings = self.timings[case]
        ratios = {c: math.log(timing.screen_ms / timing.cost) for c, timing in timings.items()}
        if timed := {c: timings[c].screen_ms for c in self.shortlisted & timings.keys()}:
            limit = _FAR_BEHIND * min(timed.values())
            close = {c: ratios[c] for c, ms in timed.items() if ms <= limit}
            ratios |= dict.fromkeys(self.shortlisted, statistics.median(close.values())) | close
        return [ratios.get(candidate) for candidate in self.candidates]


def fastest(timings: Mapping[CandidateKey, Timing]) -> CandidateKey:
    return min(timings, key=lambda candidate: (timings[candidate].rank, candidate))


def select_tables(
    rows: Sequence[Row],
    libraries: Mapping[str, Built],
    wrong: Mapping[str, str],  # from a library's hash to a problem that it got wrong
    atomics: bool,
    note: Callable[[str], None],
    batch_invariant: bool = False,
) -> list[Table]:
    rows = [row for row in rows if row["kernel"] in libraries]
    excluded = _excluded_kernels(rows, libraries, wrong, note)
    timings: dict[Kind, Timings] = {b.kernel.kind: defaultdict(dict) for b in libraries.values()}
    case_of = functools.cache(lambda name, sizes: _case(libraries[name].kernel, sizes))
    first_of = {built.kernel.kind: name for name, built in libraries.items()}
    for row in rows:
        kernel, candidate = libraries[row["kernel"]].kernel, (row["kernel"], row["options"])
        if row["status"] != Status.OK or kernel.name in excluded:
            continue
        if atomics or kernel.family.is_repeatable(row["options"]):
            timing = _timing(row)
            known = timings[kernel.kind][case_of(first_of[kernel.kind], row["sizes"])]
            # A problem that is listed both with and without pinned options is timed twice.
            if candidate not in known or timing.rank < known[candidate].rank:
                known[candidate] = timing
    if batch_invariant:
        timings = _with_one_summation_order(timings, libraries)
    return [
        _table(libraries[first_of[kind]].kernel, timings[kind], libraries, excluded)
        for kind in sorted(timings)
    ]


def _with_one_summation_order(
    timings: Mapping[Kind, Timings], libraries: Mapping[str, Built]
) -> dict[Kind, Timings]:
    """Keep the candidates of one summation order, for each operation and dtype.

    All layouts get the same order, since a matrix of one row may be dispatched as either layout.
    """

    @functools.cache
    def order_of(candidate: CandidateKey) -> str | None:
        kernel = libraries[candidate[0]].kernel
        return kernel.family.summation_of(kernel.point, candidate[1])

    def only(order: str, by_case: Timings) -> Timings:
        kept = (
            (case, {c: t for c, t in own.items() if order_of(c) == order})
            for case, own in by_case.items()
        )
        return {case: own for case, own in kept if own}

    def rank(order: str, rivals: Timings) -> tuple[int, float, str]:
        """Prefer the order that covers most problems, and then the lowest geometric mean time."""
        times = [min(t.screen_ms for t in own.values()) for own in only(order, rivals).values()]
        return -len(times), sum(map(math.log, times)), order

    chosen = dict(timings)
    for group in sorted({kind[:2] for kind in timings if timings[kind]}):
        kinds = [kind for kind in timings if kind[:2] == group]
        rivals = {case: own for kind in kinds for case, own in timings[kind].items()}
        if not (orders := {o for own in rivals.values() for c in own if (o := order_of(c))}):
            raise BuildError(
                f"batch_invariant=1: no measured kernel for {' '.join(group)} sums in an order "
                "that its family calls fixed; the shipped GEMMs with split_k=1 do"
            )
        _, _, best = min(rank(order, rivals) for order in orders)
        chosen |= {kind: only(best, timings[kind]) for kind in kinds}
    return chosen


def _excluded_kernels(
    rows: Sequence[Row],
    libraries: Mapping[str, Built],
    wrong: Mapping[str, str],
    note: Callable[[str], None],
) -> dict[str, str]:
    """Map each kernel that must not ship to the reason, which may be newer than its results."""
    excluded: dict[str, str] = {}
    for row in rows:
        if row["status"] in FAILURES:
            excluded.setdefault(row["kernel"], f"{row['status']}: {row['detail']}")
    for row in rows:
        if problem := wrong.get(row["library_sha256"]):
            excluded.setdefault(row["kernel"], f"wrong on {problem}")
        elif row["barred"]:
            excluded.setdefault(row["kernel"], row["barred"])
    changed = (row for row in rows if row["library_sha256"] != libraries[row["kernel"]].sha256)
    if stale := {row["kernel"] for row in changed} - excluded.keys():
        note(f"{len(stale)} kernels have changed since they were measured, and are left out.")
    return excluded | dict.fromkeys(sorted(stale), "it has changed since it was measured")


def _case(kernel: Kernel, sizes: str) -> Case:
    signature = kernel.operation.signature
    try:
        [problem] = read_problems(Entry([sizes], "sizes"), Path(), signature)
    except (ValueError, InputError) as error:
        raise BuildError(f"results.csv is damaged in a row of {kernel.name}: {error}") from None
    return problem.case(signature, kernel.dtype, kernel.layout)


def _timing(row: Row) -> Timing:
    try:
        final = float(row["final_ms"]) if row["final_ms"] else None
        timing = Timing(float(row["latency_ms"]), final, float(row["cost"]))
        if not all(0 < time < math.inf for time in (timing.screen_ms, final or 1)):
            raise ValueError("a time is not above 0")
    except ValueError as error:
        raise BuildError(f"results.csv is damaged in a row of {row['kernel']}: {error}") from None
    if not 0 < timing.cost < math.inf:
        raise BuildError(
            f"{row['kernel']} sets plan.cost to {timing.cost:g} on {row['sizes']}; dispatch needs "
            "a finite cost above 0"
        )
    return timing


def _least_restricted(kernels: Sequence[Kernel]) -> set[str]:
    reaches = {kernel.name: kernel.family.reach(kernel.point) for kernel in kernels}
    most = max(reaches.values())
    return {name for name, reach in reaches.items() if reach == most}


def _table(
    any_kernel: Kernel,
    timings: Timings,
    libraries: Mapping[str, Built],
    excluded: Mapping[str, str],
) -> Table:
    operation, kind = any_kernel.operation, any_kernel.kind
    measured = {candidate for own in timings.values() for candidate in own}
    general = {name for name, _ in measured if libraries[name].kernel.is_general}
    # A `kernel:` block cannot promise to take any shape, so a release of those alone has limits.
    families = [built.kernel.family for built in libraries.values() if built.kernel.kind == kind]
    needs_general = operation.needs_general_kernel(any_kernel.dtype) and not all(
        isinstance(family, ExistingFamily) for family in families
    )
    if not general and (not measured or needs_general):
        reasons = [
            f"{n} is out.\n{why}" for n, why in excluded.items() if libraries[n].kernel.kind == kind
        ]
        cause = reasons[0] if reasons else "none that is selected has run a problem"
        raise BuildError(
            f"nothing to package for {' '.join(kind)}: a release needs a verified, unchanged "
            f"kernel{' that takes any shape' * needs_general}, and {cause}"
        )
    # Every candidate that ships costs trials. A shortlist leaves new shapes to the fallbacks, so of
    # its candidates only the winners ship.
    shortlisted = {(name, o) for name, o in measured if o in libraries[name].kernel.shortlisted}
    leaders = {fastest(own) for own in timings.values()}
    for own in timings.values():
        finals = [(timing.final_ms, each) for each, timing in own.items() if timing.final_ms]
        leaders |= {each for ms, each in finals if ms <= min(finals)[0] * _TIE} - shortlisted
    leaders |= {(name, o) for name, o in measured if o in libraries[name].kernel.fallbacks}
    names = {name for name, _ in leaders}
    widest = general or _least_restricted(
        [libraries[name].kernel for name in {n for n, _ in measured}]
    )
    if not names & widest:
        taken = (case for case in timings if any(name in widest for name, _ in timings[case]))
        largest = timings[max(taken, key=lambda case: math.prod(case.extents))]
        leaders.add(fastest({c: timing for c, timing in largest.items() if c[0] in widest}))
        names = {name for name, _ in leaders}
    candidates = leaders | {each for each in measured - shortlisted if each[0] in names}
    if general:
        candidates.add((min(names & general), ""))  # with default options it takes any shape
    kept = {
        case: {c: timing for c, timing in sorted(timings[case].items()) if c in candidates}
        for case in sorted(timings)
    }
    limits = {
        name: Limits.covering(
            operation.signature, (case for case in kept if any(n == name for n, _ in kept[case]))
        )
        for name in sorted(names)
        if not is_shipped_family(libraries[name].kernel.family.folder)
    }
    sparse = frozenset(shortlisted & candidates)
    return Table(operation, *kind[1:], sorted(candidates), kept, limits, needs_general, sparse)
