"""Presents a sweep's spaces as grids, whose kernels are resolved only when a search needs them."""

import functools
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from gemmery.archs import Arch
from gemmery.contracts.parameters import Parameter
from gemmery.errors import InputError, NoKernels
from gemmery.families import Options
from gemmery.search.space import Axis, Candidate, Grid, Indices
from gemmery.sweep.expansion import (
    Expansion,
    Kernel,
    expand,
    first_rejection,
    kernel_name,
    require_same_kernel,
    rules_by_depth,
)
from gemmery.sweep.routes import Kind
from gemmery.sweep.spaces import Space
from gemmery.sweep.sweeps import Sweep

_PROBES = 16
MOST_STARTS = 10_000


class _SpaceGrid:
    """The grid of one space, for one kind of kernel."""

    def __init__(
        self, sweep: Sweep, space: Space, fixed: dict[str, Any], only: str, seen: Expansion
    ) -> None:
        self._family, self._fixed, self._globs = space.family, fixed, only.split(",")
        self._path, self._seen = sweep.path, seen
        self._flags = (*space.family.flags_on(fixed["arch"]), *sweep.flags)
        self._names = [*fixed, *(parameter.name for parameter in space.family.parameters)]
        self._rules = rules_by_depth(space, self._names)
        self.restrictions = [rule.__name__ for rule in space.rules]
        self.has_legal_point, self.has_estimate = False, space.family.estimate is not None
        self._point_at = functools.cache(lambda point: self.kernel(point).point)
        self._options_at = functools.cache(self.options)

        def axes(parameters: Sequence[Parameter]) -> list[Axis]:
            return [Axis(each.name, space.values[each.name], each.default) for each in parameters]

        self.kind: Kind = fixed["operation"].name, fixed["dtype"], fixed["layout"]
        self.grid = Grid(
            self.kind,
            axes(space.family.parameters),
            self._name,
            axes(space.family.options),
            lambda setting: space.family.spell_options(self.options(setting)),
            lambda start: self._admits(self._bound(start)),
            space.family.name,
        )

    def options(self, setting: Indices) -> Options:
        return {a.name: a.values[i] for a, i in zip(self.grid.options, setting, strict=True)}

    def estimate(self, candidate: Candidate, sizes: Mapping[str, int], pins: Options) -> float:
        assert self._family.estimate is not None
        options = self._options_at(candidate.setting)
        point = self._point_at(candidate.point)
        time = self._family.estimate(point, {**options, **pins} if pins else options, sizes)
        if not (isinstance(time, int | float) and time > 0):
            raise InputError(
                f"{self._family.folder}: `estimate` returned {time!r} for {candidate.kernel}; "
                "it must return a time above 0, or math.inf"
            )
        return time

    def _bound(self, start: Indices) -> dict[str, Any]:
        pairs = zip(self.grid.parameters, start, strict=False)
        return self._fixed | {axis.name: axis.values[index] for axis, index in pairs}

    def _admits(self, bound: dict[str, Any]) -> bool:
        rules = itertools.chain.from_iterable(self._rules[: len(bound)])
        return first_rejection(self._family, rules, bound, self._seen.rejections) is None

    def kernel(self, point: Indices) -> Kernel:
        resolved = self._family.resolve(self._bound(point))
        name = kernel_name(self._family, resolved)
        flags = (*self._flags, *self._family.flags_at(resolved))
        return Kernel(name, self._family, resolved, {}, flags)

    def _name(self, point: Indices) -> str | None:
        if not self._admits(self._bound(point)):
            return None
        self.has_legal_point, kernel = True, self.kernel(point)
        if not any(fnmatchcase(kernel.name, glob) for glob in self._globs):
            return None
        known = self._seen.kernels.setdefault(kernel.name, kernel)
        require_same_kernel(known, kernel, str(self._path))
        return kernel.name


