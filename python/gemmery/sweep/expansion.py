"""Expands a sweep's spaces into kernels, and counts the points that each rule rejects."""

import inspect
import itertools
import math
import re
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from gemmery.archs import Arch
from gemmery.contracts.operation import Operation
from gemmery.errors import InputError, NoKernels
from gemmery.families import Family, Options, Point
from gemmery.progress import Progress
from gemmery.sweep.spaces import Space
from gemmery.sweep.sweeps import Sweep

MOST_POINTS = 100_000_000
MOST_KERNELS = 100_000
MOST_OPTION_SETS = 10_000
LONGEST_NAME = 240  # a file name has 255 bytes
_QUIET_SECONDS = 1  # an expansion that takes longer shows its progress
Rule = Callable[..., str | None]
BoundRule = tuple[Rule, list[str]]  # a rule and the names of its arguments


@dataclass
class Kernel:
    name: str
    family: Family
    point: Point
    option_sets: dict[str, Options]  # the run-time options to try, keyed by their text
    flags: tuple[str, ...] = ()  # the family's compiler flags, and then the sweep's

    @property
    def operation(self) -> Operation:
        operation: Operation = self.point["operation"]
        return operation

    @property
    def kind(self) -> tuple[str, str, str]:
        """The operation, dtype and layout. Kernels that share these compete with each other."""
        return self.operation.name, self.dtype, self.layout

    @property
    def is_general(self) -> bool:
        """Whether the kernel, with default options, accepts every problem that its family can."""
        general = self.family.general
        return general is not None and self.point.items() >= general.items()

    @property
    def subfolder(self) -> str:
        """A folder name that separates kernels which differ only in an unnamed parameter."""
        unnamed = (p for p in self.family.parameters if not p.in_name)
        return "-".join(
            f"{p.name}_{self.point[p.name]}" for p in unnamed if self.point[p.name] != p.default
        )

    @property
    def parameters(self) -> dict[str, object]:
        """The family's parameters, without the operation, the dtype and the layout."""
        return {p.name: self.point[p.name] for p in self.family.parameters}

    @property
    def dtype(self) -> str:
        return str(self.point["dtype"])

    @property
    def layout(self) -> str:
        return str(self.point["layout"])

    def spellings(self, pins: Mapping[str, int] | None = None) -> list[str]:
        """List the distinct run-time option strings, with the options in `pins` fixed.

        A pinned option that the family lacks is added only if its value is not the default. The
        kernel then declines the problem.
        """
        if not pins:
            return sorted(self.option_sets)
        own = [option.name for option in self.family.options]
        defaults = self.operation.signature.pins
        pinned = {name: x for name, x in pins.items() if name in own or x != defaults[name]}
        return sorted(
            {self.family.spell_options({**o, **pinned}) for o in self.option_sets.values()}
        )


@dataclass
class Rejection:
    example: str
    points: int = 0


@dataclass
class Expansion:
    kernels: dict[str, Kernel] = field(default_factory=dict)
    rejections: dict[str, Rejection] = field(default_factory=dict)

    def explain_rejections(self) -> list[str]:
        return [
            f"{rejection.points:,} rejected by {rule}, as in: {rejection.example}"
            for rule, rejection in sorted(self.rejections.items(), key=lambda r: -r[1].points)
        ]


