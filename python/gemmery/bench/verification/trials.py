"""The trials that a kernel must pass before it wins or ships."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gemmery.bench.verification.datasets import operation_errors
from gemmery.bench.verification.guarded import Placement
from gemmery.bench.verification.inputs import Recipe
from gemmery.contracts.cases import Case
from gemmery.contracts.distributions import FAR_FROM_ZERO, Distribution
from gemmery.contracts.operands import Operand
from gemmery.contracts.operation import Operation
from gemmery.contracts.signature import Scalar
from gemmery.runtime.dtypes import DTYPES, has_infinity, numpy_type

AT_START, AT_END = Placement(), Placement(at_end=True)
# A kernel that needs aligned pointers declines odd sizes that end exactly at unmapped memory.
_NEAR_END = Placement(at_end=True, alignment=16)
# The gaps differ, so that a kernel cannot mistake one leading dimension for another.
_ALIGNED = Placement(gaps=(64, 128, 192, 320), offsets=(128, 256, 384))
_UNALIGNED = Placement(at_end=True, gaps=(1, 3, 5, 7))
# Each starts its operands at odd multiples of one alignment, from a byte to a cache line.
_BARELY_ALIGNED = tuple(
    Placement(offsets=(size, 3 * size), in_bytes=True) for size in (1, 2, 4, 8, 16, 32, 64, 128)
)
_PARTLY_ALIGNED = (
    *(Placement(gaps=(size,), in_bytes=True) for size in (4, 8, 16, 32)),
    *(Placement(offsets=pair, in_bytes=True) for pair in ((0, 16), (16, 0))),
)
INTEGERS, RANDOM = Recipe("whole numbers"), Recipe("random values", "random")
_NEW_VALUE = 3  # the integer inputs are at most 2
_MOST_INPUTS = 4  # the most that are varied one at a time
_CHEAP_ELEMENTS = 1 << 19  # a user's tuned problem this small gets every distribution
_ON_FILLS = " (a `fill` states a narrower domain)"
Scalars = tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class Trial:
    case: Case
    recipe: Recipe
    placements: tuple[Placement, ...]
    # Inputs for an earlier launch at the same addresses, whose outputs stay in place.
    earlier: Recipe | None = None
    is_optional: bool = False  # skipped if the reference rejects it
    must_fail_zeros: bool = False  # skipped if an output of zeros would pass
    one_of: tuple[Placement, ...] = ()  # a kernel runs only the first of these that it accepts


@dataclass(frozen=True)
class Scope:
    """What a verdict covers: one tuned problem, sizes beyond the tuned ones, or the edge cases."""

    dtype: str
    layout: str
    case: Case | None = None
    beyond: tuple[Case, ...] = ()  # LargeSizes runs these, as each trial depends on the last
    is_timed: bool = False  # Its one trial times the problem on new inputs and on repeated ones.

    @classmethod
    def of(cls, case: Case) -> "Scope":
        return cls(case.dtype, case.layout, case)

    @classmethod
    def all_of(cls, case: Case) -> tuple["Scope", "Scope"]:
        """The scopes that a kernel must pass on a tuned problem."""
        return cls.of(case), cls(case.dtype, case.layout, case, is_timed=True)

    def __str__(self) -> str:
        if self.beyond:
            return f"{self.dtype} {self.layout} beyond {','.join(c.sizes for c in self.beyond)}"
        if self.is_timed:
            return f"{self.case}, with new inputs"
        return str(self.case or f"{self.dtype} {self.layout} edge cases")

    def trials(self, operation: Operation) -> list[Trial]:
        with operation_errors(operation, str(self)):
            if self.case:
                return list(_on_a_tuned_problem(operation, self.case))
            return list(_on_edge_cases(operation, self.dtype, self.layout))


def _on_a_tuned_problem(operation: Operation, case: Case) -> Iterator[Trial]:
    """Yield a few trials that each vary many things, since a large reference is costly."""
    inputs = _varied_inputs(operation, case)
    yield Trial(case, INTEGERS, (AT_START, AT_END, _ALIGNED, _UNALIGNED), one_of=_BARELY_ALIGNED)
    is_users = operation.checker.is_users
    for scalars in _scalar_settings(operation.signature.scalars, every_value=is_users):
        yield from _with_scalars(operation, case, scalars, (AT_START, _ALIGNED, _UNALIGNED))
    yield from _changes(case, inputs)
    yield from _scaled(operation, case, inputs[:1], "large")
    yield from _scaled(operation, case, inputs[1:2] or inputs[:1], "small")
    yield from _specials(case, inputs, ("inf", "nan"))
    yield from _hardened(operation, case)
    if is_users:  # a user's kernel may decline every edge case
        is_cheap = all(each.elements <= _CHEAP_ELEMENTS for _, each in inputs)
        distributions = operation.checker.distributions if is_cheap else FAR_FROM_ZERO
        yield from _distributed(operation, case, distributions, sparingly=not is_cheap)
        yield from _with_omissions(operation, case, (AT_START, _UNALIGNED))


def _on_edge_cases(operation: Operation, dtype: str, layout: str) -> Iterator[Trial]:
    """Yield every variation for the first two edge cases, and a seeded few for the rest."""
    pick = random.Random(0).choice
    settings = _scalar_settings(operation.signature.scalars, every_value=True)
    next_setting = itertools.cycle(settings)

    def any_placement() -> Placement:
        slack = pick(((0, 8, 24), (0, 0, 1, 3, 8)))
        gaps, offsets = (tuple(pick(slack) for _ in range(_MOST_INPUTS)) for _ in range(2))
        return Placement(pick((False, True)), gaps, offsets)

    near_end = [_NEAR_END] * operation.checker.is_users
    for index, case in enumerate(operation.checker.edge_cases(dtype, layout)):
        is_typical = index < 2
        spaced: tuple[Placement, ...] = (_ALIGNED, _UNALIGNED)
        if index == 0:
            spaced += (*_one_unaligned(operation, case), *_BARELY_ALIGNED[1:], *_PARTLY_ALIGNED)
        yield Trial(case, INTEGERS, (AT_START, AT_END, *spaced * is_typical, *near_end))
        # A kernel that takes no strides declines most placements.
        yield Trial(case, RANDOM, (), one_of=(any_placement(), AT_START))
        for scalars in settings if is_typical else itertools.islice(next_setting, 1):
            placement = AT_START if index == 0 else any_placement()
            placements = (placement, *[AT_START] * operation.checker.is_users)
            yield from _with_scalars(operation, case, scalars, tuple(dict.fromkeys(placements)))
        if is_typical:
            for one in _varied_inputs(operation, case)[:_MOST_INPUTS]:
                yield from _changes(case, [one])
                yield from _scaled(operation, case, [one], "large")
                yield from _scaled(operation, case, [one], "small")
                yield from (*_specials(case, [one], ("inf",)), *_specials(case, [one], ("nan",)))
        yield from _hardened(operation, case)
        if index < 1 + operation.checker.is_users:
            yield from _distributed(operation, case, operation.checker.distributions)
        yield from _with_omissions(operation, case, (AT_START, *(AT_END, _UNALIGNED) * is_typical))


def _with_omissions(
    operation: Operation, case: Case, placements: tuple[Placement, ...]
) -> Iterator[Trial]:
    """Trials in which optional operands are absent, with the scalars' defaults and without."""
    changed = _scalar_settings([x for x in operation.signature.scalars if not x.is_guessed], False)
    for omission in operation.signature.omissions(case):
        yield Trial(omission, RANDOM, placements)
        yield Trial(replace(omission, scalars=(changed or [()])[-1]), INTEGERS, (AT_START,))


