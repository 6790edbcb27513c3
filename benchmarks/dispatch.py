"""How much slower a release's choice is than the sweep's winner, on shapes that it never saw."""

import argparse
from pathlib import Path
from statistics import geometric_mean

from gemmery.bench.timer import Timed
from gemmery.operations.gemm import GEMM
from gemmery.results.files import BEST_COLUMNS, read_rows
from gemmery.runtime.abi import Binary
from release_bench import ReleaseBench, microseconds, verified


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path)
    parser.add_argument("best", type=Path, help="best.csv of the same sweep on other problems")
    arguments = parser.parse_args()
    bench = ReleaseBench(arguments.release)
    tuned = {(c["dtype"], c["layout"], c["sizes"]) for c in bench.choices}
    slowdowns, speedups = [], []
    for row in read_rows(arguments.best, BEST_COLUMNS):
        case = GEMM.signature.case(row["dtype"], row["layout"], *(int(row[s]) for s in "MNK"))
        if (case.dtype, case.layout, case.sizes) in tuned or not row["kernel"]:
            continue
        winner = Binary(str(bench.arch_folder / "kernels" / f"{row['kernel']}.so"))
        with bench.workload(case) as workload:
            launches = [
                verified(workload, bench.binary),
                verified(workload, winner, row["options"]),
            ]
            launches.append(Timed(workload.baseline()))
            chosen, best, vendor = microseconds(workload, launches)
        slowdowns.append(chosen / best)
        speedups.append(vendor / chosen)
        print(
            f"{case!s:32} chosen {chosen:9.1f} us, best {best:9.1f}, "
            f"vendor {vendor:9.1f}: {chosen / best:.3f}"
        )
    print(
        f"On {len(slowdowns)} unseen shapes the choice takes {geometric_mean(slowdowns):.3f}x the "
        f"best kernel's time (at worst {max(slowdowns):.3f}x), and runs at "
        f"{geometric_mean(speedups):.3f}x the vendor library."
    )


if __name__ == "__main__":
    main()