class _PointCounter:
    """Counts the points that have been checked, and shows progress if that takes long."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._done, self._total, self._progress = 0, total, progress
        self._next_report = time.monotonic() + _QUIET_SECONDS

    def add(self, points: int) -> None:
        self._done += points
        if self._progress and (now := time.monotonic()) > self._next_report:
            self._next_report = now + 0.1
            self._progress.advance(f"Checking {self._total:,} points", self._done, self._total)


def expand(
    sweeps: Sequence[Sweep],
    arch: Arch,
    only: str = "*",
    most: int | None = None,
    progress: Progress | None = None,
) -> Expansion:
    """List up to `most` valid kernels whose names match a comma-separated glob in `only`."""
    source = ", ".join(str(sweep.path) for sweep in sweeps)
    counter = _PointCounter(_checked_size(sweeps, source), progress)
    expansion = Expansion()
    globs = only.split(",")
    any_legal = False
    for sweep in sweeps:
        for space in sweep.spaces:
            option_sets = _option_sets(space)
            flags = (*space.family.flags_on(arch), *sweep.flags)
            for point in _legal_points(sweep, space, arch, expansion.rejections, counter):
                any_legal = True
                name = kernel_name(space.family, point)
                own = space.family.flags_at(point)
                kernel = Kernel(name, space.family, point, option_sets, (*flags, *own))
                if known := expansion.kernels.get(name):
                    require_same_kernel(known, kernel, source)
                    known.option_sets = known.option_sets | option_sets
                elif len(expansion.kernels) != most and any(fnmatchcase(name, g) for g in globs):
                    expansion.kernels[name] = kernel
                if len(expansion.kernels) > MOST_KERNELS:
                    raise InputError(
                        f"{source}: it has more kernels than the limit of {MOST_KERNELS:,}; "
                        "budget= searches a space of any size"
                    )
    if progress:
        progress.finish()
    if not any_legal:
        reasons = "\n  ".join(expansion.explain_rejections())
        raise NoKernels(f"{source}: no point is valid on {arch.name}:\n  {reasons}")
    if not expansion.kernels:
        raise NoKernels(f"only={only} matches no kernel; the `list` target prints their names")
    return expansion


def require_same_kernel(known: Kernel, other: Kernel, source: str) -> None:
    """Refuse two different kernels of one name, since they would share their files."""
    if known.family is not other.family or known.point != other.point:
        differing = [key for key in other.point if other.point[key] != known.point.get(key)]
        raise InputError(
            f"{source}: two different kernels are named {known.name}; they differ in "
            f"{', '.join(differing) or 'family'}, so sweep them one at a time"
        )
    if known.flags != other.flags:
        raise InputError(
            f"{source}: {known.name} would be built both with [{shlex.join(known.flags)}]"
            f" and with [{shlex.join(other.flags)}], so sweep them one at a time"
        )


def add_general_kernels(expansion: Expansion) -> list[str]:
    """Add a kernel that takes any shape to each kind that lacks one, and return the new names."""
    served = {kernel.kind for kernel in expansion.kernels.values() if kernel.is_general}
    added = []
    for kernel in list(expansion.kernels.values()):
        if kernel.kind not in served and kernel.family.general is not None:
            served.add(kernel.kind)
            point = {**kernel.point, **kernel.family.general}
            added.append(name := kernel_name(kernel.family, point))
            expansion.kernels[name] = replace(kernel, name=name, point=point)
    return added


def _checked_size(sweeps: Sequence[Sweep], source: str) -> int:
    """Count the points before any rule applies, and refuse a sweep that is too large."""
    points = sum(
        len(sweep.operations)
        * len(sweep.dtypes)
        * len(sweep.layouts)
        * space.size(space.family.parameters)
        for sweep in sweeps
        for space in sweep.spaces
    )
    if points > MOST_POINTS:
        raise InputError(f"{source}: it has {points:,} points, and the limit is {MOST_POINTS:,}")
    option_sets = max(s.size(s.family.options) for sweep in sweeps for s in sweep.spaces)
    if option_sets > MOST_OPTION_SETS:
        raise InputError(
            f"{source}: a space has {option_sets:,} settings of its run-time options, "
            f"and the limit is {MOST_OPTION_SETS:,}"
        )
    return points


def _option_sets(space: Space) -> dict[str, Options]:
    names = [option.name for option in space.family.options]
    combinations = itertools.product(*(space.values[name] for name in names))
    option_sets = (dict(zip(names, values, strict=True)) for values in combinations)
    return {space.family.spell_options(options): options for options in option_sets}


def kernel_name(family: Family, point: Point) -> str:
    name: str = point["operation"].kernel_name(point["dtype"], point["layout"], family.spell(point))
    if len(name) > LONGEST_NAME or not re.fullmatch(r"\w+", name, re.ASCII):
        raise InputError(
            f"{family.folder}: the kernel name {name!r} must be at most {LONGEST_NAME} letters, "
            "digits and underscores"
        )
    return name


def rules_of(family: Family) -> list[Rule]:
    def variant(operation: Operation, dtype: str, layout: str) -> str | None:
        lacking = " or ".join(sorted(operation.features(dtype) - set(family.variants)))
        refusal = operation.refusal(dtype, layout)
        return refusal or (lacking and f"{family.name} has no {lacking} kernels")

    return [variant, *family.rules]


def arguments_of(rule: Rule, family: Family, names: Sequence[str]) -> list[str]:
    signature = inspect.getfullargspec(rule)
    needs = [*signature.args, *(names if signature.varkw else ())]
    if stray := set(needs) - set(names):
        raise InputError(f"{family.folder}: the rule {rule.__name__} takes the unknown {stray}")
    return needs


def rules_by_depth(space: Space, names: Sequence[str]) -> list[list[BoundRule]]:
    """List, for each name, the rules that need only that name and earlier ones."""
    family = space.family
    rules_at: list[list[BoundRule]] = [[] for _ in names]
    for rule in (*rules_of(family), *space.rules):
        needs = arguments_of(rule, family, names)
        rules_at[max(map(names.index, needs), default=0)].append((rule, needs))
    return rules_at


def first_rejection(
    family: Family, rules: Iterable[BoundRule], bound: Point, rejections: dict[str, Rejection]
) -> Rejection | None:
    """Find the first rule that rejects these values, and return its entry in `rejections`."""
    for rule, needs in rules:
        if reason := rule(**{name: bound[name] for name in needs}):
            key = f"{family.name}.{rule.__name__}"
            if not isinstance(reason, str):
                raise InputError(
                    f"the rule {key} returned {reason!r}; it must return why the point "
                    "is illegal, or None"
                )
            return rejections.setdefault(key, Rejection(reason))
    return None


def _legal_points(
    sweep: Sweep, space: Space, arch: Arch, rejections: dict[str, Rejection], counter: _PointCounter
) -> Iterator[Point]:
    """Yield the points that pass every rule. A rejection prunes all the points below it."""
    family = space.family
    axes: dict[str, Sequence[Any]] = {
        "arch": (arch,),
        "operation": sweep.operations,
        "dtype": sweep.dtypes,
        "layout": sweep.layouts,
    }
    axes |= {parameter.name: space.values[parameter.name] for parameter in family.parameters}
    names, values = list(axes), list(axes.values())
    points_below = [math.prod(map(len, values[depth + 1 :])) for depth in range(len(names))]
    rules_at = rules_by_depth(space, names)
    bound: dict[str, Any] = {}

    def descend(depth: int) -> Iterator[Point]:
        for value in values[depth]:
            bound[names[depth]] = value
            if rejection := first_rejection(family, rules_at[depth], bound, rejections):
                rejection.points += points_below[depth]
                counter.add(points_below[depth])
            elif depth + 1 < len(names):
                yield from descend(depth + 1)
            else:
                counter.add(1)
                yield family.resolve(dict(bound))

    return descend(0)
