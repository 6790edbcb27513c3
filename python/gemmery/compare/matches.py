"""The pairing of each problem in one results file with the same problem in another."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gemmery.compare.timings import Problem, Timing

ProblemRows = dict[tuple[str, str], Timing]  # a problem's rows, by kernel and options


@dataclass(frozen=True)
class Match:
    """A problem's rows in both files. A side is empty if its file lacks the problem."""

    problem: Problem
    before: ProblemRows
    after: ProblemRows


def match_problems(before: Iterable[Timing], after: Iterable[Timing]) -> list[Match]:
    olds, news = _by_shape(before), _by_shape(after)
    return [
        match
        for shape in dict.fromkeys([*news, *olds])
        for match in _match_within_shape(olds[shape], news[shape])
    ]


def _by_shape(timings: Iterable[Timing]) -> dict[tuple[str, ...], dict[Problem, ProblemRows]]:
    by_problem: dict[Problem, ProblemRows] = defaultdict(dict)
    for timing in timings:
        by_problem[timing.problem][timing.kernel, timing.options] = timing
    shapes: dict[tuple[str, ...], dict[Problem, ProblemRows]] = defaultdict(dict)
    for problem, rows in by_problem.items():
        shapes[problem.shape][problem] = rows
    return shapes


def _match_within_shape(
    olds: dict[Problem, ProblemRows], news: dict[Problem, ProblemRows]
) -> Iterator[Match]:
    """Pair problems of one shape by their names, and then by the options that they pin."""

    def similarity(pair: tuple[Problem, Problem]) -> tuple[bool, float]:
        old, new = ({options for _, options in rows} for rows in (olds[pair[0]], news[pair[1]]))
        same_name = bool(pair[0].name) and pair[0].name == pair[1].name
        return same_name, len(old & new) / len(old | new)

    partners: dict[Problem, Problem] = {}
    for old, new in sorted(((o, n) for o in olds for n in news), key=similarity, reverse=True):
        if new not in partners and old not in partners.values():
            partners[new] = old
    for new, rows in news.items():
        yield Match(new, olds[partners[new]] if new in partners else {}, rows)
    for old, rows in olds.items():
        if old not in partners.values():
            yield Match(old, rows, {})
