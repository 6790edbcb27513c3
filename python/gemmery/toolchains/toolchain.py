"""Describes a compiler, and a request to run it."""

import re
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gemmery.errors import BuildError

# The names of files in a compile's scratch folder. A rule is a dependency file in make's syntax.
KERNELS, OBJECT, LIBRARY, RULE = "kernels", "object.o", "library.so", "dependencies.d"
C_OBJECT, C_RULE = "c_part.o", "c_part.d"
ASSEMBLER_RULE = "assembler.d"


def is_host_only(source: str) -> bool:
    return "\n// The rest is only host code.\n" in source


def has_c_part(source: str) -> bool:
    """Whether a header must also be compiled as C, and the two objects linked into one."""
    return source.startswith("#ifndef __cplusplus\n")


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
    compile_c: tuple[str, ...] = ()  # the arguments that make C_OBJECT, to be linked into OBJECT
    searched: tuple[str, ...] = ()  # the include folders
    public_symbols: tuple[str, ...] = ()  # if given, all other symbols are made local
    archives: tuple[str, ...] = ()  # static libraries to link into OBJECT first
    link: tuple[str, ...] = ()  # the arguments that make LIBRARY
    users_link_flags: tuple[str, ...] = ()  # the libraries that these name are dependencies
    debug: bool = False

    @property
    def commands(self) -> list[list[str]]:
        compiles = (self.compiler, self.compile), (self.compiler, self.compile_c)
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

    def compile_arguments(
        self, source: str, users_flags: Sequence[str], portable: bool = False
    ) -> tuple[str, ...]:
        flags = (portable and self.portable_flags) or (*self.flags, *users_flags)
        listing = *self.assembler_listing, "-MD", "-MF", RULE
        return f"-I{KERNELS}", *flags, *listing, "-c", *self.language, source, "-o", OBJECT

    def c_arguments(self, source: str, users_flags: Sequence[str]) -> tuple[str, ...]:
        flags = (flag for flag in (*self.flags, *users_flags) if not re.match(r"-std=.*\+\+", flag))
        listing = *self.assembler_listing, "-MD", "-MF", C_RULE
        return *flags, *listing, "-c", "-x", "c", source, "-o", C_OBJECT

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
