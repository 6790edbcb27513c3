"""Replays the default search on a space in which every point has been timed.

The file is a CSV, perhaps gzipped, with a row for each legal point: its parameters and `time_ms`.
An empty time is a point that failed, and trying it still costs one of the budget.
"""

import argparse
import csv
import gzip
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gemmery.contracts.parameters import Value
from gemmery.search.budget import ROUND_KERNELS
from gemmery.search.rounds import Rounds
from gemmery.search.space import Axis, Grid, Indices, Problem, SearchSpace
from gemmery.search.strategy import History, Try


@dataclass(frozen=True)
class Recording:
    """Stands in for the compilers and the device."""

    times: dict[Indices, float]
    overlaps: bool

    def compile(self, tries: Sequence[Try]) -> Callable[[], None]:
        return lambda: None

    def groups(self) -> Iterator[Sequence[int]]:
        yield [0]

    def screen(self, tries: Sequence[Try], history: History) -> None:
        for each in tries:
            time = self.times[each.candidate.point]
            history.add(each, time, is_broken=time == math.inf)


def value_of(cell: str) -> Value:
    return int(cell) if cell.removeprefix("-").isdecimal() else cell


def read_space(path: Path) -> tuple[SearchSpace, dict[Indices, float]]:
    with gzip.open(path, "rt") if path.suffix == ".gz" else path.open() as file:
        rows = list(csv.DictReader(file))
    if not rows or "time_ms" not in rows[0]:
        raise ValueError("it needs rows, and a column time_ms")
    axes = []
    for name in (name for name in rows[0] if name != "time_ms"):
        values = {value_of(row[name]) for row in rows}
        axes.append(Axis(name, sorted(values, key=lambda value: (isinstance(value, str), value))))
    times = {
        tuple(axis.values.index(value_of(row[axis.name])) for axis in axes): float(
            row["time_ms"] or math.inf
        )
        for row in rows
    }
    starts = {point[:length] for point in times for length in range(len(axes))}
    grid = Grid("", axes, lambda p: str(p) if p in times else None, admits=starts.__contains__)
    return SearchSpace([grid], [Problem("")]), times


def share_of_best(space: SearchSpace, recording: Recording, budget: int, seed: int) -> float:
    history = History(1)
    for _ in Rounds(space, recording, seed, budget, ROUND_KERNELS).run(history):
        pass
    assert len(history.times[0]) <= budget
    return min(recording.times.values()) / min(history.times[0].values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("space", type=Path)
    parser.add_argument("--budget", type=int, default=200, help="the points to try (default: 200)")
    parser.add_argument("--seeds", type=int, default=20, help="the searches to run (default: 20)")
    parser.add_argument(
        "--overlap",
        action="store_true",
        help="choose each round before the last one's times are known, as on a GPU",
    )
    arguments = parser.parse_args()
    if min(arguments.budget, arguments.seeds) < 1:
        parser.error("--budget and --seeds must be above 0")
    try:
        space, times = read_space(arguments.space)
    except (OSError, ValueError) as error:
        parser.error(f"{arguments.space}: {error}")
    recording = Recording(times, arguments.overlap)
    shares = [
        share_of_best(space, recording, arguments.budget, seed) for seed in range(arguments.seeds)
    ]
    print(
        f"{arguments.budget} of {len(times):,} points, {len(shares)} seeds: the worst share of the "
        f"best speed is {min(shares):.4f}, and the mean is {statistics.fmean(shares):.4f}"
    )


if __name__ == "__main__":
    main()
