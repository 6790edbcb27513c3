"""Seeded shapes, strides, offsets and scalars for a plain GEMM, beyond the product's own trials."""

import random
from dataclasses import replace

from gemmery.bench.verification.guarded import Placement
from gemmery.bench.verification.session import Record, Session
from gemmery.bench.verification.trials import INTEGERS, Trial
from gemmery.operations.gemm import GEMM

SIDES = (1, 2, 7, 8, 16, 63, 64, 65, 103, 128, 200, 257, 264, 520)
SCALARS = [(1, 0), (1, 0), (1, 1), (-0.5, 0), (-0.5, 2), (2, -0.5), (0, 2)]


def trial(dtype, layout, shape, alpha=1, beta=0, **placement):
    case = GEMM.signature.case(dtype, layout, *shape)
    scalars = (("alpha", alpha), ("beta", beta))
    return Trial(replace(case, scalars=scalars), INTEGERS, (Placement(**placement),))


def random_trials(dtype, layout, count, seed=0):
    """By turns: all aligned, as the fast paths want; and anything at all."""
    trials = [trial(dtype, layout, shape, beta=2) for shape in ((0, 8, 8), (8, 0, 8), (9, 8, 0))]
    pick = random.Random(seed).choice
    for index in range(count):
        aligned = index % 2 == 0
        sides = [side for side in SIDES if side % 8 == 0 or not aligned]
        slack = (0, 8, 24) if aligned else (0, 0, 1, 3, 8)
        shape = pick(sides), pick(sides), pick([*sides, 1096])
        gaps, offsets = (tuple(pick(slack) for _ in "ABC") for _ in range(2))
        placement = {"at_end": pick((False, True)), "gaps": gaps, "offsets": offsets}
        trials.append(trial(dtype, layout, shape, *pick(SCALARS), **placement))
    return trials


def passed(device, binary, trials, *option_sets):
    """The record of each set of options."""
    records = [Record(binary, options) for options in option_sets or [""]]
    Session(device, GEMM, records).run(trials)
    assert [record.fault for record in records] == [""] * len(records)
    return records
