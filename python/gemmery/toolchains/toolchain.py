"""Describes a compiler, and a request to run it."""

import re
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gemmery.errors import BuildError
from gemmery.toolchains.flags import FORWARDING

# The names of files in a compile's scratch folder. A rule is a dependency file in make's syntax.
KERNELS, OBJECT, LIBRARY, RULE = "kernels", "object.o", "library.so", "dependencies.d"
ASSEMBLER_RULE = "assembler.d"


def is_host_only(source: str) -> bool:
    return "\n// The rest is only host code.\n" in source


def parts_of(source: str) -> dict[str, str]:
    """Return the languages of the further compiles that a header asks for, by their numbers.

    Each sets GEMMERY_PART to its number, and all the objects are linked into one.
    """
    listed = re.search(r"^// This file is also compiled as these parts: (.*)", source, re.MULTILINE)
    return dict(word.split("=") for word in listed[1].split()) if listed else {}


def has_sanitizer(flags: Sequence[str]) -> bool:
    return any(flag.startswith("-fsanitize=") for flag in flags)


@dataclass(frozen=True)
class Resources:
    """The GPU resources that a kernel uses, as far as the compiler reports them."""

    registers: int | None = None
    shared_bytes: int | None = None
    spill_bytes: int | None = None
    compiler_note: str | None = None  # a performance warning from the compiler


@dataclass(frozen=True)
class CompileRequest:
    """A compile, a link or both. Without `links`, it is self-contained and can run remotely."""

    compiler: str
    linker: str
    files: Mapping[str, bytes] = field(default_factory=dict)
    links: Mapping[str, Path] = field(default_factory=dict)  # folders that are read in place
    source: str = ""
    compile: tuple[str, ...] = ()  # the arguments that make OBJECT
    parts: tuple[tuple[str, ...], ...] = ()  # compiles whose objects are linked into OBJECT
    searched: tuple[str, ...] = ()  # the include folders
    public_symbols: tuple[str, ...] = ()  # if given, all other symbols are made local
    archives: tuple[str, ...] = ()  # static libraries to link into OBJECT first
    link: tuple[str, ...] = ()  # the arguments that make LIBRARY
    users_link_flags: tuple[str, ...] = ()  # the libraries that these name are dependencies
    debug: bool = False

    @property
    def commands(self) -> list[list[str]]:
        compiles = ((self.compiler, arguments) for arguments in (self.compile, *self.parts))
        steps = *compiles, (self.linker, self.link)
        return [[program, *arguments] for program, arguments in steps if arguments]


@dataclass(frozen=True)
class Toolchain:
    compiler: str
    linker: str  # a compiler too, which knows the C++ runtime
    identity: str  # versions, never paths: a symlink to the compiler is the same compiler
    suffix: str  # of a source file
    language: tuple[str, ...]  # makes the compiler take a header as a source file
    flags: tuple[str, ...]
    link_flags: tuple[str, ...]
    release_link_flags: tuple[str, ...]
    # These replace all other flags for code that runs before the processor's features are checked.
    portable_flags: tuple[str, ...] | None = None
    read_resources: Callable[[str], Resources] = lambda log: Resources()
    forward_to_link: Callable[[Sequence[str]], Sequence[str]] = list  # link flags for `compiler`
    variables: tuple[str, ...] = ()  # environment variables and tools that affect the output
    assembler_listing: tuple[str, ...] = ()  # flags that make the assembler write ASSEMBLER_RULE
    host_language: tuple[str, ...] = ()  # a quicker `language`, for a source with no device code
    sanitizer_flags: tuple[str, ...] = ()  # what a link with -fsanitize needs besides
    part_identity: tuple[str, ...] = ()  # flags that keep a part's symbols apart, by its number

    def compile_arguments(
        self, source: str, users_flags: Sequence[str], portable: bool = False
    ) -> tuple[str, ...]:
        flags = (portable and self.portable_flags) or self.flags_with(users_flags)
        listing = *self.assembler_listing, "-MD", "-MF", RULE
        return f"-I{KERNELS}", *flags, *listing, "-c", *self.language, source, "-o", OBJECT

    def flags_with(self, users_flags: Sequence[str]) -> tuple[str, ...]:
        """Add the user's flags. Of two standards or levels the last counts, or nvcc would warn."""
        flags = [*self.flags, *users_flags]
        for spellings in (("-std=c++", "-std=gnu++"), "-O"):
            given = [i for i, flag in enumerate(flags) if flag.startswith(spellings)]
            for index in [i for i in given if not FORWARDING.fullmatch(flags[i - 1])][-2::-1]:
                del flags[index]
        return tuple(flags)

    def part_flags(self, number: str, language: str, users_flags: Sequence[str]) -> tuple[str, ...]:
        flags = (*self.flags_with(users_flags), f"-DGEMMERY_PART={number}", "-c")
        if language == "c":
            return *(flag for flag in flags if not re.match(r"-std=.*\+\+", flag)), "-x", "c"
        own = (flag.format(number) for flag in self.part_identity)
        return *flags, *own, *((language == "host" and self.host_language) or self.language)

    def part_arguments(
        self, source: str, number: str, language: str, users_flags: Sequence[str]
    ) -> tuple[str, ...]:
        listing = *self.assembler_listing, "-MD", "-MF", RULE
        flags = self.part_flags(number, language, users_flags)
        return f"-I{KERNELS}", *listing, *flags, source, "-o", f"part_{number}.o"

    def link_arguments(self, users_flags: Sequence[str]) -> tuple[str, ...]:
        return "-shared", OBJECT, *self.linking(users_flags, self.link_flags), "-o", LIBRARY

    def linking(self, users_flags: Sequence[str], own_flags: Sequence[str]) -> tuple[str, ...]:
        """Join a link's flags. A sanitizer needs its runtime, and the symbols for its reports."""
        if not has_sanitizer(users_flags):
            return *users_flags, *own_flags
        return *users_flags, *self.sanitizer_flags, *(f for f in own_flags if f != "-Wl,-s")

    def request(self, **fields: Any) -> CompileRequest:
        return CompileRequest(self.compiler, self.linker, **fields)


def find_program(*candidates: str | None) -> str | None:
    found = next(filter(None, map(shutil.which, filter(None, candidates))), None)
    return found and str(Path(found).absolute())


def program_output(*command: str) -> str:
    """Run a short command, such as `nvcc --version`, and return its stdout and stderr."""
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise BuildError(f"`{' '.join(command)}` failed: {result.stderr.strip()}")
    return result.stdout + result.stderr
