"""Two builds' winners, timed by turns."""

import random
import shutil

import pytest

from gemmery.compare.turns import STOPPING_ROUNDS, PairedSeries, Series
from gemmery.compare.verdicts import Verdict, verdict_for
from gemmery.results.files import RESULT_COLUMNS, to_csv
from support import faulty


def verdict_of(slowdown, generator):
    """On a machine whose speed halves and doubles between rounds, and jitters within them."""
    before, after = [], []
    for done in range(1, STOPPING_ROUNDS[-1] + 1):
        machine = 2 ** generator.uniform(-1, 1)
        before.append(machine * generator.lognormvariate(0, 0.04))
        after.append(machine * generator.lognormvariate(0, 0.04) * slowdown)
        race = PairedSeries(Series("k", "", before), Series("k", "", after))
        if done in STOPPING_ROUNDS and race.is_decided(1, 3):
            break
    return verdict_for(race.estimate(1), 3)


@pytest.mark.parametrize(("slowdown", "least", "most"), [(1, 0, 5), (1.15, 490, 500)])
def test_alarms_on_a_noisy_machine(slowdown, least, most):
    generator = random.Random(0)
    alarms = sum(verdict_of(slowdown, generator) == Verdict.SLOWER for _ in range(500))
    assert least <= alarms <= most


@pytest.mark.exhaustive
def test_only_the_code_can_alarm(project):
    project.write_sweep(faulty())
    project.scons("bench", "build=base")
    own = project.scons("compare", "build=base", "against=base", succeeds=False)
    assert "this run replaces the libraries" in own.stderr

    # As if the machine had been a thousand times faster then.
    results = project.folder / "base/cpu/s/results.csv"
    times = ("latency_ms", "final_ms")
    rows = [r | {t: float(r[t]) / 1000 for t in times} for r in project.rows(results)]
    results.write_text(to_csv(RESULT_COLUMNS, rows))
    assert "timed by turns" in project.scons("compare", "against=base").stdout
    assert "No regression" in project.path("s/compare.md").read_text()

    project.edit("kernels/faulty/kernel.hpp.j2", 'fault == "slow"', "true")
    project.edit("kernels/faulty/kernel.hpp.j2", "usleep(100000)", "usleep(20000)")
    run = project.scons("compare", "against=base/cpu/s", succeeds=False)
    assert "Winners: 1 slower" in run.stdout
    assert "there is a regression against base" in run.stderr

    shutil.rmtree(project.folder / "base/cpu/kernels")
    run = project.scons("compare", "against=base", succeeds=False)
    assert "lacks the gemm_bf16_rcr_faulty_none_1.so" in run.stderr
