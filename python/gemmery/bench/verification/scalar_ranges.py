"""Finds the range of each scalar on which a user's kernel is correct, and the sizes that may be 0.

Values are tried outward from the default, and the range ends at the first failure. That is not a
fault, since the kernel never claimed to take a stride of 0 or a shift by 100.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from gemmery.bench.verification.inputs import Recipe
from gemmery.bench.verification.probes import Cost, operands_of, probe, resized, smaller_cases
from gemmery.bench.verification.session import Session
from gemmery.bench.verification.trials import AT_START, Trial
from gemmery.contracts.cases import Case
from gemmery.contracts.distributions import ORDINARY
from gemmery.contracts.limits import Limits, Range
from gemmery.contracts.signature import Scalar

_FLOATS = (0.0, *(2.0**n for n in (-40, -20, -10, -3, -1, 0, 1, 3, 5, 8, 12, 20, 40)), math.inf)
_INTEGERS = (0, 1, 2, 3, 4, 5, 7, 8, *(2**n - 1 for n in (4, 5, 6, 8, 10, 13, 16, 20, 24, 31)))
# With a distribution, the tolerance follows the results' size, which a scalar may change.
_RECIPE = Recipe("random values", "random", distribution=ORDINARY)
_GROWTH, _ALLOWANCE = 4, Cost(0.25, 1 << 26)  # A scalar may count iterations, or padding.


def scalar_limits(session: Session, tuned: Sequence[Case], fatal: Collection[str]) -> Limits:
    """Find the limits of the session's one record. `fatal` names trials that crashed or hung."""
    signature = session.operation.signature
    for case in smaller_cases(session, tuned, (256,)):
        if not (usual := _cost_of_passing(session, case, fatal)):
            continue
        emptied = {name: resized(case, {axis: 0}) for axis, name in enumerate(signature.sizes)}
        positive = tuple(
            name
            for name, each in emptied.items()
            if operands_of(session, each) and not _cost_of_passing(session, each, fatal)
        )
        ranges = {x.name: _range_of(session, case, x, usual, fatal) for x in signature.scalars}
        limited = {name: each for name, each in ranges.items() if each != Range(None, None)}
        return Limits({}, 0, limited, positive)
    return Limits({}, 0, {x.name: Range(x.default, x.default) for x in signature.scalars})


def _cost_of_passing(session: Session, case: Case, fatal: Collection[str]) -> Cost | None:
    if any(trial.startswith(f"{case},") for trial in fatal):
        return None
    outcome = probe(session, session.records, [Trial(case, _RECIPE, (AT_START,))])
    return outcome.cost if outcome.passed else None


def _range_of(
    session: Session, case: Case, scalar: Scalar, usual: Cost, fatal: Collection[str]
) -> Range:
    def attempt(value: float) -> tuple[bool, bool]:
        """Return whether the kernel passes with this value, and whether the trial was cheap."""
        changed = replace(case, scalars=((scalar.name, value),))
        if not (cost := _cost_of_passing(session, changed, fatal)):
            return False, False
        is_quick = cost.seconds <= _GROWTH * usual.seconds + _ALLOWANCE.seconds
        return True, is_quick and cost.bytes <= _GROWTH * usual.bytes + _ALLOWANCE.bytes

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
        # A C caller may pass more than a narrow integer holds, so its bounds are kept.
        return None if reached == furthest and not scalar.limits else reached

    span = Range(
        end(sorted((x for x in values if x < default), reverse=True), least),
        end(sorted(x for x in values if x > default), most),
    )
    # The stated values have passed their trials. A guessed group size may also be doubled.
    others = tried if not scalar.is_guessed else {*tried, 2 * default}
    outside = sorted(x for x in others if x not in span and least <= x <= most)
    return replace(span, others=tuple(x for x in outside if not scalar.is_guessed or attempt(x)[0]))
