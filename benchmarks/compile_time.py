"""Each shipped kernel's compile time, one at a time. On NVIDIA, beside an empty library's."""

import argparse
import os
import statistics
import threading
import time
from pathlib import Path

from gemmery.codegen.headers import render_header
from gemmery.progress import Progress
from gemmery.run.selection import select
from gemmery.run.settings import Settings
from gemmery.run.steps import Steps
from gemmery.toolchains.compiling import LocalCompiler
from gemmery.toolchains.toolchain import OUTPUT, CompileRequest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", nargs="?", default="sm_90a")
    settings, progress = Settings(sweep="bf16_rcr", arch=parser.parse_args().arch), Progress()
    selection = select(settings, Path(), progress)
    steps = Steps(settings, selection, Path(), progress)
    toolchain, run_compiler = steps.toolchain, LocalCompiler(progress, threading.Event())

    def timed(request: CompileRequest) -> tuple[float, float, int]:
        """Seconds, seconds of CPU, and bytes."""
        began, used = time.perf_counter(), sum(os.times()[2:4])
        compiled = run_compiler(request)
        if compiled.output is None:
            raise SystemExit(compiled.log)
        return time.perf_counter() - began, sum(os.times()[2:4]) - used, len(compiled.output)

    bare = (toolchain.flags[0], "-shared", "-Xcompiler=-fPIC", "empty.cu", "-o", OUTPUT)
    empties, kernels = [], []
    for index, kernel in enumerate(selection.kernels):
        if index % 5 == 0 and selection.arch.kind == "nvidia":
            empties.append(timed(toolchain.request(bare, {"empty.cu": ""}))[0])
        header = render_header(kernel, selection.arch)
        files = {"kernel.hpp": header, **steps.sources.staged(header)}
        kernels.append(timed(toolchain.request(toolchain.library_arguments("kernel.hpp"), files)))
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
