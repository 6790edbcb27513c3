"""Spaces whose candidates the problems choose, by the family's estimate."""

import json

import pytest

from gemmery.archs import arch_named
from gemmery.errors import InputError
from gemmery.families import Families
from gemmery.sweep.expansion import expand
from gemmery.sweep.routes import route
from gemmery.sweep.sweeps import read_sweep
from support import ROOT

HOPPER = arch_named("sm_90a")
# The best tile is as wide as N, and the best split is K.
FAMILY = """
import math
from gemmery.authoring import GEMM, Family, Parameter

def estimate(point, options, sizes):
    if sizes["M"] > 1000:
        return math.inf
    if sizes["M"] == 999:
        return 0
    return sizes["M"] + abs(point["width"] - sizes["N"]) + abs(options["split_k"] - sizes["K"]) / 2

FAMILY = Family(
    GEMM, ("sm_90a",), (Parameter("width"),), lambda point: f"w{point['width']}",
    options=(Parameter("split_k", default=1), Parameter("order", default=1)), estimate=estimate,
)
"""
WIDTHS = {"family": "toy", "width": {"min": 1, "max": 200}, "shortlist": 2}


@pytest.fixture
def timed(tmp_path):
    """Map each problem to its candidates, as the width and the options."""
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/family.py").write_text(FAMILY)

    def candidates(problems, *spaces, **selection):
        document = {"dtype": "bf16", "layout": "rcr", "spaces": spaces}
        (tmp_path / "s.json").write_text(
            json.dumps(document | {"problems": problems} if problems else document)
        )
        sweep = read_sweep(tmp_path / "s.json", HOPPER, Families([tmp_path, ROOT / "kernels"]), {})
        kernels = expand([sweep], HOPPER, **selection).kernels.values()
        return {
            each.case.sizes: sorted(
                f"{kernel.point['width']} {options}".strip()
                for kernel in kernels
                for options in kernel.spellings(dict(each.problem.pins), each.case)
            )
            for each in route([sweep], {kernel.kind for kernel in kernels}).routes
        }

    return candidates


def test_each_problem_has_its_own_shortlist(timed):
    assert timed("100x50x1", WIDTHS) == {"100x50x1": ["49", "50"]}
    assert timed("100x7x1,100x50x1", WIDTHS) == {"100x7x1": ["6", "7"], "100x50x1": ["49", "50"]}


def test_a_kernel_far_behind_the_best_of_any_space_is_left_out(timed):
    assert timed("1x50x1", WIDTHS) == {"1x50x1": ["50"]}
    assert timed("100x50x1", WIDTHS, WIDTHS | {"width": 150}) == {"100x50x1": ["49", "50"]}


def test_a_kernel_keeps_its_two_best_settings_and_their_ties(timed):
    space = WIDTHS | {"shortlist": 1, "split_k": [1, 2, 4, 8], "order": [1, 2]}
    assert timed("100x50x7", space)["100x50x7"] == [
        "50 split_k=4", "50 split_k=4 order=2", "50 split_k=8", "50 split_k=8 order=2"
    ]  # fmt: skip
    assert timed([{"M": 100, "N": 50, "K": 7, "split_k": 3}], space)["100x50x7"] == [
        "50 split_k=3", "50 split_k=3 order=2"
    ]  # fmt: skip


def test_an_ordinary_space_still_runs_on_every_problem(timed):
    plain = {"family": "toy", "width": 50}
    assert timed("1x50x1,1x7x1", WIDTHS, plain) == {"1x50x1": ["50"], "1x7x1": ["50", "7"]}


def test_a_fallback_is_timed_where_it_is_close_or_else_closest(timed):
    fallbacks = {"family": "toy", "width": [55, 120], "fallback": True}
    assert timed("100x50x1,100x52x1,100x7x1", WIDTHS | {"shortlist": 1}, fallbacks) == {
        "100x50x1": ["50", "55"],
        "100x52x1": ["120", "52", "55"],
        "100x7x1": ["7"],
    }


def test_only_can_name_any_kernel_of_the_space(timed):
    assert timed("1x50x1", WIDTHS, only="*w3,*w1??") == {"1x50x1": ["100", "101", "3"]}


def test_max_kernels_leaves_every_problem_a_candidate(timed):
    assert list(timed("1x7x1,1x50x1,2x50x1", WIDTHS, most=1).values()) == [["50"]] * 3


def test_a_problem_that_all_decline_keeps_one_to_say_why(timed):
    assert timed("2000x50x1", WIDTHS) == {"2000x50x1": ["1"]}


@pytest.mark.parametrize(
    ("problems", "space", "message"),
    [
        ("", WIDTHS, "its kernels depend on its problems"),
        ("999x1x1", WIDTHS, "must return a time above 0"),
        ("1x1x1", WIDTHS | {"shortlist": 0}, "shortlist"),
        (
            "1x1x1",
            {"family": "tile", "tile_m": 64, "tile_n": 64, "tile_k": 32, "fallback": True},
            "tile has none",
        ),
    ],
)
def test_mistakes(timed, problems, space, message):
    with pytest.raises(InputError, match=message):
        timed(problems, space)


def shipped(problems):
    families = Families([ROOT / "kernels"])
    sweep = read_sweep(ROOT / "configs/bf16_rcr.yaml", HOPPER, families, {"problems": problems})
    kernels = expand([sweep], HOPPER).kernels.values()
    [first, *_] = route([sweep], {kernel.kind for kernel in kernels}).routes
    return {
        f"{kernel.name} {options}"
        for kernel in kernels
        for options in kernel.spellings({}, first.case)
        if options not in kernel.fallbacks
    }


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        ("1x1152x896", "_gemv_8x8"),
        ("192x6144x6144", "_64x144x"),  # 129 tiles for 132 SMs
        ("1576x768x3072", "_64x160x"),
        ("64x256x7168", "reduction=cluster"),
    ],
)
def test_the_shipped_sweep_fits_tiles_to_a_problem(problem, expected):
    alone = shipped(problem)
    assert any(expected in candidate for candidate in alone)
    assert len(alone) < 60
    assert shipped(f"{problem},8192x8192x8192") == alone
