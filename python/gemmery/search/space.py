"""The candidates that a search may try. They are drawn one by one, and never all listed."""

import functools
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from gemmery.contracts.parameters import Value

Indices = tuple[int, ...]  # one for each axis, into its values
_MOST_LISTED = 2000  # a grid with no more points than this is listed, as is a nearly empty one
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
    """A kernel with run-time options. Several places in a space may give the same one."""

    kernel: str
    options: str
    grid: "Grid" = field(compare=False, repr=False)
    point: Indices = field(compare=False)
    setting: Indices = field(compare=False)  # of the options


@dataclass(frozen=True)
class Problem:
    kind: Hashable  # it is served by the grids of the same kind
    sizes: tuple[int, ...] = ()


class Grid:
    """Every combination of some parameters' and options' values, less those that are illegal."""

    def __init__(
        self,
        kind: Hashable,
        parameters: Sequence[Axis],
        name: Callable[[Indices], str | None],  # the point's kernel, or None if it is illegal
        options: Sequence[Axis] = (),
        spell: Callable[[Indices], str] = lambda setting: "",
        admits: Callable[[Indices], bool] = lambda start: True,  # whether a point may start so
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
        """The legal points, where drawing at random could miss some."""
        if self.size > _MOST_LISTED:
            hits = self._draw(random.Random(0), _FEWEST_HITS)
            if len(hits) == _FEWEST_HITS:
                return None
        return list(self._walk(()))

    def candidates(self) -> Iterator[Candidate]:
        """All of them."""
        for point in self._walk(()):
            for setting in itertools.product(*(range(len(a.values)) for a in self.options)):
                yield from filter(None, [self.at(point, setting)])

    def any_setting(self, rng: random.Random) -> Indices:
        """An option keeps its default half of the time, as defaults are chosen to be good."""
        return tuple(
            axis.values.index(axis.default)
            if axis.default in axis.values and rng.random() < 0.5
            else rng.randrange(len(axis.values))
            for axis in self.options
        )

    def sample(self, rng: random.Random, count: int) -> list[Candidate]:
        """At most that many, and none only if no point is legal."""
        if self._listed is None:
            points = self._draw(rng, count)
        else:
            points = rng.sample(self._listed, min(count, len(self._listed)))
        return [each for point in points if (each := self.at(point, self.any_setting(rng)))]


def _steps(axes: Sequence[Axis], indices: Indices) -> Iterator[Indices]:
    """Those that differ on one axis."""
    for place, (axis, index) in enumerate(zip(axes, indices, strict=True)):
        last = len(axis.values) - 1
        for other in range(max(index - _NEAREST_VALUES, 0), min(index + _NEAREST_VALUES, last) + 1):
            if other != index:
                yield (*indices[:place], other, *indices[place + 1 :])


def other_options(candidate: Candidate) -> list[Candidate]:
    """The same kernel, with one option changed."""
    grid = candidate.grid
    found = (grid.at(candidate.point, each) for each in _steps(grid.options, candidate.setting))
    return [each for each in found if each]


def other_kernels(candidate: Candidate) -> list[Candidate]:
    """The same options, with one parameter changed."""
    grid = candidate.grid
    found = (grid.at(each, candidate.setting) for each in _steps(grid.parameters, candidate.point))
    return [each for each in found if each]


def along_one_axis(
    candidate: Candidate, rng: random.Random, taken: Container[str]
) -> list[Candidate]:
    """The kernels not yet taken that differ from it in one parameter, which is drawn at random."""
    by_axis: dict[int, list[Candidate]] = defaultdict(list)
    for other in other_kernels(candidate):
        if other.kernel not in taken:
            differs = [a != b for a, b in zip(other.point, candidate.point, strict=True)]
            by_axis[differs.index(True)].append(other)
    return rng.choice(list(by_axis.values())) if by_axis else []


def mutations(candidate: Candidate, rng: random.Random, count: int) -> list[Candidate]:
    """With two or three values changed, since rules and speed both tie parameters together."""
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
    starts: Sequence[Candidate] = ()  # those that are known to be good, and are tried first
    # A rough time on the problem with that index, which is infinite if it would be declined.
    estimate: Callable[[Candidate, int], float] | None = None

    def sample(self, kind: Hashable, rng: random.Random, count: int) -> list[Candidate]:
        """Each grid gets an equal share, so that a large one does not hide a small one."""
        grids = [grid for grid in self.grids if grid.kind == kind]
        found = [each for grid in grids for each in grid.sample(rng, -(-count // len(grids)))]
        rng.shuffle(found)
        return found
