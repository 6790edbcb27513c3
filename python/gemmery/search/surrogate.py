"""A surrogate model of a candidate's speed on a problem, fitted to the screens so far."""

import itertools
import math
import random
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.contracts.parameters import Value
from gemmery.search.space import Axis, Candidate, Grid, SearchSpace

Table = NDArray[np.float32]
Times = Mapping[Candidate, float]  # on one problem; infinite where it failed or declined
FEWEST_TO_LEARN_FROM = 8
_TREES = 32
_MOST_ROWS = 12_000
_MOST_FACTORS = 8
_LARGEST_ERROR = math.log(2)  # the cap on an estimate's log error
_PRIOR_ERROR = 0.05  # the log error assumed before any is measured
_STEEPNESS = 10  # with an estimate, the score is the relative speed to this power


def scores(times: Sequence[float]) -> NDArray[np.float64]:
    """Score times from 0 for a failure to 1 for the best.

    Half of a score comes from the speed, and half from the rank, which separates close leaders.
    """
    speeds = 1 / np.asarray(times)
    if not speeds.any():
        return np.zeros(len(times))
    ranks = np.searchsorted(np.sort(speeds), speeds, side="right") / len(speeds)
    return np.where(speeds > 0, ((speeds / speeds.max()) ** 2 + ranks**4) / 2, 0)


def _is_amount(axis: Axis) -> bool:
    return isinstance(axis.values, range) or not any(isinstance(v, str) for v in axis.values)


def _scaled(value: Value) -> float:
    """Take a signed logarithm that also accepts 0, since sizes matter by their ratios."""
    return math.copysign(math.log2(2 * abs(int(value))), int(value)) if value else 0


class Features:
    """Encodes parameters, one-hot words, pairwise products and problem sizes as columns."""

    def __init__(self, space: SearchSpace) -> None:
        columns: dict[tuple[str, str], int] = {}
        factors: dict[int, None] = {}
        for grid in space.grids:
            columns.setdefault(("family", grid.family), len(columns))
            for axis in (*grid.parameters, *grid.options):
                column = columns.setdefault((axis.name, ""), len(columns))
                if not _is_amount(axis):
                    for word in (v for v in axis.values if isinstance(v, str)):
                        columns.setdefault((axis.name, word), len(columns))
                elif axis in grid.parameters and len(axis.values) > 1 and axis.values[0] != 0:
                    factors[column] = None
        self._columns = columns
        pairs = itertools.combinations(list(factors)[:_MOST_FACTORS], 2)
        self._pairs = np.array(list(pairs), dtype=int).reshape(-1, 2)
        kinds = {kind: n for n, kind in enumerate(dict.fromkeys(p.kind for p in space.problems))}
        self._problems = np.zeros(
            (len(space.problems), 2 + max(len(p.sizes) for p in space.problems)), np.float32
        )
        for row, problem in zip(self._problems, space.problems, strict=True):
            sizes = [_scaled(size) for size in problem.sizes]
            row[: 2 + len(sizes)] = kinds[problem.kind], sum(sizes), *sizes

    def of_values(self, candidates: Sequence[Candidate]) -> Table:
        table = np.zeros((len(candidates), len(self._columns)), np.float32)
        rows_of: dict[Grid, list[int]] = defaultdict(list)
        for row, candidate in enumerate(candidates):
            rows_of[candidate.grid].append(row)
        for grid, its in rows_of.items():
            rows = np.array(its)
            indices = np.array([candidates[r].point + candidates[r].setting for r in its])
            table[rows, self._columns["family", grid.family]] = 1
            for axis, column in zip((*grid.parameters, *grid.options), indices.T, strict=True):
                for index in np.unique(column):
                    value = axis.values[int(index)]
                    word, amount = (value, 1.0) if isinstance(value, str) else ("", _scaled(value))
                    table[rows[column == index], self._columns[axis.name, word]] = amount
        return table

    def of(self, candidates: Sequence[Candidate], problem: int) -> Table:
        table = self.of_values(candidates)
        products = table[:, self._pairs].sum(axis=2)
        return np.hstack([table, products, np.tile(self._problems[problem], (len(table), 1))])


class Surrogate:
    """One random forest for all the problems, so that similar problems inform each other.

    The forest predicts scores. Where the families estimate their times, it predicts the estimates'
    error instead, because an estimate knows how tiles divide a problem and a forest cannot.
    """

    def __init__(self, space: SearchSpace, history: Sequence[Times], rng: random.Random) -> None:
        self._features, self._estimate = Features(space), space.estimate
        self._noise = np.random.default_rng(rng.getrandbits(32))
        self._best: dict[int, float] = {}  # each problem's best time, in the estimate's unit
        self._trees: list[Any] = []
        seen = [(problem, times) for problem, times in enumerate(history) if times]
        if sum(len(times) for _, times in seen) < FEWEST_TO_LEARN_FROM:
            return
        from sklearn.ensemble import ExtraTreesRegressor  # it takes a second to import

        table = np.vstack([self._features.of(list(times), problem) for problem, times in seen])
        targets = np.concatenate([self._targets(problem, times) for problem, times in seen])
        rows = rng.sample(range(len(table)), min(len(table), _MOST_ROWS))
        forest = ExtraTreesRegressor(_TREES, max_features=0.4, random_state=rng.getrandbits(32))
        self._trees = forest.fit(table[rows], targets[rows]).estimators_

    def _estimates(self, candidates: Iterable[Candidate], problem: int) -> NDArray[np.float64]:
        assert self._estimate is not None
        return np.array([self._estimate(candidate, problem) for candidate in candidates], float)

    def _targets(self, problem: int, times: Times) -> NDArray[np.float64]:
        if self._estimate is None:
            return scores(list(times.values()))
        measured, estimates = np.array(list(times.values())), self._estimates(times, problem)
        known = np.isfinite(measured) & np.isfinite(estimates)
        errors = np.where(np.isfinite(estimates), _LARGEST_ERROR, 0.0)  # a failure counts as slow
        if known.any():
            factors = measured[known] / estimates[known]
            usual = np.median(factors)
            errors[known] = np.log(factors / usual).clip(-_LARGEST_ERROR, _LARGEST_ERROR)
            self._best[problem] = measured.min() / usual
        return errors

    def predictions(self, candidates: Sequence[Candidate], problem: int) -> NDArray[np.float64]:
        """Return each tree's score for each candidate. Trees disagree where data is thin."""
        if self._trees:
            table = self._features.of(candidates, problem)
            guesses = np.array([tree.predict(table, check_input=False) for tree in self._trees])
        else:
            guesses = self._noise.normal(0, _PRIOR_ERROR, (_TREES, len(candidates)))
        if self._estimate is None:
            return guesses
        estimates = self._estimates(candidates, problem)
        best = self._best.get(problem, min(estimates.min(), sys.float_info.max))
        return np.asarray((best / (estimates * np.exp(guesses))) ** _STEEPNESS)
