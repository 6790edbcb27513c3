"""A Hopper release against cuBLAS, by turns."""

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

COLUMNS = ("x cuBLAS", "x best Lt", "x cuBLAS, chained")


@dataclass(frozen=True)
class Times:
    problem: Problem
    ours: float
    cublas: float
    speedups: dict[str, float]  # by their column's title

    @property
    def sizes(self) -> str:
        return "x".join(map(str, self.problem.extents))


def measure(bench: ReleaseBench, problem: Problem, has_more: bool) -> Times:
    dtype, layout = (bench.choices[0][key] for key in ("dtype", "layout"))
    with bench.workload(problem.case(GEMM.signature, dtype, layout)) as workload:
        both = [verified(workload, bench.binary), Timed(workload.baseline())]
        heuristics = map(Timed, heuristic_launches(workload, 8) if has_more else ())
        ours, vendor, *lt = microseconds(workload, [*both, *heuristics])
        speedups = [vendor / ours]
        if has_more:
            workload.timing = "chained"
            ours_chained, vendor_chained = microseconds(workload, both)
            speedups += [min(lt) / ours, vendor_chained / ours_chained]
        return Times(problem, ours, vendor, dict(zip(COLUMNS, speedups, strict=False)))


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row("---", *["---:"] * (len(cells) - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path)
    parser.add_argument("--problems", default=str(DATA / "configs/problems/headline.csv"))
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    parser.add_argument(
        "--more", action="store_true", help="also time cuBLASLt's best of eight, and back to back"
    )
    arguments = parser.parse_args()
    titles = COLUMNS if arguments.more else COLUMNS[:1]
    bench = ReleaseBench(arguments.release)
    print(f"{bench.device.info.model}, driver {bench.device.info.driver}, {cublas.name()}")

    print_header("Problem", "M x N x K", "us", "cuBLAS us", *titles)
    results = []
    for problem in read_problems(Entry(arguments.problems, "--problems"), Path(), GEMM.signature):
        results.append(times := measure(bench, problem, arguments.more))
        ratios = (f"{speedup:.3f}" for speedup in times.speedups.values())
        print_row(problem.name, times.sizes, f"{times.ours:.1f}", f"{times.cublas:.1f}", *ratios)

    groups: dict[str, list[Times]] = {}
    for times in results:
        together = times.problem.group in ("square", "prefill")
        groups.setdefault("square and prefill" if together else times.problem.group, []).append(
            times
        )
    groups["all but unaligned"] = [t for t in results if t.problem.group != "unaligned"]
    print_header("Group", "Shapes", "Lowest x cuBLAS", *titles)
    for name, members in groups.items():
        if members:
            columns = [[times.speedups[title] for times in members] for title in titles]
            means = (f"{geometric_mean(column):.3f}" for column in columns)
            print_row(name, str(len(members)), f"{min(columns[0]):.3f}", *means)
    if arguments.plot:
        labels, speedups = [t.sizes for t in results], [t.speedups[COLUMNS[0]] for t in results]
        arguments.plot.write_text(ratio_bars(labels, speedups, f"speed-up over {cublas.name()}"))


if __name__ == "__main__":
    main()
