"""What the build needs to know about a compiler."""

import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gemmery.errors import BuildError
from gemmery.files import digest

OUTPUT = "output"


@dataclass(frozen=True)
class Resources:
    """What a kernel takes of a GPU, where the compiler says."""

    registers: int | None = None
    shared_bytes: int | None = None
    spill_bytes: int | None = None


@dataclass(frozen=True)
class CompileRequest:
    """One compiler run, complete in itself: it needs no folder of the build's."""

    compiler: str
    identity: str
    arguments: tuple[str, ...]
    files: Mapping[str, str | bytes]

    @property
    def key(self) -> str:
        return digest(self.identity, self.arguments, self.files)


@dataclass(frozen=True)
class Toolchain:
    compiler: str
    identity: str  # versions, never paths: a symlink to the compiler is the same compiler
    suffix: str  # of a source file
    language: tuple[str, ...]  # makes the compiler take a header as a source file
    flags: tuple[str, ...]
    portable_flags: tuple[str, ...]  # for code that runs before the processor has been checked
    link_flags: tuple[str, ...]
    release_link_flags: tuple[str, ...]
    read_resources: Callable[[str], Resources] = lambda log: Resources()
    unit_flag: str = (
        ""  # before a name that is unique among a release's objects, where one is needed
    )

    def library_arguments(self, source: str, output: str = OUTPUT) -> tuple[str, ...]:
        return (*self.flags, "-shared", *self.language, source, *self.link_flags, "-o", output)

    def request(self, arguments: Sequence[str], files: Mapping[str, str | bytes]) -> CompileRequest:
        return CompileRequest(self.compiler, self.identity, ("-Ikernels", *arguments), files)


def find_program(*candidates: str | None) -> str | None:
    found = next(filter(None, map(shutil.which, filter(None, candidates))), None)
    return found and str(Path(found).absolute())


def ask(*command: str) -> str:
    """A compiler's answer to a question about itself."""
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise BuildError(f"`{' '.join(command)}` failed: {result.stderr.strip()}")
    return result.stdout + result.stderr
