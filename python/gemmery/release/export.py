"""A kernel as one source file that needs nothing of Gemmery's."""

import shlex
from pathlib import Path

from gemmery.codegen.sources import SourceTree
from gemmery.toolchains.toolchain import Toolchain


def exported_source(name: str, header: str, sources: SourceTree, toolchain: Toolchain) -> str:
    command = [Path(toolchain.compiler).name, *toolchain.flags, "-shared", name + toolchain.suffix]
    return (
        f"// {shlex.join([*command, '-o', f'{name}.so'])}\n"
        "// That command builds this file into a library with the C ABI below.\n"
        f"{sources.amalgamate(header)}"
    )
