"""Compares the example PyTorch extension, as Gemmery builds and calls it, with PyTorch's own build.

python benchmarks/extension.py [--arch sm_90a]
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils import cpp_extension

import gemmery

EXAMPLE = Path(__file__).parents[1] / "examples/existing/bias_gelu"
ROUNDS, CALLS = 15, 10
Result = TypeVar("Result")


def with_cpu_seconds(build: Callable[[], Result]) -> tuple[Result, float]:
    """Run a build, and count the processor time of the programs that it starts."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    result = build()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return result, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def microseconds(call: Callable[[], Any], is_gpu: bool) -> float:
    began = time.perf_counter() if is_gpu else time.process_time()
    for _ in range(CALLS):
        call()
    if is_gpu:
        torch.cuda.synchronize()
    return ((time.perf_counter() if is_gpu else time.process_time()) - began) / CALLS * 1e6


def main(arch: str, folder: Path) -> None:
    is_gpu = arch != "cpu"
    torch.set_num_threads(1)
    words = [f"sweep={EXAMPLE}/bias_gelu.yaml", f"arch={arch}", "dtype=fp32", "max_kernels=1"]
    command = [sys.executable, "-m", "SCons", "-Q", *words, f"build={folder}", "kernels"]
    _, ours = with_cpu_seconds(lambda: subprocess.run(command, check=True, cwd=EXAMPLE.parents[2]))
    source, flags = EXAMPLE / f"bias_gelu.{'cu' if is_gpu else 'cpp'}", ["-O3", "-march=native"]
    module, theirs = with_cpu_seconds(
        lambda: cpp_extension.load("theirs", [str(source)], flags, build_directory=str(folder))
    )
    print(f"One build takes {ours:.1f} s of processor time, and PyTorch's takes {theirs:.1f} s.")

    library = gemmery.load(next(folder.glob("*/kernels/*.so")))
    x = torch.randn(16384 if is_gpu else 256, 1024, device="cuda" if is_gpu else "cpu")
    calls = (lambda: library.run("bias_gelu", x=x)), (lambda: module.bias_gelu(x))
    torch.testing.assert_close(calls[0](), calls[1]())
    rounds = [[microseconds(call, is_gpu) for call in calls] for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"A call on {tuple(x.shape)} takes {ours:.0f} µs, and a direct one takes {theirs:.0f} µs."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="cpu")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().arch, Path(scratch))
