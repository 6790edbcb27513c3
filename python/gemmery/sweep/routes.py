"""Assigns each problem to the kinds of kernel that can run it, and explains those left over."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from gemmery.contracts.cases import Case
from gemmery.contracts.operation import Operation
from gemmery.contracts.problem_formats import dtype_called
from gemmery.sweep.problems import Problem
from gemmery.sweep.records import Demand
from gemmery.sweep.sweeps import Sweep

Kind = tuple[str, str, str]  # an operation's name, a dtype and a layout
_MOST_NAMED = 20  # the problems that a message lists for each reason


@dataclass(frozen=True)
class Route:
    operation: Operation
    case: Case
    problem: Problem

    @property
    def kind(self) -> Kind:
        return self.operation.name, self.case.dtype, self.case.layout

    @property
    def identity(self) -> tuple[Problem, tuple[str, ...]]:
        """The key that distinguishes this problem from the others of its kind."""
        return replace(self.problem, demand=Demand()), self.case.fusion


@dataclass(frozen=True)
class Routing:
    routes: list[Route]  # by sweep, then by kind, then in the problems' order
    served: list[Problem]  # in the order of the files
    unserved: dict[Problem, tuple[str, str]]  # the sizes, and why the closest kind declines them

    def explain_unserved(self, name_all: bool = False) -> str:
        by_reason = defaultdict(list)
        for problem, (sizes, reason) in self.unserved.items():
            place = f"({problem.demand.place})" if problem.demand.place else ""
            by_reason[reason].append(" ".join(filter(None, (problem.name, f"{sizes:.80}", place))))
        sources = dict.fromkeys(problem.demand.source for problem in self.unserved)
        total = len(self.served) + len(self.unserved)
        lines = [
            f"{', '.join(sources)}: no selected kernel serves {len(self.unserved):,} of the "
            f"{total:,} problems{', which are left out' if self.served else ''}:"
        ]
        for reason, names in by_reason.items():
            shown = names if name_all else names[:_MOST_NAMED]
            more = len(names) - len(shown)
            rest = f", and {more:,} more that verbose=1 names" if more else ""
            lines.append(f"  {', '.join(shown)}{rest}: {reason}")
        return "\n".join(lines)


def route(sweeps: Sequence[Sweep], selected: Collection[Kind]) -> Routing:
    """Match problems to kinds. The problems of a sweep with no selected kind are dropped."""
    routes: list[Route] = []
    nearest: dict[Problem, tuple[tuple[int, ...], str, str]] = {}
    for sweep in sweeps:
        for operation, dtype, layout in _kinds_of(sweep, selected):
            signature = operation.signature
            for problem in sweep.problems:
                demand, case = problem.demand, problem.case(signature, dtype, layout)
                variables = _variables_lacking(problem, operation, case)
                features = signature.formats.unmet(dict(demand.needs), demand.dtype or dtype)
                refusal = demand.obstacle or signature.refusal(case)
                if not (variables or features or refusal):
                    routes.append(Route(operation, case, problem))
                    continue
                lacking = [] if demand.obstacle else variables + features
                reasons = [f"it needs {' and '.join(lacking)}" if lacking else "", refusal]
                miss = (len(features) + bool(refusal), len(variables))
                if problem not in nearest or miss < nearest[problem][0]:
                    nearest[problem] = miss, case.sizes, "; ".join(filter(None, reasons))
    routed = {each.problem for each in routes}
    in_order = list(dict.fromkeys(problem for sweep in sweeps for problem in sweep.problems))
    return Routing(
        routes,
        [problem for problem in in_order if problem in routed],
        {p: nearest[p][1:] for p in in_order if p in nearest and p not in routed},
    )


def _kinds_of(sweep: Sweep, selected: Collection[Kind]) -> Iterator[tuple[Operation, str, str]]:
    operations = sorted(sweep.operations, key=lambda operation: operation.name)
    for operation, dtype, layout in product(
        operations, sorted(sweep.dtypes), sorted(sweep.layouts)
    ):
        if (operation.name, dtype, layout) in selected:
            yield operation, dtype, layout


def _variables_lacking(problem: Problem, operation: Operation, case: Case) -> list[str]:
    dtype, layout = problem.demand.dtype, problem.demand.layout
    lacking = []
    if dtype and dtype != dtype_called(case.dtype):
        exists = dtype in map(dtype_called, operation.dtypes)
        lacking.append(f"dtype={dtype}" if exists else f"{dtype} (no kernel has it)")
    if layout and (layout := dict(operation.synonyms).get(layout, layout)) != case.layout:
        exists = layout in operation.layouts
        lacking.append(f"layout={layout}" if exists else f"{layout} (no kernel has it)")
    return lacking
