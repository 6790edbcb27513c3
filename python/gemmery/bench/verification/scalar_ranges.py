"""Finds the range of each scalar over which a user's kernel is right.

The values go outward from the default. The range ends at the first that fails, which is no fault of
the kernel's: nobody said that it takes a stride of 0, or a shift by 100.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from gemmery.bench.verification.inputs import Recipe
from gemmery.bench.verification.probes import Cost, probe, smaller_cases
from gemmery.bench.verification.session import Session
from gemmery.bench.verification.trials import AT_START, Trial
from gemmery.model.cases import Case
from gemmery.model.distributions import ORDINARY
from gemmery.model.limits import Range
from gemmery.model.signature import Scalar

_FLOATS = (0.0, *(2.0**n for n in (-40, -20, -10, -3, -1, 0, 1, 3, 5, 8, 12, 20, 40)), math.inf)
_INTEGERS = (0, 1, 2, 3, 4, 5, 7, 8, *(2**n - 1 for n in (4, 5, 6, 8, 10, 13, 16, 20, 24, 31)))
# With a distribution, a result is held to its own size, which the scalar may have changed.
_RECIPE = Recipe("random values", "random", distribution=ORDINARY)
_GROWTH, _ALLOWANCE = 4, Cost(0.25, 1 << 26)  # A scalar may count iterations, or padding.


def scalar_ranges(
    session: Session, tuned: Sequence[Case], fatal: Collection[str]
) -> dict[str, Range]:
    """For the session's one record. `fatal` has the trials on which it has crashed or hung."""
    scalars = session.operation.signature.scalars
    for case in smaller_cases(session, tuned, (256,)):
        outcome = probe(session, session.records, [Trial(case, _RECIPE, (AT_START,))])
        if outcome.passed:
            ranges = {x.name: _range_of(session, case, x, outcome.cost, fatal) for x in scalars}
            return {name: each for name, each in ranges.items() if each != Range(None, None)}
    return {each.name: Range(each.default, each.default) for each in scalars}


def _range_of(
    session: Session, case: Case, scalar: Scalar, usual: Cost, fatal: Collection[str]
) -> Range:
    def attempt(value: float) -> tuple[bool, bool]:
        """Whether the kernel passes, and whether that was cheap."""
        changed = replace(case, scalars=((scalar.name, value),))
        if any(trial.startswith(f"{changed},") for trial in fatal):
            return False, False
        outcome = probe(session, session.records, [Trial(changed, _RECIPE, (AT_START,))])
        is_quick = outcome.cost.seconds <= _GROWTH * usual.seconds + _ALLOWANCE.seconds
        is_small = outcome.cost.bytes <= _GROWTH * usual.bytes + _ALLOWANCE.bytes
        return bool(outcome.passed), is_quick and is_small

    convert = float if scalar.is_float else int
    default, tried = convert(scalar.default), {*map(convert, scalar.tried)}
    least, most = (-math.inf, math.inf) if scalar.is_float else scalar.bounds
    values = {sign * x for x in (_FLOATS if scalar.is_float else _INTEGERS) for sign in (1, -1)}
    values |= tried if scalar.is_float else {default - 1, default + 1, least, most, *tried}
    values = {x for x in values if least <= x <= most}

    def end(outward: Sequence[float], furthest: float) -> float | None:
        reached: float = default
        for value in outward:
            passes, is_cheap = attempt(value)
            reached = value if passes else reached
            if not (passes and is_cheap):
                break
        # A C caller may pass what a narrow integer cannot hold, so its ends are kept.
        return None if reached == furthest and not scalar.limits else reached

    span = Range(
        end(sorted((x for x in values if x < default), reverse=True), least),
        end(sorted(x for x in values if x > default), most),
    )
    # The trials have passed the stated values. A size of a group may also be halved or doubled.
    others = tried if not scalar.is_guessed else {*tried, 2 * default}
    outside = sorted(x for x in others if x not in span and least <= x <= most)
    return replace(span, others=tuple(x for x in outside if not scalar.is_guessed or attempt(x)[0]))
