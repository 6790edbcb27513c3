"""Expands a sweep's spaces into kernels, and counts the points that each rule rejects."""

import inspect
import itertools
import math
import re
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from gemmery.archs import Arch
from gemmery.contracts.cases import Case
from gemmery.contracts.operation import Operation
from gemmery.errors import InputError, NoKernels
from gemmery.families import Family, Options, Point
from gemmery.progress import Progress
from gemmery.sweep.routes import Kind, route
from gemmery.sweep.shortlists import Call, Choice, Contest, choose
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
    # The problems that a shortlist gave to some of those texts. The rest run on every problem.
    shortlisted: dict[str, set[Call]] = field(default_factory=dict)
    fallbacks: set[str] = field(default_factory=set)  # the texts that every release ships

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

    def spellings(
        self, pins: Mapping[str, int] | None = None, case: Case | None = None
    ) -> list[str]:
        """List the distinct run-time option strings, with the options in `pins` fixed.

        A pinned option that the family lacks is added only if its value is not the default. The
        kernel then declines the problem. With a `case`, list only those to time on it.
        """
        call = case, tuple((pins or {}).items())
        option_sets = {
            text: options
            for text, options in self.option_sets.items()
            if case is None or text not in self.shortlisted or call in self.shortlisted[text]
        }
        if not pins:
            return sorted(option_sets)
        own = [option.name for option in self.family.options]
        defaults = self.operation.signature.pins
        pinned = {name: x for name, x in pins.items() if name in own or x != defaults[name]}
        return sorted({self.family.spell_options({**o, **pinned}) for o in option_sets.values()})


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
    entrants: list[tuple[Space, dict[str, Kernel]]] = []
    for sweep in sweeps:
        for space in sweep.spaces:
            option_sets = {} if space.is_estimated else _option_sets(space)
            entrants.append((space, entered := {}))
            flags = (*space.family.flags_on(arch), *sweep.flags)
            for point in _legal_points(sweep, space, arch, expansion.rejections, counter):
                any_legal = True
                name = kernel_name(space.family, point)
                own = space.family.flags_at(point)
                kernel = Kernel(name, space.family, point, option_sets, (*flags, *own))
                if space.is_estimated:
                    entered[name] = kernel
                elif known := expansion.kernels.get(name):
                    require_same_kernel(known, kernel, source)
                    known.option_sets = known.option_sets | option_sets
                elif len(expansion.kernels) != most and any(fnmatchcase(name, g) for g in globs):
                    expansion.kernels[name] = kernel
                if len(expansion.kernels) + len(entered) > MOST_KERNELS:
                    raise InputError(
                        f"{source}: it has more kernels than the limit of {MOST_KERNELS:,}; "
                        "budget= searches a space of any size"
                    )
    if progress:
        progress.finish()
    if not any_legal:
        reasons = "\n  ".join(expansion.explain_rejections())
        raise NoKernels(f"{source}: no point is valid on {arch.name}:\n  {reasons}")
    _add_shortlists(expansion, sweeps, entrants, globs, most, source)
    if not expansion.kernels:
        raise NoKernels(f"only={only} matches no kernel; the `list` target prints their names")
    return expansion


def _add_shortlists(
    expansion: Expansion,
    sweeps: Sequence[Sweep],
    entrants: Sequence[tuple[Space, Mapping[str, Kernel]]],
    globs: Sequence[str],
    most: int | None,
    source: str,
) -> None:
    """Add the candidates that the estimates choose, from the kernels of spaces that ask for it."""
    every = {name: kernel for _, kernels in entrants for name, kernel in kernels.items()}
    # Each glob has its own shortlists, so a kernel that `only` names is timed on every problem.
    groups = [names for glob in globs if (names := {n for n in every if fnmatchcase(n, glob)})]
    if not groups:
        return
    routing = route(sweeps, {every[name].kind for names in groups for name in names})
    if not routing.routes and not expansion.kernels:
        raise InputError(
            routing.explain_unserved()
            if routing.unserved
            else f"{source}: its kernels depend on its problems; add some, or pass problems="
        )
    calls: dict[Kind, dict[Call, None]] = defaultdict(dict)
    for each in routing.routes:
        calls[each.kind][each.case, each.problem.pins] = None

    def choices(groups: Iterable[Container[str]]) -> Iterator[tuple[Kernel, Choice]]:
        for names, kind in itertools.product(groups, calls):
            contests = {}
            for space, kernels in entrants:
                if own := {n: k.point for n, k in kernels.items() if n in names and k.kind == kind}:
                    contests[Contest(space, own)] = kernels
            for choice in choose(list(contests), list(calls[kind])) if contests else ():
                yield contests[choice.contest][choice.kernel], choice

    chosen = list(choices(groups))
    uses = Counter(kernel.name for kernel, _ in chosen if kernel.name not in expansion.kernels)
    if most is not None and len(uses) > (room := most - len(expansion.kernels)):
        chosen = list(choices([{*expansion.kernels, *dict(uses.most_common(room))}]))
    for kernel, choice in chosen:
        known = expansion.kernels.setdefault(kernel.name, kernel)
        require_same_kernel(known, kernel, source)
        text = kernel.family.spell_options(choice.options)
        if text not in known.option_sets:
            known.option_sets = known.option_sets | {text: choice.options}
            known.shortlisted[text] = set()
        if text in known.shortlisted:
            known.shortlisted[text].add(choice.call)
        if choice.contest.space.fallback:
            known.fallbacks.add(text)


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
