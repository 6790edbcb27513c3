"""The candidates that a search may try. Large spaces are sampled, and never listed whole."""

import functools
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from gemmery.contracts.parameters import Value

Indices = tuple[int, ...]  # an index into the values of each axis
_MOST_LISTED = 2000  # a grid is listed if it is this small, or if few points are legal
_MOST_DRAWS = 30_000
_FEWEST_HITS = 16
_NEAREST_VALUES = 16


@dataclass(frozen=True)
class Axis:
    name: str
    values: Sequence[Value]
    default: Value | None = None


@dataclass(frozen=True)
class Candidate:
    """A kernel with run-time options. Several points of a space may give the same candidate."""

    kernel: str
    options: str
    grid: "Grid" = field(compare=False, repr=False)
    point: Indices = field(compare=False)
    setting: Indices = field(compare=False)  # the indices of the options


@dataclass(frozen=True)
class Problem:
    kind: Hashable  # a problem is served by the grids of its kind
    sizes: tuple[int, ...] = ()


class Grid:
    """All the legal combinations of some parameters' and options' values."""

    def __init__(
        self,
        kind: Hashable,
        parameters: Sequence[Axis],
        name: Callable[[Indices], str | None],  # the point's kernel, or None if it is illegal
        options: Sequence[Axis] = (),
        spell: Callable[[Indices], str] = lambda setting: "",
        admits: Callable[[Indices], bool] = lambda start: True,  # whether a prefix can be legal
        family: str = "",
    ) -> None:
        self.kind, self.family, self.parameters, self.options = kind, family, parameters, options
        self.name, self.spell = functools.cache(name), functools.cache(spell)
        self._admits = admits
        self.size = math.prod(len(axis.values) for axis in parameters)

    def at(self, point: Indices, setting: Indices) -> Candidate | None:
        kernel = self.name(point)
        return Candidate(kernel, self.spell(setting), self, point, setting) if kernel else None

    def _draw(self, rng: random.Random, count: int) -> list[Indices]:
        points = (
            tuple(rng.randrange(len(axis.values)) for axis in self.parameters)
            for _ in range(_MOST_DRAWS)
        )
        return list(itertools.islice(filter(self.name, points), count))

    def _walk(self, start: Indices) -> Iterator[Indices]:
        if len(start) == len(self.parameters):
            if self.name(start):
                yield start
        elif self._admits(start):
            for index in range(len(self.parameters[len(start)].values)):
                yield from self._walk((*start, index))

    @functools.cached_property
    def _listed(self) -> list[Indices] | None:
        """The list of legal points, or None if there are enough to sample at random."""
        if self.size > _MOST_LISTED:
            hits = self._draw(random.Random(0), _FEWEST_HITS)
            if len(hits) == _FEWEST_HITS:
                return None
        return list(self._walk(()))

    def candidates(self) -> Iterator[Candidate]:
        for point in self._walk(()):
            for setting in itertools.product(*(range(len(a.values)) for a in self.options)):
                yield from filter(None, [self.at(point, setting)])

    def any_setting(self, rng: random.Random) -> Indices:
        """Draw options. Each keeps its default half of the time, as defaults are usually good."""
        return tuple(
            axis.values.index(axis.default)
            if axis.default in axis.values and rng.random() < 0.5
            else rng.randrange(len(axis.values))
            for axis in self.options
        )

    def sample(self, rng: random.Random, count: int) -> list[Candidate]:
        """Draw up to `count` candidates. The result is empty only if no point is legal."""
        if self._listed is None:
            points = self._draw(rng, count)
        else:
            points = rng.sample(self._listed, min(count, len(self._listed)))
        return [each for point in points if (each := self.at(point, self.any_setting(rng)))]


def _steps(axes: Sequence[Axis], indices: Indices) -> Iterator[Indices]:
    """Yield the nearby points that differ on one axis."""
    for place, (axis, index) in enumerate(zip(axes, indices, strict=True)):
        last = len(axis.values) - 1
        for other in range(max(index - _NEAREST_VALUES, 0), min(index + _NEAREST_VALUES, last) + 1):
            if other != index:
                yield (*indices[:place], other, *indices[place + 1 :])


def other_options(candidate: Candidate) -> list[Candidate]:
    """List the candidates with the same kernel and one option changed."""
    grid = candidate.grid
    found = (grid.at(candidate.point, each) for each in _steps(grid.options, candidate.setting))
    return [each for each in found if each]


def other_kernels(candidate: Candidate) -> list[Candidate]:
    """List the candidates with the same options and one parameter changed."""
    grid = candidate.grid
    found = (grid.at(each, candidate.setting) for each in _steps(grid.parameters, candidate.point))
    return [each for each in found if each]


def along_one_axis(
    candidate: Candidate, rng: random.Random, taken: Container[str]
) -> list[Candidate]:
    """List the untaken kernels that differ from a candidate in one randomly chosen parameter."""
    by_axis: dict[int, list[Candidate]] = defaultdict(list)
    for other in other_kernels(candidate):
        if other.kernel not in taken:
            differs = [a != b for a, b in zip(other.point, candidate.point, strict=True)]
            by_axis[differs.index(True)].append(other)
    return rng.choice(list(by_axis.values())) if by_axis else []


def mutations(candidate: Candidate, rng: random.Random, count: int) -> list[Candidate]:
    """Change two or three values at once, since rules and speed both couple parameters."""
    grid, found = candidate.grid, []
    lengths = [len(axis.values) for axis in (*grid.parameters, *grid.options)]
    free, split = [place for place, n in enumerate(lengths) if n > 1], len(grid.parameters)
    for _ in range(count):
        indices = [*candidate.point, *candidate.setting]
        for place in rng.sample(free, min(rng.choice((2, 3)), len(free))):
            indices[place] = (indices[place] + rng.randrange(1, lengths[place])) % lengths[place]
        found.append(grid.at(tuple(indices[:split]), tuple(indices[split:])))
    return [each for each in found if each]


@dataclass(frozen=True)
class SearchSpace:
    grids: Sequence[Grid]
    problems: Sequence[Problem]
    starts: Sequence[Candidate] = ()  # known good candidates, which are tried first
    # A rough time on the problem with that index, or infinity if the kernel would decline it.
    estimate: Callable[[Candidate, int], float] | None = None

    def sample(self, kind: Hashable, rng: random.Random, count: int) -> list[Candidate]:
        """Sample each grid equally, so that a large grid does not hide a small one."""
        grids = [grid for grid in self.grids if grid.kind == kind]
        found = [each for grid in grids for each in grid.sample(rng, -(-count // len(grids)))]
        rng.shuffle(found)
        return found
