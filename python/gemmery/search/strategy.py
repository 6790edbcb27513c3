"""Chooses what to try next, as a pure function of the space, the history and the seed."""

import functools
import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gemmery.search.gaussian_process import by_expected_improvement
from gemmery.search.space import (
    Candidate,
    SearchSpace,
    along_one_axis,
    mutations,
    other_kernels,
    other_options,
)
from gemmery.search.surrogate import FEWEST_TO_LEARN_FROM, Features, Surrogate

_SAMPLED = 1500  # random candidates that the model ranks in a round
_PARENTS = 4
_MUTATIONS = 100
_CLIMBERS, _CLIMBING_STEPS = 8, 3
_FULL_EFFORT_PROBLEMS, _LEAST_EFFORT = 4, 0.25
_COMMITTEE_TREES = 4  # the trees that make one pick; few, so that picks vary
_LEAST_SCORE = 0.1  # under half of the best speed, or under 80% where there is an estimate
_WORTH_REFINING = 1.2  # the largest factor by which a new option may raise the estimate
_SETTINGS_OF_A_KERNEL = 2  # in one batch, on one problem


@dataclass(frozen=True)
class Try:
    candidate: Candidate
    problem: int


class History:
    def __init__(self, problems: int) -> None:
        self.times: list[dict[Candidate, float]] = [{} for _ in range(problems)]
        self.kernels: dict[str, Candidate] = {}  # each with its first candidate
        self.broken: set[str] = set()

    @property
    def screens(self) -> int:
        return sum(map(len, self.times))

    def add(self, tried: Try, time: float, is_broken: bool = False) -> None:
        """Add a time, infinite after a failure or refusal. A broken kernel is not retried."""
        self.times[tried.problem][tried.candidate] = time
        self.kernels.setdefault(tried.candidate.kernel, tried.candidate)
        if is_broken:
            self.broken.add(tried.candidate.kernel)

    def usable_times(self, problem: int) -> dict[Candidate, float]:
        """A kernel that is wrong on one problem wins none, however fast it was on the others."""
        times = self.times[problem]
        return {each: math.inf if each.kernel in self.broken else times[each] for each in times}

    def leaders(self, problem: int, count: int) -> list[Candidate]:
        """List the best candidate of each of the `count` fastest kernels."""
        times, best = self.times[problem], dict[str, Candidate]()
        for candidate in sorted(times, key=times.__getitem__):
            if times[candidate] < math.inf and candidate.kernel not in self.broken:
                best.setdefault(candidate.kernel, candidate)
        return list(best.values())[:count]


def refinements(
    space: SearchSpace, history: History, problem: int, count: int, seed: int
) -> list[Try]:
    """Pick leaders with one option changed, which needs no compiler and no surrogate model."""
    times = history.times[problem]
    rng = random.Random(f"{seed} {problem} {len(times)}")
    found: list[Candidate] = []
    for leader in history.leaders(problem, _PARENTS):
        untried = [each for each in dict.fromkeys(other_options(leader)) if each not in times]
        if space.estimate:
            most = _WORTH_REFINING * space.estimate(leader, problem)
            untried = [each for each in untried if space.estimate(each, problem) <= most]
        found += rng.sample(untried, len(untried))
    return [Try(candidate, problem) for candidate in found[:count]]