class SweepGrids:
    def __init__(self, sweeps: Sequence[Sweep], arch: Arch, only: str) -> None:
        seen = Expansion()
        self._problems = tuple(problem for sweep in sweeps for problem in sweep.problems)
        sources = [
            _SpaceGrid(
                sweep, space, {"arch": arch, "operation": o, "dtype": d, "layout": x}, only, seen
            )
            for sweep in sweeps
            for space in sweep.spaces
            for o, d, x in itertools.product(sweep.operations, sweep.dtypes, sweep.layouts)
        ]
        self._sources = {source.grid: source for source in sources}
        probes = {grid: grid.sample(random.Random(0), _PROBES) for grid in self._sources}
        self.grids = [grid for grid, found in probes.items() if found]
        self.kinds = {self._sources[grid].kind for grid in self.grids}
        # Estimates guide a search only if they can be compared for all of its candidates.
        self.has_estimates = all(self._sources[grid].has_estimate for grid in self.grids)
        # Rules are code, so a sample of the kernels that they admit stands for them in the hash.
        self.identity = [
            (
                repr((grid.parameters, grid.options, self._sources[grid].restrictions)),
                [each.kernel for each in probes[grid]],
            )
            for grid in self.grids
        ]
        if not any(source.has_legal_point for source in sources):
            reasons = "".join(
                f"\n  {rule} rejects some, as in: {rejection.example}"
                for rule, rejection in seen.rejections.items()
            )
            paths = ", ".join(str(sweep.path) for sweep in sweeps)
            raise NoKernels(f"{paths}: no point is valid on {arch.name}:{reasons}")
        if not self.grids:
            raise NoKernels(f"only={only} matches no kernel")

    def kernel(self, candidate: Candidate) -> Kernel:
        """Return the candidate's kernel, with only that candidate's options."""
        source = self._sources[candidate.grid]
        kernel = source.kernel(candidate.point)
        kernel.option_sets = {candidate.options: source.options(candidate.setting)}
        return kernel

    def estimate(self, candidate: Candidate, sizes: Mapping[str, int], pins: Options) -> float:
        return self._sources[candidate.grid].estimate(candidate, sizes, pins)

    def starts(self, sweep: Sweep, arch: Arch) -> tuple[list[Candidate], set[str]]:
        """Map another sweep's candidates into these grids, and name the kernels left out."""
        every = (c for grid in SweepGrids([sweep], arch, "*").grids for c in grid.candidates())
        if any(space.is_estimated for space in sweep.spaces):
            listed = expand(
                [replace(sweep, problems=self._problems or sweep.problems)], arch
            ).kernels
            every = (
                c for c in every if c.kernel in listed and c.options in listed[c.kernel].option_sets
            )
        theirs = list(itertools.islice(every, MOST_STARTS + 1))
        if len(theirs) > MOST_STARTS:
            raise InputError(
                f"{sweep.path}: it has over {MOST_STARTS:,} candidates, which is the limit for "
                "a sweep that a search starts from"
            )
        starts, lacking = list[Candidate](), set[str]()
        for each in theirs:
            twins = sorted(self._twins(each), key=lambda twin: twin[0], reverse=True)
            starts += {twin.grid.kind: twin for _, twin in twins}.values()  # each kind's nearest
            if not twins:
                lacking.add(each.kernel)
        return list(dict.fromkeys(starts)), lacking

    def _twins(self, other: Candidate) -> Iterator[tuple[int, Candidate]]:
        """Yield (count of differing options, candidate) for each with the same parameters."""
        axes = (*other.grid.parameters, *other.grid.options)
        wanted = {
            a.name: a.values[i] for a, i in zip(axes, other.point + other.setting, strict=True)
        }

        def lacks(axis: Axis) -> bool:
            return axis.name not in wanted or wanted[axis.name] not in axis.values

        def indices(axes: Sequence[Axis]) -> Indices:
            return tuple(0 if lacks(a) else a.values.index(wanted[a.name]) for a in axes)

        for grid in self.grids:
            if grid.family == other.grid.family and not any(map(lacks, grid.parameters)):
                twin = grid.at(indices(grid.parameters), indices(grid.options))
                yield from [(sum(map(lacks, grid.options)), twin)] if twin else []