def _with_scalars(
    operation: Operation, case: Case, scalars: Scalars, placements: tuple[Placement, ...]
) -> Iterator[Trial]:
    guessed = {each.name for each in operation.signature.scalars if each.is_guessed}
    is_guess = not guessed.isdisjoint(dict(scalars))
    recipe = Recipe("whole numbers (`others` lists the values that a scalar may have)")
    case = replace(case, scalars=scalars)
    yield Trial(case, recipe if is_guess else INTEGERS, placements, is_optional=is_guess)
    if any(each.spans_integers for each in operation.signature.operands(case)):
        yield Trial(case, RANDOM, (AT_START,), is_optional=is_guess)


def with_equal_integers(operation: Operation, case: Case) -> Iterator[Trial]:
    """Yield a trial whose integer inputs are constant, which can overflow a narrow counter."""
    read = (each for each in operation.signature.operands(case) if each.is_read)
    inputs = [
        (index, each)
        for index, each in enumerate(read)
        if each.spans_integers or (each.may_repeat and not DTYPES[each.dtype].is_float)
    ]
    if inputs:
        constant = tuple(index for index, each in inputs if each.elements)
        recipe = Recipe(f"one value throughout {_names(inputs)}", constant=constant)
        yield Trial(case, recipe, (AT_START,), is_optional=True)