class Strategy:
    """One round's choices."""

    def __init__(self, space: SearchSpace, history: History, seed: int) -> None:
        self._space, self._history = space, history
        self._rng = random.Random(f"{seed} {history.screens}")
        self._parents = functools.cache(lambda problem: history.leaders(problem, _PARENTS))
        self._fitted: tuple[int, Surrogate] | None = None  # with the number of screens it saw
        # The device idles while the strategy runs, so many problems get less effort each.
        self._effort = min(1, max(_FULL_EFFORT_PROBLEMS / len(space.problems), _LEAST_EFFORT))

    def _surrogate(self) -> Surrogate:
        """Return the model, refitting it within a round only if the screens have doubled."""
        history = self._history
        if self._fitted is None or history.screens > 2 * self._fitted[0]:
            usable = [history.usable_times(problem) for problem in range(len(history.times))]
            self._fitted = history.screens, Surrogate(self._space, usable, self._rng)
        return self._fitted[1]

    def _ranked(
        self, pool: Iterable[Candidate], problem: int, least_score: float = 0
    ) -> Iterator[Candidate]:
        """Rank by Thompson sampling: each pick is the best by a new random subset of the trees."""
        candidates = list(dict.fromkeys(pool))
        is_blind = self._history.screens < FEWEST_TO_LEARN_FROM and not self._space.estimate
        if not candidates or is_blind:
            yield from candidates
            return
        predictions = self._surrogate().predictions(candidates, problem)
        left = np.ones(len(candidates), bool)
        if least_score:
            left = np.sort(predictions, axis=0)[-len(predictions) // 4] >= least_score
        while left.any():
            committee = self._rng.sample(range(len(predictions)), _COMMITTEE_TREES)
            pick = int(np.where(left, predictions[committee].sum(axis=0), -1).argmax())
            left[pick] = False
            yield candidates[pick]

    def _climbed(
        self,
        pool: Iterable[Candidate],
        problem: int,
        neighbours: Callable[[Candidate], list[Candidate]],
    ) -> list[Candidate]:
        """Hill-climb from the most promising candidates. This needs the families' estimates."""
        if self._space.estimate is None:
            return []
        count = round(_CLIMBERS * self._effort)
        climbers = list(itertools.islice(self._ranked(pool, problem), count))
        for _ in range(_CLIMBING_STEPS if climbers else 0):
            choices = [[each, *neighbours(each)] for each in dict.fromkeys(climbers)]
            predictions = self._surrogate().predictions(list(itertools.chain(*choices)), problem)
            scores = iter(predictions.mean(axis=0))
            climbers = [max(its, key=lambda _: next(scores)) for its in choices]
        return climbers

    def _problems_by_turns(self) -> list[int]:
        """List the problems in a random order that alternates between their kinds."""
        problems = self._space.problems
        by_kind: dict[Hashable, list[int]] = defaultdict(list)
        for problem in self._rng.sample(range(len(problems)), len(problems)):
            by_kind[problems[problem].kind].append(problem)
        tried = Counter(each.grid.kind for each in self._history.kernels.values())
        rows = itertools.zip_longest(*(by_kind[k] for k in sorted(by_kind, key=tried.__getitem__)))
        return [problem for row in rows for problem in row if problem is not None]

    def new_kernels(self, count: int, pending: Collection[Try] = ()) -> list[Try]:
        """Choose kernels to compile, each with the problem that it is meant for.

        `pending` holds the tries that have been chosen but not yet screened.
        """
        space, rng = self._space, self._rng
        taken = {*self._history.kernels, *(each.candidate.kernel for each in pending)}
        sampled = functools.cache(lambda kind: space.sample(kind, rng, _SAMPLED + len(taken)))
        mutated = round(_MUTATIONS * self._effort)

        def anywhere(problem: int) -> list[Candidate]:
            pool = list(sampled(space.problems[problem].kind))
            if len(pool) > (share := round(_SAMPLED * self._effort) + len(taken)):
                pool = rng.sample(pool, share)
            pool += self._climbed(pool, problem, lambda c: other_kernels(c) + other_options(c))
            for parent in self._parents(problem):
                pool += other_kernels(parent) + mutations(parent, rng, mutated)
            return pool

        def nearby(problem: int) -> list[Candidate]:
            """List the leader's neighbours, since an estimate may be wrong about a parameter."""
            leaders = self._parents(problem)[:1] if space.estimate else []
            return [each for leader in leaders for each in along_one_axis(leader, rng, taken)]

        def picks(pool_for: Callable[[int], list[Candidate]], problem: int) -> Iterator[Try]:
            pool = [each for each in dict.fromkeys(pool_for(problem)) if each.kernel not in taken]
            times = self._history.usable_times(problem)
            if space.estimate or len(times) < FEWEST_TO_LEARN_FROM or not pool:
                ranked = self._ranked(pool, problem)
            else:
                awaited = [each.candidate for each in pending if each.problem == problem]
                ranked = by_expected_improvement(Features(space), times, awaited, pool, rng)
            for candidate in ranked:
                if candidate.kernel not in taken:
                    taken.add(candidate.kernel)
                    yield Try(candidate, problem)

        chosen: list[Try] = []
        # The starts get at most three quarters of a round, so even a small budget looks further.
        shares = (self._starts, count - count // 4), (nearby, count // 3), (anywhere, count)
        for pool_for, most in shares:
            turns = [picks(pool_for, problem) for problem in self._problems_by_turns()]
            while turns and len(chosen) < most:
                if pick := next(turn := turns.pop(0), None):
                    chosen.append(pick)
                    turns.append(turn)
        return chosen

    def _starts(self, problem: int) -> list[Candidate]:
        kind = self._space.problems[problem].kind
        return [each for each in self._space.starts if each.grid.kind == kind]

    def screens(self, fresh: Sequence[Try], problem: int, count: int) -> list[Try]:
        """Choose a problem's screens: its fresh kernels, the starts, then the most promising.

        A candidate is left out if few trees give it a good score.
        """
        history, kind = self._history, self._space.problems[problem].kind
        chosen = [each.candidate for each in fresh if each.problem == problem]
        usable = {*history.kernels, *(each.candidate.kernel for each in fresh)} - history.broken
        times = history.times[problem]
        can_predict = self._space.estimate or len(times) >= FEWEST_TO_LEARN_FROM

        def choose(pool: Iterable[Candidate], most: int, settings_of_a_kernel: int) -> None:
            done = {*times, *chosen}
            pool = (each for each in pool if each.kernel in usable and each not in done)
            settings: Counter[str] = Counter()
            for candidate in self._ranked(pool, problem, _LEAST_SCORE if can_predict else 0):
                if len(chosen) >= most:
                    break
                settings[candidate.kernel] += 1
                if settings[candidate.kernel] <= settings_of_a_kernel:
                    chosen.append(candidate)

        choose(self._starts(problem), len(chosen) + count // 2, count)
        pool = [c for c in self._compiled_candidates(fresh, problem) if c.grid.kind == kind]
        pool += self._climbed(pool, problem, other_options)
        choose(pool, count, _SETTINGS_OF_A_KERNEL if can_predict else 1)
        return [Try(candidate, problem) for candidate in chosen]

    def _compiled_candidates(self, fresh: Sequence[Try], problem: int) -> Iterator[Candidate]:
        """Yield other problems' leaders, and compiled kernels with leading or random options."""
        rng, problems = self._rng, range(len(self._space.problems))
        kernels = [each.candidate for each in fresh]
        known = list(self._history.kernels.values())
        kernels += rng.sample(known, min(len(known), round(_SAMPLED * self._effort / 3)))
        yield from kernels
        for other in rng.sample(problems, min(len(problems), _SAMPLED // 20)):
            yield from self._parents(other)
        parents = self._parents(problem)
        for kernel in kernels:
            grid = kernel.grid
            settings = [each.setting for each in parents[:2] if each.grid.options == grid.options]
            for setting in (*settings, grid.any_setting(rng)):
                yield Candidate(kernel.kernel, grid.spell(setting), grid, kernel.point, setting)
