"""Tests a user's kernels on ever larger problems, to find the limits of their release.

Each size grows alone, while the others stay small. Then the sizes of each tensor grow together, and
then all sizes. Growth stops far above the tuned problems, or earlier if a kernel declines, if
rounding errors outgrow the tolerance, or if the next step would cost too much.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gemmery.bench.verification.datasets import operation_errors
from gemmery.bench.verification.probes import (
    Cost,
    Outcome,
    axes_of,
    operands_of,
    probe,
    resized,
    smaller_cases,
)
from gemmery.bench.verification.session import Record, Session
from gemmery.bench.verification.trials import (
    AT_START,
    INTEGERS,
    RANDOM,
    Trial,
    with_equal_integers,
    without_edge_cases,
)
from gemmery.contracts.cases import Case
from gemmery.contracts.limits import Limits
from gemmery.machine import available_memory

_STEP = 4
_FAR = 16  # grow to this many times the tuned problems, and at least to these goals:
_SIZE, _ELEMENTS, _ELEMENTS_ON_A_GPU = 1 << 18, 1 << 22, 1 << 24
_VARIED_ELEMENTS = 1 << 20  # smaller steps also try odd sizes and equal integers
# What one step may cost. The first step past the tuned problems may cost more.
_BUDGET, _BUDGET_FOR_ALL_SIZES, _FIRST_SECONDS = Cost(4, 2 << 30), Cost(0.4, 1 << 29), 30


@dataclass(frozen=True)
class _Growth:
    axes: frozenset[int]  # the sizes that may still grow
    size_goal: int | None = None  # set if one size grows alone; else the goal is in elements
    budget: Cost = _BUDGET
    costs: tuple[Cost, Cost] = (Cost(), Cost())  # of the last two steps


class LargeSizes:
    def __init__(self, session: Session, tuned: Sequence[Case]) -> None:
        self._session, self._tuned = session, tuned
        self._tuned_sizes = [max(each) for each in zip(*map(axes_of, tuned), strict=True)]
        self._tuned_elements = max(map(self._elements, tuned))
        least = _ELEMENTS if session.device.kind == "cpu" else _ELEMENTS_ON_A_GPU
        self._element_goal = max(least, _FAR * self._tuned_elements)
        self._passed: dict[Record, list[Case]] = {record: [] for record in session.records}
        self._missed: list[tuple[Record, Case, str]] = []

    def limits(self) -> list[Limits]:
        """Find the limits of each of the session's records, and set the fault of any that fail."""
        session, left = self._session, list(self._session.records)
        for base in dict.fromkeys(smaller_cases(session, self._tuned, (4, 16, 64, 256))):
            if left and (accepting := self._try(left, base).passed):
                for growth in self._growths(base):
                    self._grow(accepting, base, growth)
                left = [each for each in left if each not in accepting]
        self._vary_inputs()
        operation, first = session.operation, self._tuned[0]
        with operation_errors(operation, first):
            edge_cases = operation.checker.edge_cases(first.dtype, first.layout)
            return [self._limits_of(each, edge_cases) for each in session.records]

    def _limits_of(self, record: Record, edge_cases: Sequence[Case]) -> Limits:
        """Find limits that exclude every failed problem. One within the tuned sizes is a fault."""
        signature, cases = self._session.operation.signature, [*edge_cases, *self._passed[record]]

        def covers(case: Case) -> bool:
            limits = Limits.covering(signature, [*self._tuned, *cases])
            return limits | Limits.covering(signature, [case]) == limits

        for case, fault in (each[1:] for each in self._missed if each[0] is record):
            if covers(case):
                cases = [each for each in cases if self._elements(each) < self._elements(case)]
            if covers(case):
                record.fault = record.fault or fault
        return Limits.covering(signature, [*self._tuned, *cases])

    def _vary_inputs(self) -> None:
        """Repeat the edge cases' variations on whole tiles, for kernels that declined those."""
        session, left = self._session, [each for each in self._session.records if not each.fault]
        for case in dict.fromkeys(smaller_cases(session, self._tuned, (64, 256))):
            accepting = probe(session, left, self._trials(case)).passed
            trials = without_edge_cases(session.operation, case)
            for record, fault in probe(session, accepting, trials).faults.items():
                record.fault = fault
            left = [each for each in left if each not in accepting]

    def _elements(self, case: Case) -> int:
        return max((each.elements for each in operands_of(self._session, case)), default=0)

    def _growths(self, base: Case) -> Iterator[_Growth]:
        before, sizes = operands_of(self._session, base), axes_of(base)
        of_tensors: list[set[int]] = [set() for _ in before]
        for axis in range(len(sizes)):
            for case in [*self._larger(base, axis)][:1]:
                after = operands_of(self._session, case)
                for axes, old, new in zip(of_tensors, before, after, strict=False):
                    axes.update([axis] * (old.shape != new.shape))
        widest = {frozenset(a) for a in of_tensors if a and not any(a < b for b in of_tensors)}
        every = frozenset().union(*widest)
        for axis in sorted(every):
            if {axis} not in widest:
                yield _Growth(frozenset([axis]), max(_SIZE, _FAR * self._tuned_sizes[axis]))
        yield from map(_Growth, sorted(widest, key=sorted))
        if every not in widest:  # An index may be a product of sizes that share no tensor.
            yield _Growth(every, budget=_BUDGET_FOR_ALL_SIZES)

    def _larger(self, case: Case, axis: int) -> Iterator[Case]:
        """Yield larger problems: a whole step if the restrictions allow, then shorter steps."""
        sizes, size = axes_of(case), axes_of(case)[axis]

        def exists(value: int) -> bool:
            return bool(operands_of(self._session, resized(case, {axis: value})))

        values = [_STEP * size, 3 * size, 2 * size, size + size // 2]
        if not exists(values[0]):
            for partner in (each for each in range(len(sizes)) if each != axis):
                both = resized(case, {axis: values[0], partner: _STEP * sizes[partner]})
                if operands_of(self._session, both):
                    yield both
                    return
            for unit in (1, 8, 64):  # the size has a cap, which need not be round
                span = range(size, values[0], unit)
                values.append(
                    span[max(bisect.bisect(span, False, key=lambda x: not exists(x)), 1) - 1]
                )
        shorter = sorted({x for x in values if x > size and exists(x)}, reverse=True)
        yield from (resized(case, {axis: value}) for value in shorter)

    def _grow(self, records: Sequence[Record], case: Case, growth: _Growth) -> None:
        while records and growth.axes and self._may_grow(case, growth):
            axis = min(sorted(growth.axes), key=axes_of(case).__getitem__)
            capped = replace(growth, axes=growth.axes - {axis})
            for larger in self._larger(case, axis):
                outcome = self._try(records, larger)
                is_whole_step = axes_of(larger)[axis] == _STEP * axes_of(case)[axis]
                costs = growth.costs[1], outcome.cost
                onward = replace(growth if is_whole_step else capped, costs=costs)
                self._grow(outcome.passed, larger, onward)
                stopped = [r for r in records if r not in (*outcome.passed, *outcome.declined)]
                self._grow(stopped, case, capped)
                if not (records := outcome.declined):
                    return
            growth = capped

    def _may_grow(self, case: Case, growth: _Growth) -> bool:
        elements, axis = self._elements(case), min(growth.axes)
        is_past_tuned = elements > self._tuned_elements
        if growth.size_goal:
            size = axes_of(case)[axis]
            is_past_tuned = size > self._tuned_sizes[axis]
            if size >= growth.size_goal:
                return False
        if is_past_tuned and elements >= self._element_goal:
            return False
        budget = growth.budget
        if budget == _BUDGET and not is_past_tuned:
            budget = Cost(_FIRST_SECONDS, available_memory())
        elif budget != _BUDGET and self._session.operation.flops(case) > 1 << 24:
            return False
        before, last = growth.costs

        def predicted(old: float, new: float) -> float:
            """Extrapolate a cost, which may be quadratic or cubic in the size."""
            return new * min(max(new / (old or new or 1), _STEP), _STEP**3)

        memory = min(budget.bytes, available_memory() / 2)
        is_quick = predicted(before.seconds, last.seconds) <= budget.seconds
        return is_quick and predicted(before.bytes, last.bytes) <= memory

    def _try(self, records: Sequence[Record], case: Case) -> Outcome:
        """Try one size and an odd neighbour, since large sizes may take a path of their own."""
        records = [each for each in records if not each.fault]
        if self._elements(case) > _VARIED_ELEMENTS:
            odd = self._probe(records, self._trials(self._odd(case, 1)))
            if not odd.declined:
                return odd
            whole = self._probe(odd.declined, self._trials(case))
            return replace(whole, passed=odd.passed + whole.passed)
        outcome = self._probe(records, self._trials(case))
        varied = [*with_equal_integers(self._session.operation, case)]
        if (odd_case := self._odd(case, -1)).extents != case.extents:
            varied += [Trial(odd_case, recipe, (AT_START,)) for recipe in (INTEGERS, RANDOM)]
        failed = self._probe(outcome.passed, varied, counts=False).failed if varied else {}
        for record in failed:
            self._passed[record].pop()
        return replace(outcome, passed=[each for each in outcome.passed if each not in failed])

    def _odd(self, case: Case, change: int) -> Case:
        for axis, size in enumerate(case.extents):
            odd = resized(case, {axis: size + change})
            case = odd if size > 1 and operands_of(self._session, odd) else case
        return case

    def _trials(self, case: Case) -> list[Trial]:
        checker = self._session.operation.checker
        operands = operands_of(self._session, case)
        recipes = [INTEGERS if checker.is_exact(case, INTEGERS.init) else RANDOM]
        # In a long random sum, a lost term goes unnoticed or the result overflows its type.
        sums = any(
            each.is_written and 256 * each.elements < self._elements(case) for each in operands
        )
        if recipes == [RANDOM] and (sums or any(each.spans_integers for each in operands)):
            recipes = [INTEGERS, RANDOM]
        return [
            Trial(case, each, (AT_START,), must_fail_zeros=checker.is_users) for each in recipes
        ]

    def _probe(
        self, records: Sequence[Record], trials: Sequence[Trial], counts: bool = True
    ) -> Outcome:
        """Run trials. If `counts`, the problem widens the limits of the kernels that pass."""
        outcome = probe(self._session, records, trials)
        for record, fault in outcome.faults.items():
            record.fault = f"{fault}. If it is not meant for such sizes, restrict them"
        # The last trial has the smallest sizes.
        self._missed += [(r, trials[-1].case, fault) for r, fault in outcome.failed.items()]
        for record in outcome.passed if counts else ():
            self._passed[record].append(trials[0].case)
        return outcome
