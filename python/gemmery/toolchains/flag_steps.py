"""Sorts a user's flags by build step: the compile, the partial link, or the final link."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gemmery.toolchains.dependencies import OUTSIDE
from gemmery.toolchains.flags import FILE_OPTIONS, SEARCH_OPTIONS, is_library_file, options_in
from gemmery.toolchains.toolchain import has_sanitizer

_FOR_THE_LINK = re.compile(r"-(static-lib.*|shared-lib.*|rdynamic|s|fuse-ld=.*)")
_FOR_BOTH = re.compile(
    r"-(f(no-)?(sanitize|openmp|profile).*|pthread|pg|-coverage|stdlib=.*|-sysroot=.*|-gcc-.*|B.+)"
)
_TO_THE_LINKER = re.compile(r"(?:-Wl,|-Xlinker[= ]|--linker-options[= ])(.*)")
_TO_THE_HOST_COMPILER = re.compile(r"(?:-Xcompiler|--compiler-options)[= ](.*)")


@dataclass
class FlagsByStep:
    """A user's flags, with folders and static libraries mounted in the scratch folder.

    No real path then reaches nvcc's shell or the output, and two checkouts give the same commands.
    """

    compile: list[str] = field(default_factory=list)
    archives: list[str] = field(default_factory=list)  # linked into the kernel's own object
    link: list[str] = field(default_factory=list)
    mounts: dict[str, Path] = field(default_factory=dict)
    searched: dict[str, str] = field(default_factory=dict)  # include folders, each with its option
    forced: list[str] = field(default_factory=list)  # the files of -include
    shared_libraries: list[Path] = field(default_factory=list)

    @property
    def is_sanitized(self) -> bool:
        return has_sanitizer(self.link)

    def mount(self, path: Path) -> str:
        # Two levels, so that the `..` of one mount is not that of another.
        known = (name for name, mounted in self.mounts.items() if mounted == path)
        name = next(known, f"outside/{len(self.mounts)}/files")
        self.mounts[name] = path
        return name

    def in_place(self, words: Sequence[str]) -> list[str]:
        """Replace mount names with real paths, for a command outside the scratch folder."""
        real = {name: str(path) for name, path in self.mounts.items()}
        return [OUTSIDE.sub(lambda name: real[name[0]], word) for word in words]

    def add_library(self, path: Path) -> None:
        if path.suffix in (".a", ".o"):
            self.archives.append(f"{self.mount(path.parent)}/{path.name}")
        else:
            self.shared_libraries.append(path)
            self.link += [*_library_folder(path.parent), f"-l:{path.name}"]


def split_by_step(flags: Sequence[str]) -> FlagsByStep:
    """Sort flags whose paths are already absolute."""
    steps, options = FlagsByStep(), list(options_in(flags))
    folders = [Path(value) for option, value in options if option == "-L" and value]
    suffixes = [".so", ".a"]
    for option, value in options:
        spelled = option if value is None else f"{option} {value}"
        if option == "-L" and value:
            if not Path(value).is_dir():  # Dask workers may have it
                steps.link += _library_folder(Path(value))
        elif option == "-l" and value:
            names = [value[1:]] if value[0] == ":" else [f"lib{value}{s}" for s in suffixes]
            paths = (folder / name for folder in folders for name in names)
            if path := next(filter(Path.is_file, paths), None):
                steps.add_library(path)
            else:
                steps.link.append(f"-l{value}")
        elif value is None and is_library_file(option):
            steps.add_library(Path(option))
        elif option in SEARCH_OPTIONS and value:
            steps.searched[name := steps.mount(Path(value))] = option
            steps.compile += [option, name]
        elif option in FILE_OPTIONS and value:
            if value.startswith("/"):
                value = f"{steps.mount(Path(value).parent)}/{Path(value).name}"
            steps.forced.append(value)
            steps.compile += [option, value]
        elif forwarded := _TO_THE_LINKER.fullmatch(spelled):
            for word in forwarded[1].split(","):
                if word in ("-Bstatic", "-Bdynamic"):
                    suffixes = [".a"] if word == "-Bstatic" else [".so", ".a"]
                if word.endswith("-whole-archive") or word.startswith("--wrap="):
                    steps.archives.append(word)
                elif word.startswith("/") and word.endswith((".a", ".o")):
                    steps.add_library(Path(word))
                else:
                    steps.link += ["-Xlinker", word]
        elif _FOR_THE_LINK.fullmatch(spelled) or option in ("-z", "-u"):
            steps.link += spelled.split(" ", 1)
        elif not option.startswith("-flto"):  # LTO would delay code generation until the release
            steps.compile += [option] if value is None else [option, value]
            host = _TO_THE_HOST_COMPILER.fullmatch(spelled)
            steps.link += filter(
                _FOR_BOTH.fullmatch, re.split("[, ]", host[1]) if host else [option]
            )
    return steps


def _library_folder(folder: Path) -> list[str]:
    """Add a folder to the link and to the rpath. CUDA's stubs are only for linking."""
    return [f"-L{folder}", *(() if folder.name == "stubs" else ("-Xlinker", f"-rpath={folder}"))]
