"""Exports a kernel as one source file that builds without Gemmery."""

import shlex
from contextlib import suppress
from pathlib import Path

from gemmery.codegen.remedies import has_lean_headers
from gemmery.codegen.sources import SourceTree
from gemmery.toolchains.dependencies import FileView
from gemmery.toolchains.flag_steps import FlagsByStep
from gemmery.toolchains.flags import FILE_OPTIONS, options_in
from gemmery.toolchains.pytorch import ALL_OF_PYTORCH
from gemmery.toolchains.toolchain import KERNELS, Toolchain, parts_of

_LONGEST_COMMAND = 1 << 20
_SECOND_LINE = "// That command builds this file into a library with the C ABI below.\n"


def exported_source(
    name: str, header: str, flags: FlagsByStep, view: FileView, toolchain: Toolchain
) -> str:
    """Return the source with the headers of -I folders pasted in, but not those of -isystem."""
    own = [folder for folder, option in flags.searched.items() if option in ("-I", "-iquote")]
    tree = SourceTree(view, [KERNELS, *own])
    forced = [file for file in flags.forced if view.locate(file)]
    compile_flags = [
        word
        for option, value in options_in(flags.compile)
        if not (option in FILE_OPTIONS and value in forced)
        for word in filter(None, (option, value))
    ]
    libraries = [word for word in flags.archives if not word.startswith("-")]
    file = name + toolchain.suffix
    compiler = Path(toolchain.compiler).name
    own_flags = [*flags.in_place(compile_flags), *[ALL_OF_PYTORCH] * has_lean_headers(header, ())]
    commands = [
        [compiler, *toolchain.part_flags(part, language, own_flags), file, "-o", f"{name}.{part}.o"]
        for part, language in parts_of(header).items()
        if part != "0"  # A C entry's part needs no flag, so it joins the last command.
    ]
    wraps = [f"-Wl,{word}" for word in flags.archives if word.startswith("--wrap=")]
    last = [
        compiler, *toolchain.flags_with(own_flags), "-shared", file,
        *["-x", "c", file, "-x", "none"] * ("0" in parts_of(header)),
        *(command[-1] for command in commands), *flags.in_place(libraries),
        *toolchain.forward_to_link([*flags.link, *wraps]), "-o", f"{name}.so",
    ]  # fmt: skip
    line = " && ".join(map(shlex.join, [*commands, last]))
    return f"// {line}\n{_SECOND_LINE}{tree.amalgamate(header, forced)}"


def is_export(path: Path) -> bool:
    """Whether `export` wrote a file under this very name."""
    with suppress(OSError), path.open(errors="replace") as file:
        command = file.readline(_LONGEST_COMMAND)
        return f" {path.name} " in command and file.readline(len(_SECOND_LINE)) == _SECOND_LINE
    return False
