"""`gemmery inspect`: shows kernels' resource use and disassembly."""

from collections.abc import Mapping

from gemmery.commands.build import build_kernels, steps_for
from gemmery.toolchains.disassembly import disassemble


def main(variables: Mapping[str, str]) -> int:
    steps = steps_for(variables)
    build_kernels(variables, steps)
    for kernel in steps.selection.kernels:
        built = steps.libraries.built(kernel)
        used = {"library_bytes": built.path.stat().st_size, **vars(built.resources)}
        print(kernel.name)
        print(", ".join(f"{name} {value}" for name, value in used.items() if value is not None))
        print(disassemble(built.path, steps.selection.arch, steps.toolchain))
    return 0
