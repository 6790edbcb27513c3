"""`gemmery inspect`: shows kernels' resource use and disassembly."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from gemmery.commands.build import build_kernels, steps_for
from gemmery.pipeline.settings import parse_variable, switch
from gemmery.pipeline.steps import Steps
from gemmery.sweep.existing.family import ExistingFamily
from gemmery.sweep.expansion import Kernel
from gemmery.toolchains.disassembly import code_from, disassemble

_COMPILERS_HEADERS = ("/usr/include/", "/include/c++/", "/lib/gcc/", "/lib/clang/")


def main(given: Mapping[str, str]) -> int:
    variables = dict(given)
    is_whole = parse_variable("all", variables.pop("all", "") or "0", switch)
    steps = listed = steps_for(variables)
    build_kernels(variables, steps)
    # Only line information tells a cpu kernel from the wrapper that it was inlined into.
    if steps.selection.arch.kind == "cpu" and not (is_whole or steps.settings.debug):
        variables |= {"debug": "1", "arch": "cpu"}
        build_kernels(variables, listed := steps_for(variables))
    for kernel in steps.selection.kernels:
        built = steps.libraries.built(kernel)
        used = {"library_bytes": built.path.stat().st_size, **vars(built.resources)}
        print(kernel.name)
        print(", ".join(f"{name} {value}" for name, value in used.items() if value is not None))
        print(_listing(listed, kernel, is_whole))
    return 0


def _listing(steps: Steps, kernel: Kernel, is_whole: bool) -> str:
    arch, library = steps.selection.arch, steps.libraries.built(kernel).whole()
    if arch.kind == "cpu" and not is_whole:
        own = code_from(library, steps.toolchain, partial(_is_own, steps, kernel))
        return own or "No code is left of the kernel's own source; all=1 shows the whole library."
    return disassemble(library, arch, steps.toolchain, "" if is_whole else kernel.name)


def _is_own(steps: Steps, kernel: Kernel, file: Path) -> bool:
    """Whether a file is the kernel's own source, rather than Gemmery's or the compiler's."""
    if file.name == f"{kernel.name}.hpp":
        return not isinstance(kernel.family, ExistingFamily)
    is_common = any(file.is_relative_to(root / "common") for root in steps.kernel_roots)
    is_compilers = any(part in str(file) for part in _COMPILERS_HEADERS)
    return file.is_file() and not is_common and not is_compilers
