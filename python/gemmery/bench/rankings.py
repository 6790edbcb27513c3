"""A problem, its candidates, and their results."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from gemmery.bench.method import Candidate
from gemmery.contracts.cases import Case
from gemmery.contracts.operation import Operation
from gemmery.results.journal import Key
from gemmery.results.measurement import Measurement
from gemmery.sweep.expansion import Kernel
from gemmery.sweep.problems import Problem
from gemmery.sweep.routes import Kind
from gemmery.toolchains.toolchain import Resources


@dataclass(frozen=True)
class Task:
    """A problem of a sweep, as one operation sees it."""

    operation: Operation
    case: Case
    problem: Problem
    index: int

    @property
    def kind(self) -> Kind:
        return self.operation.name, self.case.dtype, self.case.layout


@dataclass(frozen=True)
class Built:
    """A kernel's library, or the error that prevented it."""

    kernel: Kernel
    path: Path
    sha256: str = ""  # empty if the build failed
    resources: Resources = field(default_factory=Resources)
    error: str = ""
    # A draft takes only the tuned problems. This builds the library for any call, and names it.
    complete: Callable[[], Path] | None = field(default=None, compare=False)

    def whole(self) -> Path:
        """The library that runs the trials, and whose object a release links."""
        return self.complete() if self.complete else self.path


def complete_drafts(libraries: Iterable[Built]) -> None:
    """Build the drafts among these in full, at the same time."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(Built.whole, {each.path: each for each in libraries}.values()))


@dataclass(eq=False)
class Outcome:
    """The results of one candidate on one problem."""

    built: Built
    options: str
    screen: Measurement | None = None
    final: Measurement | None = None
    barred: str = ""  # the reason why it may not win, if any

    @property
    def key(self) -> Key:
        return self.built.sha256, self.options

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.built.path, self.options)

    @property
    def repeatable(self) -> bool:
        return self.built.kernel.family.is_repeatable(self.options)

    @property
    def screen_ms(self) -> float:
        return (self.screen and self.screen.latency_ms) or math.inf

    @property
    def final_ms(self) -> float:
        return (self.final and self.final.latency_ms) or math.inf


@dataclass(eq=False)
class Ranking:
    """The candidates on one problem. `setting` hashes all else that a time depends on."""

    task: Task
    checker_hash: str
    setting: str
    outcomes: list[Outcome]
    baseline_name: str = ""  # as the machine that measures reports it
    baseline: Measurement | None = None

    @property
    def eligible(self) -> list[Outcome]:
        return [each for each in self.outcomes if each.screen_ms < math.inf and not each.barred]

    @property
    def leader(self) -> Outcome | None:
        """The eligible candidate with the best final time, or else the best screen time."""
        return min(self.eligible, key=lambda each: (each.final_ms, each.screen_ms), default=None)

    @property
    def winner(self) -> Outcome | None:
        return leader if (leader := self.leader) and leader.final else None


def outcomes_for(task: Task, libraries: Sequence[Built]) -> list[Outcome]:
    return [
        Outcome(built, options)
        for built in libraries
        if built.kernel.kind == task.kind
        for options in built.kernel.spellings(dict(task.problem.pins), task.case)
    ]
