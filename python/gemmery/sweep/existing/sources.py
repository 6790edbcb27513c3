"""Reads a kernel block's `source`, which is one file or several."""

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gemmery.archs import Arch
from gemmery.errors import InputError
from gemmery.files import user_path
from gemmery.sweep.documents import Entry, in_package

GPU_SUFFIXES = (".cu", ".cuh", ".hip")
_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl")
_COMMENT_OR_STRING = re.compile(r'//(?:\\\n|.)*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\\n])*"|\'\\?.\'')
_DEVICE_CODE = re.compile(r"\b__(global|device|constant)__\b|<<<")


def without_comments(code: str) -> str:
    """Remove comments and string literals. A _Pragma's string stays, since it may use macros."""
    return _COMMENT_OR_STRING.sub(
        lambda found: found[0] if code.endswith("_Pragma(", 0, found.start()) else " ", code
    )


@dataclass(frozen=True)
class Source:
    path: Path
    included_as: str  # its path from the folder that holds all the sources

    @functools.cached_property
    def code(self) -> str:
        return without_comments(self.path.read_text(errors="replace"))

    @property
    def is_header(self) -> bool:
        return self.path.suffix.lower() in _HEADER_SUFFIXES

    def language(self, arch: Arch) -> str:
        """Say how a build system would compile the file: as "c", "host" C++ or "gpu" code."""
        has_device_code = self.path.suffix.lower() in GPU_SUFFIXES or _DEVICE_CODE.search(self.code)
        if has_device_code and arch.kind != "cpu":
            return "gpu"
        return "c" if self.path.suffix == ".c" else "host"


def read_sources(entry: Entry) -> list[Source]:
    paths = list(dict.fromkeys(map(_path, entry.items())))
    if not paths:
        raise entry.error("it is empty")
    if len(paths) > 1 and any(path.suffix == ".py" for path in paths):
        raise entry.error("a Triton kernel has one source, which may import others")
    root = common_folder(paths)
    sources = [Source(path, str(path.relative_to(root))) for path in paths]
    if any(not x.included_as.isprintable() or re.search(r'["\\]', x.included_as) for x in sources):
        raise entry.error("an #include cannot name this file; rename it")
    return sources


def common_folder(paths: Sequence[Path]) -> Path:
    return Path(os.path.commonpath([path.parent for path in paths]))


def _path(entry: Entry) -> Path:
    if not entry.text().isprintable():
        raise entry.error("an #include cannot name this file; rename it")
    try:
        path = (Path(entry.source).parent / user_path(in_package(entry.text()))).absolute()
    except InputError as error:
        raise entry.error(str(error)) from None
    if not path.is_file():
        raise entry.error(f"there is no file {str(path)!r}")
    return path.parent.resolve() / path.name


def holder_of(function: str, sources: Sequence[Source]) -> Source:
    """Find the source that defines a function, or else the first that names it, or the first."""
    name = re.escape(function.partition("<")[0].rpartition(":")[2].strip())
    definition = rf"[\w>*&)]\s*\b{name}\s*\([^;{{}}]*\)[\w\s:<>,&*-]*\{{"
    for pattern in (definition, rf"\b{name}\b") if len(sources) > 1 else ():
        if found := [each for each in sources if re.search(pattern, each.code)]:
            return found[0]
    return sources[0]