def without_edge_cases(operation: Operation, case: Case) -> list[Trial]:
    """List the edge cases' variations on another problem, for a kernel that declines them."""
    placements = (*_BARELY_ALIGNED, *_PARTLY_ALIGNED)
    distributed = _distributed(operation, case, operation.checker.distributions)
    return [Trial(case, INTEGERS, placements), *distributed]


def _distributed(
    operation: Operation, case: Case, distributions: Sequence[Distribution], sparingly: bool = False
) -> Iterator[Trial]:
    """Yield trials for each distribution, or only one for each if `sparingly`."""
    is_users, varied = operation.checker.is_users, _varied_inputs(operation, case)
    for distribution in distributions:
        suited = [pair for pair in varied if distribution.suits(pair[1])]
        groups = [suited] * (distribution.together and bool(suited))
        groups += [[one] for one in suited[:_MOST_INPUTS] if distribution.alone]
        distinct = {tuple(index for index, _ in group): group for group in groups}
        for indices, group in itertools.islice(distinct.items(), 1 if sparingly else None):
            recipe = Recipe(
                f"{distribution.description} in {_names(group)}{_ON_FILLS * is_users}",
                "random" if is_users else "integers",
                distribution=distribution,
                distributed=indices,
            )
            yield Trial(case, recipe, (AT_START,), is_optional=is_users)


def _one_unaligned(operation: Operation, case: Case) -> tuple[Placement, ...]:
    """Misalign one operand at a time, since a fast path may check only some of them."""
    count = min(len(operation.signature.operands(case)), 2 * _MOST_INPUTS)
    only = [tuple(int(i == j) for j in range(count)) for i in range(count)]
    return (*(Placement(gaps=one) for one in only), *(Placement(offsets=one) for one in only))


def _scalar_settings(scalars: Sequence[Scalar], every_value: bool) -> list[Scalars]:
    """List the scalar settings to try: each scalar changed alone, then all together."""
    varied = [scalar for scalar in scalars if scalar.tried]
    most = None if every_value else 1
    alone = [((each.name, value),) for each in varied for value in each.tried[:most]]
    together = tuple((each.name, each.tried[-1]) for each in varied)
    return list(dict.fromkeys(filter(None, [*alone, together])))


_Inputs = Sequence[tuple[int, Operand]]  # each with its index among the operands that are read


def _varied_inputs(operation: Operation, case: Case) -> _Inputs:
    """List the inputs that may take any value. One with its own fill has a narrower domain."""
    read = (each for each in operation.signature.operands(case) if each.is_read)
    return [(i, each) for i, each in enumerate(read) if each.fill is None and each.elements]


def _names(inputs: _Inputs) -> str:
    return " and ".join(dict.fromkeys(operand.name for _, operand in inputs))


def _changes(case: Case, inputs: _Inputs) -> Iterator[Trial]:
    if inputs:
        description = f"one element of {_names(inputs)} changed in place since the last launch"
        planted = tuple((index, _NEW_VALUE) for index, _ in inputs)
        yield Trial(case, Recipe(description, planted=planted), (AT_START,), earlier=INTEGERS)


def _scaled(operation: Operation, case: Case, inputs: _Inputs, extreme: str) -> Iterator[Trial]:
    for index, operand in inputs:
        if extreme in operand.extremes and DTYPES[operand.dtype].is_float:
            is_users = operation.checker.is_users
            description = f"very {extreme} values in {operand.name}{_ON_FILLS * is_users}"
            recipe = Recipe(description, scaled=(index, extreme))
            yield Trial(case, recipe, (AT_START,), is_optional=is_users)


def _specials(case: Case, inputs: _Inputs, kinds: Sequence[str]) -> Iterator[Trial]:
    values = {"inf": (math.inf, -math.inf), "nan": (math.nan,)}
    planted = [
        (index, value)
        for index, operand in inputs
        for kind in kinds
        if kind in operand.extremes and DTYPES[operand.dtype].is_float
        if (kind == "nan" or has_infinity(numpy_type(operand.dtype)))
        for value in values[kind]
    ]
    if planted:
        description = f"{' and '.join(kinds)} in {_names(inputs)}"
        yield Trial(case, Recipe(description, planted=tuple(planted)), (AT_START,))


def _hardened(operation: Operation, case: Case) -> Iterator[Trial]:
    for hard in operation.checker.hard_inputs_for(case):
        yield Trial(case, Recipe(f"the inputs {hard.name}", "random", hardened=hard), (AT_START,))
