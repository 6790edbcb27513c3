"""A Hopper release against cuBLAS and the best of cuBLASLt's first eight heuristics, by turns."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from cublaslt import heuristic_launches
from gemmery.bench.timer import Timed
from gemmery.locations import DATA
from gemmery.operations.gemm import GEMM
from gemmery.operations.gemm.baselines import cublas
from gemmery.report.plots import ratio_bars
from gemmery.sweep.documents import Entry
from gemmery.sweep.problems import Problem, read_problems
from release_bench import ReleaseBench, microseconds, verified


@dataclass(frozen=True)
class Times:
    problem: Problem
    ours: float
    cublas: float
    best_of_lt: float
    ours_chained: float
    cublas_chained: float

    @property
    def sizes(self) -> str:
        return "x".join(map(str, self.problem.extents))

    @property
    def speedups(self) -> list[float]:
        chained = self.cublas_chained / self.ours_chained
        return [self.cublas / self.ours, self.best_of_lt / self.ours, chained]


def measure(bench: ReleaseBench, problem: Problem) -> Times:
    dtype, layout = (bench.choices[0][key] for key in ("dtype", "layout"))
    with bench.workload(problem.case(GEMM.signature, dtype, layout)) as workload:
        both = [verified(workload, bench.binary), Timed(workload.baseline())]
        heuristics = map(Timed, heuristic_launches(workload, 8))
        ours, vendor, *lt = microseconds(workload, [*both, *heuristics])
        workload.timing = "chained"
        return Times(problem, ours, vendor, min(lt), *microseconds(workload, both))


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells, "x cuBLAS", "x best Lt", "x cuBLAS, chained")
    print_row("---", *["---:"] * (len(cells) + 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path)
    parser.add_argument("--problems", default=str(DATA / "configs/problems/headline.csv"))
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()
    bench = ReleaseBench(arguments.release)
    print(f"{bench.device.info.model}, driver {bench.device.info.driver}, {cublas.name()}")

    print_header("Problem", "M x N x K", "us", "cuBLAS us")
    results = []
    for problem in read_problems(Entry(arguments.problems, "--problems"), Path(), GEMM.signature):
        results.append(times := measure(bench, problem))
        cells = (f"{times.ours:.1f}", f"{times.cublas:.1f}", *(f"{s:.3f}" for s in times.speedups))
        print_row(problem.name, times.sizes, *cells)

    groups: dict[str, list[Times]] = {}
    for times in results:
        together = times.problem.group in ("square", "prefill")
        groups.setdefault("square and prefill" if together else times.problem.group, []).append(
            times
        )
    groups["all but unaligned"] = [t for t in results if t.problem.group != "unaligned"]
    print_header("Group", "Shapes", "Lowest x cuBLAS")
    for name, members in groups.items():
        if members:
            columns = list(zip(*(times.speedups for times in members), strict=True))
            means = (f"{geometric_mean(column):.3f}" for column in columns)
            print_row(name, str(len(members)), f"{min(columns[0]):.3f}", *means)
    if arguments.plot:
        labels, speedups = [t.sizes for t in results], [t.speedups[0] for t in results]
        arguments.plot.write_text(ratio_bars(labels, speedups, f"speed-up over {cublas.name()}"))


if __name__ == "__main__":
    main()
