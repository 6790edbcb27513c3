"""The search on made-up times, with no compiler and no device."""

import json
import math
import random
import statistics
import sys
from dataclasses import replace

import pytest

from gemmery.archs import arch_named
from gemmery.errors import InputError, NoKernels
from gemmery.families import Families
from gemmery.pipeline.settings import read_settings
from gemmery.search.budget import Budget
from gemmery.search.rounds import Rounds
from gemmery.search.space import Axis, Grid, Problem, SearchSpace
from gemmery.search.strategy import History
from gemmery.search.sweep_grids import SweepGrids
from gemmery.sweep.expansion import expand
from gemmery.sweep.sweeps import read_sweep
from support import ROOT, output_of, shared_file

HOPPER = arch_named("sm_90a")
FAMILIES = Families([ROOT / "kernels"])


class MadeUp:
    def __init__(self, time, problems, overlaps):
        self.time, self.problems, self.overlaps, self.events = time, problems, overlaps, []

    def compile(self, tries):
        self.events += [("compile", each.candidate.kernel) for each in tries]
        return lambda: None

    def groups(self):
        return ([problem] for problem in range(self.problems))

    def screen(self, tries, history):
        for each in tries:
            assert ("compile", each.candidate.kernel) in self.events
            assert each.candidate not in history.times[each.problem]
            self.events.append(("screen", each.candidate.kernel))
            time = self.time(each.candidate, each.problem)
            history.add(each, time, is_broken=time == math.inf)


def searched(
    time, budget, side=30, sizes=(1,), options=(), seed=0, overlaps=False, starts=(), estimate=None
):
    axes = [Axis(name, range(1, side + 1)) for name in "xyz"]
    grid, problems = Grid("", axes, str, options, str), [Problem("", (n,)) for n in sizes]
    space = SearchSpace([grid], problems, [grid.at(point, ()) for point in starts], estimate)
    history, evaluator = History(len(sizes)), MadeUp(time, len(sizes), overlaps)
    list(Rounds(space, evaluator, seed, budget).run(history))
    return history, evaluator.events


def bowl(candidate, problem):
    return 1 + math.dist(candidate.point, (5 + 18 * problem, 20, 11)) / 10


def test_each_problem_gets_its_own_kernel_and_options_within_the_budget():
    def time(candidate, problem):
        return bowl(candidate, problem) + abs(candidate.setting[0] - 2 - 3 * problem) / 4

    history, events = searched(time, 150, sizes=(8, 800), options=[Axis("split", range(1, 9), 1)])
    assert sum(kind == "compile" for kind, _ in events) == len(history.kernels) == 150
    for problem in (0, 1):
        [best] = history.leaders(problem, 1)
        # As many random kernels come this near the best in about one search of six.
        assert bowl(best, problem) < 1.2
        assert best.setting == (2 + 3 * problem,)


def test_a_seed_decides_the_search():
    first, again, other = (searched(bowl, 33, seed=seed)[1] for seed in (1, 1, 2))
    assert first == again != other


def test_it_learns_where_kernels_fail():
    history, _ = searched(lambda c, _: math.inf if c.point[0] < 20 else 1, 80)
    assert sum(kernel in history.broken for kernel in list(history.kernels)[32:]) < 48 / 5


def test_a_hopeless_kernel_gets_few_screens():
    def time(candidate, problem):
        return bowl(candidate, 0) * (1 if candidate.point[2] < 15 else 50)

    history, events = searched(time, 48, sizes=(1, 2, 3), options=[Axis("order", range(1, 5))])
    screens = {slow: [] for slow in (False, True)}
    for name, candidate in history.kernels.items():
        screens[candidate.point[2] >= 15].append(events.count(("screen", name)))
    assert sum(screens[True]) / len(screens[True]) < sum(screens[False]) / len(screens[False]) / 2


def test_the_starts_come_first_and_leave_room_for_others():
    starts = [(x, 0, 0) for x in range(20)]
    points = [each.point for each in searched(bowl, 32, starts=starts)[0].kernels.values()]
    assert sum(point in starts for point in points[:16]) == 12
    assert set(starts) < set(points)


def test_an_estimate_finds_what_is_jagged_and_screens_correct_it():
    def estimate(candidate, problem):
        x, y, _ = candidate.point
        return 1 + (x * 7 % 30 + y * 11 % 30) / 30

    def time(candidate, problem):  # in another unit, and the estimate knows nothing of z
        return 1000 * estimate(candidate, problem) * (1 + abs(candidate.point[2] - 11) / 20)

    guided, blind = (searched(time, 48, estimate=each)[0].times[0] for each in (estimate, None))
    assert min(guided.values()) <= 1050
    assert statistics.median(guided.values()) < 0.9 * statistics.median(blind.values())


