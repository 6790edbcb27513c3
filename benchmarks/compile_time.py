"""Each shipped kernel's compile time, one at a time. On NVIDIA, beside an empty library's."""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from gemmery.codegen.headers import render_header
from gemmery.pipeline.compilation import Unit
from gemmery.pipeline.selection import select
from gemmery.pipeline.settings import read_settings
from gemmery.pipeline.steps import Steps
from gemmery.progress import Progress
from gemmery.sweep.expansion import Kernel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", nargs="?", default="sm_90a")
    parser.add_argument("--sweep", default="bf16_rcr")
    parser.add_argument("--only", default="*", help="as scons takes it")
    settings, progress = read_settings(vars(parser.parse_args())), Progress()
    selection = select(settings, Path(), progress)
    steps = Steps(settings, selection, Path(), progress)
    toolchain = steps.toolchain
    steps.compilation.writes_cache = False

    def timed(kernel: Kernel) -> tuple[float, float, int]:
        """Seconds, seconds of CPU, and bytes."""
        header = render_header(kernel, selection.arch)
        unit = Unit(selection.kernel_file(kernel, ".hpp"), header, kernel.name, kernel.flags)
        began, used = time.perf_counter(), sum(os.times()[:4])
        outcome = steps.compilation.compile(unit)
        if outcome.entry is None:
            raise SystemExit(outcome.log)
        return time.perf_counter() - began, sum(os.times()[:4]) - used, len(outcome.entry.library)

    def time_an_empty_library() -> float:
        command = [
            toolchain.compiler,
            toolchain.flags[0],
            "-shared",
            "-Xcompiler=-fPIC",
            "empty.cu",
        ]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "empty.cu").touch()
            began = time.perf_counter()
            subprocess.run(command, cwd=folder, check=True)
            return time.perf_counter() - began

    empties, kernels = [], []
    for index, kernel in enumerate(selection.kernels):
        if index % 5 == 0 and selection.arch.kind == "nvidia":
            empties.append(time_an_empty_library())
        kernels.append(timed(kernel))
    seconds, cpu_seconds, sizes = zip(*kernels, strict=True)
    print(toolchain.identity)
    if empties:
        print(f"An empty library takes {statistics.median(empties):.2f} s.")
    for label, pick in (("median", statistics.median), ("slowest", max)):
        ratio = f": {pick(seconds) / statistics.median(empties):.2f}x" if empties else ""
        taken = f"{pick(seconds):.2f} s{ratio}, and {pick(cpu_seconds):.2f} s of CPU"
        print(f"The {label} of {len(kernels)} kernels takes {taken}.")
    print(f"The largest library has {max(sizes) / 1000:.0f} KB.")


if __name__ == "__main__":
    main()
