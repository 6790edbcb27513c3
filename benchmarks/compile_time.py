"""Each shipped kernel's compile time, one at a time, over that of an empty nvcc library."""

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
    settings, progress = Settings(sweep="bf16_rcr", arch="sm_90a"), Progress()
    selection = select(settings, Path(), progress)
    steps = Steps(settings, selection, Path(), progress)
    toolchain, run_compiler = steps.toolchain, LocalCompiler(progress, threading.Event())

    def timed(request: CompileRequest) -> tuple[float, int]:
        began = time.perf_counter()
        compiled = run_compiler(request)
        if compiled.output is None:
            raise SystemExit(compiled.log)
        return time.perf_counter() - began, len(compiled.output)

    bare = (toolchain.flags[0], "-shared", "-Xcompiler=-fPIC", "empty.cu", "-o", OUTPUT)
    empties, kernels = [], []
    for index, kernel in enumerate(selection.kernels):
        if index % 5 == 0:
            empties.append(timed(toolchain.request(bare, {"empty.cu": ""}))[0])
        header = render_header(kernel, selection.arch)
        files = {"kernel.hpp": header, **steps.sources.staged(header)}
        kernels.append(timed(toolchain.request(toolchain.library_arguments("kernel.hpp"), files)))
    empty = statistics.median(empties)
    seconds, sizes = zip(*kernels, strict=True)
    print(f"{toolchain.identity}\nAn empty library takes {empty:.2f} s.")
    for label, value in (("median", statistics.median(seconds)), ("slowest", max(seconds))):
        print(f"The {label} of {len(kernels)} kernels takes {value:.2f} s: {value / empty:.2f}x.")
    print(f"The largest library has {max(sizes) / 1000:.0f} KB.")


if __name__ == "__main__":
    main()
