"""Alarms, on simulated runs with an H100's kind of noise."""

import math
import random

import pytest

from gemmery.compare.noise import robust_deviation, student_quantile
from gemmery.compare.timings import Problem, Timing
from gemmery.compare.verdicts import compare


def simulated(seed, kernels=49, problems=38, slowdown=lambda kernel, problem: 1, rough=1):
    """The run drifts, each problem drifts, some rows are wild, and `spread` tells of none of it."""
    chance, timings = random.Random(seed), []
    drift = chance.uniform(-0.0075, 0.0075)
    for p in range(problems):
        problem = Problem("gemm", "bf16", "rcr", f"{p}x8x8", str(p))
        level = drift + chance.gauss(0, 0.004 * rough)
        rows = []
        for k in range(kernels):
            for options in ("", "pdl=1"):
                time = (1 + (7 * k + 11 * p) % 49 / 30) * slowdown(k, p) * math.exp(level)
                width = 0.08 if chance.random() < 0.02 else 0.007 * rough
                screen, final = (time * chance.lognormvariate(0, w) for w in (width, 0.003 * rough))
                rows.append((screen, final, f"k{k}", options))
        for rank, (screen, final, *candidate) in enumerate(sorted(rows)):
            times = screen, final if rank < 6 else None
            timings.append(Timing(*candidate, problem, "ok", "", *times, 0.002, False, "H100", ""))
    return timings


def slower(before, after, threshold=3):
    comparison = compare(before, after, "", threshold)
    return {k.kernel for k in comparison.kernels if k.verdict == "slower"}, comparison


@pytest.mark.parametrize(("kernels", "problems"), [(49, 38), (10, 12), (200, 1), (30, 3), (1, 12)])
def test_the_same_code_raises_no_alarm(kernels, problems):
    runs = [simulated(seed, kernels, problems) for seed in range(4)]
    for before, after in zip(runs, runs[1:] + runs[:1], strict=True):
        assert compare(before, after, "", 3).passed


def test_the_simulation_would_fool_a_comparison_of_single_rows():
    before, after = ({row[:3]: row.screen_ms for row in simulated(seed)} for seed in (0, 1))
    assert sum(after[key] > 1.1 * before[key] for key in before) > 10


@pytest.mark.parametrize("seed", [1, 2])
def test_five_percent_is_caught_in_one_kernel_and_in_all(seed):
    before = simulated(0)
    one = simulated(seed, slowdown=lambda k, p: 1.05 if k == 20 else 1)
    names, comparison = slower(before, one)
    assert (names, comparison.regressed) == ({"k20"}, True)
    names, comparison = slower(before, simulated(seed, slowdown=lambda k, p: 1.05))
    assert (len(names), comparison.overall) == (49, "slower")


def test_a_slowdown_on_half_of_the_problems_is_not_taken_for_noise():
    after = simulated(1, 10, slowdown=lambda k, p: 1.15 if p % 2 else 1)
    names, comparison = slower(simulated(0, 10), after)
    assert len(names) == 10
    assert [w.verdict == "slower" for w in comparison.winners] == [False, True] * 19


def test_a_change_must_pass_both_the_threshold_and_the_noise():
    def verdicts(threshold, rough):
        runs = simulated(0, 5, 12, rough=rough), simulated(1, 5, 12, lambda k, p: 1.1, rough)
        return {kernel.verdict for kernel in compare(*runs, "", threshold).kernels}

    assert verdicts(threshold=3, rough=1) == {"slower"}
    assert verdicts(threshold=15, rough=1) == {"unchanged"}
    assert verdicts(threshold=3, rough=12) == {"within noise"}


def test_a_wide_spread_counts_as_noise(made_up):
    def passes(spread):
        runs = ([made_up.row("k", 0, ms, spread=spread)] for ms in (1, 1.2))
        return made_up.compare(*runs).passed

    assert (passes(0.001), passes(0.05)) == (False, True)


def test_a_winner_is_slower_only_if_the_screen_agrees(made_up):
    def verdict(screen):
        before = [made_up.row("k", p, 1, final_ms=1) for p in range(12)]
        after = [before[0] | {"latency_ms": screen, "final_ms": 1.3}, *before[1:]]
        return made_up.compare(before, after).winners[0].verdict

    assert (verdict(screen=1.28), verdict(screen=1)) == ("slower", "within noise")


def test_more_verdicts_widen_the_noise(made_up):
    def noise(kernels):
        rows = [made_up.row(f"k{k}", p, 1) for k in range(kernels) for p in range(4)]
        return made_up.compare(rows, rows).kernels[0].estimate.noise

    assert noise(1) < noise(10) < noise(100)


def test_the_statistics_against_known_values():
    for tail, freedom, tabled in ((0.005, 3, 5.841), (0.0005, 10, 4.587), (0.0005, 40, 3.551)):
        assert student_quantile(tail, freedom) == pytest.approx(tabled, abs=0.001)
    chance = random.Random(0)
    values = [chance.gauss(5, 2) for _ in range(5000)]
    assert robust_deviation([*values, 1e6, -1e6]) == pytest.approx(2, rel=0.05)
