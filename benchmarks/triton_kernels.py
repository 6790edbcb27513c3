"""Tunes one Triton matmul from cold with Gemmery and with triton.autotune, on a GPU.

Then it times the fastest configs as Gemmery built them, beside Triton's own launch of each.

    python benchmarks/triton_kernels.py
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton

import gemmery
from graph_timing import Work, captured, microseconds_by_turns
from triton_matmul import matmul

HERE = Path(__file__).absolute().parent
SIZE, CALLS, COMPARED = 4096, 10, 3


def launch(kernel: Any, a: Any, b: Any, c: Any, **config: int) -> None:
    def grid(values: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(SIZE, values["BM"]) * triton.cdiv(SIZE, values["BN"]),)

    kernel[grid](a, b, c, SIZE, SIZE, SIZE, *a.stride(), *b.stride(), *c.stride(), **config)


def repeat(work: Work) -> None:
    for _ in range(CALLS):
        work()


def compare_launches(build: Path, row: dict[str, str], a: Any, b: Any) -> None:
    config = {key: int(x) for key, x in (word.split("=") for word in row["parameters"].split())}
    library = gemmery.load(next(build.glob(f"*/kernels/{row['kernel']}.so")))
    ours, theirs = torch.empty_like(a), torch.empty_like(a)
    works = (
        lambda: library.gemm(a, b, out=ours),
        lambda: launch(matmul.fn, a, b, theirs, **config),
    )
    graphs = [captured(partial(repeat, work)) for work in works]
    own, reference = (total / CALLS for total in microseconds_by_turns(graphs))
    print(
        f"{row['parameters']}: {own:.1f} us, and {reference:.1f} us from Triton "
        f"({own / reference - 1:+.1%}); the same bits: {torch.equal(ours, theirs)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    jobs = parser.parse_args().jobs
    with tempfile.TemporaryDirectory() as folder:
        build = Path(folder, "build")
        os.environ["TRITON_CACHE_DIR"] = f"{folder}/triton"
        sweep = f"sweep={HERE / 'triton_matmul.yaml'}", f"build={build}", f"-j{jobs}", "bench"
        began = time.monotonic()
        subprocess.run([sys.executable, "-m", "SCons", "-Q", *sweep], cwd=HERE.parent, check=False)
        ours = time.monotonic() - began
        print(f"Gemmery tuned and verified {len(matmul.configs)} configs in {ours:.1f} s, -j{jobs}")

        a, b = (torch.randn(SIZE, SIZE, dtype=torch.bfloat16, device="cuda") for _ in range(2))
        with next(build.glob("*/triton_matmul/results.csv")).open() as file:
            rows = [row for row in csv.DictReader(file) if row["status"] == "ok"]
        for row in sorted(rows, key=lambda row: float(row["latency_ms"]))[:COMPARED]:
            compare_launches(build, row, a, b.T)

        os.environ["TRITON_CACHE_DIR"] = f"{folder}/cold"
        matmul.fn.device_caches.clear()
        began = time.monotonic()
        launch(matmul, a, b.T, torch.empty_like(a))
        torch.cuda.synchronize()
        theirs = time.monotonic() - began
        print(f"triton.autotune took {theirs:.1f} s, or {theirs / ours:.2f} times as long")
        print(f"It chose {matmul.best_config}")


if __name__ == "__main__":
    main()