@pytest.mark.parametrize(("overlaps", "compiled_first"), [(False, 16), (True, 32)])
def test_a_gpu_measures_one_round_while_the_next_compiles(overlaps, compiled_first):
    history, events = searched(bowl, 40, overlaps=overlaps)
    assert [kind for kind, _ in events].index("screen") == compiled_first
    assert len(history.kernels) == 40


@pytest.mark.parametrize("time", [bowl, lambda *_: math.inf])
def test_a_small_space_is_tried_whole(time):
    assert len(searched(time, math.inf, side=3)[0].kernels) == 27


def test_a_few_legal_points_among_a_billion_are_found():
    axes = [Axis(name, range(1000)) for name in "xyz"]

    def admits(start):
        return len(set(start)) < 2 and all(index < 3 for index in start)

    grid = Grid("", axes, lambda point: str(point) if admits(point) else None, admits=admits)
    assert {each.point for each in grid.sample(random.Random(0), 9)} == {(i,) * 3 for i in range(3)}


@pytest.mark.parametrize(
    ("text", "budget"),
    [("200", Budget(kernels=200)), ("1.5m", Budget(seconds=90)), ("1h30m", Budget(seconds=5400))],
)
def test_budgets(text, budget):
    assert read_settings({"budget": text}).budget == budget


@pytest.mark.parametrize("text", ["0", "0s", "-3", "1.5", "m", "10 m", "3d", "1e3", "²"])
def test_a_mistaken_budget_is_named(text):
    with pytest.raises(InputError, match=f"budget={text}: it must be a number of kernels"):
        read_settings({"budget": text})


def shipped(name):
    return [read_sweep(ROOT / f"configs/{name}.yaml", HOPPER, FAMILIES, {})]


def test_grids_hold_the_kernels_that_a_sweep_has():
    sweeps = shipped("batched")  # Its spaces have no shortlist, so the sweep takes them whole.
    grids, swept = SweepGrids(sweeps, HOPPER, "*"), expand(sweeps, HOPPER).kernels
    drawn = [each for grid in grids.grids for each in grid.sample(random.Random(0), 1000)]
    assert {each.kernel for each in drawn} == swept.keys()
    for each in drawn:
        assert grids.kernel(each).point == swept[each.kernel].point
        assert each.options in swept[each.kernel].option_sets
    with pytest.raises(NoKernels, match="only=nothing matches no kernel"):
        SweepGrids(sweeps, HOPPER, "nothing")


def test_starts_keep_their_kernels_and_the_options_that_the_space_has(tmp_path):
    space = {"family": "hopper", "tile_m": 128, "tile_n": 256, "cluster_m": 2, "order": [4, 8]}
    sweep = {"dtype": "fp16", "layout": "rcr", "spaces": [space]}
    (tmp_path / "s.json").write_text(json.dumps(sweep))
    grids = SweepGrids([read_sweep(tmp_path / "s.json", HOPPER, FAMILIES, {})], HOPPER, "*")
    [picked] = shipped("bf16_rcr")
    starts, lacking = grids.starts(picked, HOPPER)
    assert {each.options for each in starts} == {"order=4", "order=8"}
    assert {each.kernel for each in starts} == {"gemm_fp16_rcr_hopper_128x256x64_s4_c2x1_w2"}
    assert len(lacking) == len(expand([picked], HOPPER).kernels) - 1

    (tmp_path / "s.json").write_text(json.dumps(sweep | {"start_from": "lost.yaml"}))
    with pytest.raises(InputError, match="start_from: there is no file"):
        read_sweep(tmp_path / "s.json", HOPPER, FAMILIES, {})


def test_the_shipped_search_holds_the_picked_sweep():
    grids = SweepGrids(shipped("hopper_search"), HOPPER, "*")
    starts, _ = grids.starts(*shipped("bf16_rcr"), HOPPER)
    [searched], [swept] = shipped("hopper_search"), shipped("bf16_rcr")
    picked = expand([replace(swept, problems=searched.problems)], HOPPER).kernels.values()
    assert {(each.kernel, each.options) for each in starts} == {
        (kernel.name, options) for kernel in picked for options in kernel.option_sets
    }

    def fastest(m, n, k):
        sizes = {"M": m, "N": n, "K": k, "batch": 1}
        return min(starts, key=lambda each: grids.estimate(each, sizes, {}))

    assert "split_k" in fastest(256, 256, 65536).options
    assert "256x" in fastest(8192, 8192, 8192).kernel


@pytest.mark.exhaustive
def test_the_shipped_search_has_over_5000_kernels():
    assert len(expand(shipped("hopper_search"), HOPPER).kernels) > 5000


@pytest.mark.exhaustive
def test_the_recorded_spaces():
    names = ("gemm_rtx3090", "convolution_a100", "dedispersion_mi250x")
    script = ROOT / "benchmarks/search.py"
    outputs = (output_of(sys.executable, script, shared_file(f"search/{n}.csv.gz")) for n in names)
    assert sum(float(output.split()[-1]) for output in outputs) / 3 >= 0.99
