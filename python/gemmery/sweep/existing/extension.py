"""Recognises a PyTorch extension by what its sources include."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gemmery.archs import Arch
from gemmery.errors import InputError
from gemmery.sweep.documents import Entry
from gemmery.sweep.existing.sources import Source, without_comments
from gemmery.toolchains.pytorch import PyTorchInstallation, find_pytorch

_DIRECTIVE = re.compile(r'^[ \t]*#[ \t]*(\w+)[ \t]*["<]?([^">\s]*)', re.MULTILINE)
_PYTORCHS = re.compile(r"(torch|ATen|c10)/")
# The ways to register a function with PyTorch or Python, each with the header that defines it.
_REGISTRATIONS = {
    r"\bTORCH_LIBRARY": "torch/library.h",
    r"\bSTABLE_TORCH_LIBRARY": "torch/csrc/stable/library.h",
    r"\bRegisterOperators\b": "ATen/core/op_registration/op_registration.h",
    r"\bPYBIND11_MODULE\b": "pybind11/pybind11.h",
}


@dataclass(frozen=True)
class Extension:
    pytorch: PyTorchInstallation
    flags: Sequence[str]
    is_stable: bool  # it keeps to the stable ABI's tensor
    # PyTorch's headers for each source. They are included before any parameter becomes a macro.
    headers: Mapping[Source, Sequence[str]]


def read_extension(
    origin: Entry, sources: Sequence[Source], folders: Sequence[Path], arch: Arch
) -> Extension | None:
    """Return None unless a source always includes PyTorch, or always names its tensor."""
    scans = {source: _Scan(source.path, folders) for source in sources}
    if not any(scan.headers or scan.names_tensors for scan in scans.values()):
        return None
    try:
        pytorch = find_pytorch()
        flags = pytorch.flags(arch)
    except InputError as error:
        raise origin.error(f"it is a PyTorch extension, and {error}") from None
    code = "\n".join(scan.code for scan in scans.values())
    is_stable = bool(re.search(r"\btorch::stable\b", code))
    is_stable &= not re.search(r"\b(at|torch)::Tensor\b", code)
    headers = {
        source: [*scan.headers, *(h for x, h in _REGISTRATIONS.items() if re.search(x, scan.code))]
        for source, scan in scans.items()
    }
    return Extension(pytorch, flags, is_stable, headers)


class _Scan:
    """Reads what lies outside every #if, in a source and in the user's headers that it includes."""

    def __init__(self, source: Path, folders: Sequence[Path]) -> None:
        self.headers: list[str] = []
        self.names_tensors = False
        self._folders = folders
        self._texts: dict[Path, str] = {}
        self._read(source, is_certain=True)
        self.code = "\n".join(map(without_comments, self._texts.values()))

    def _read(self, path: Path, is_certain: bool) -> None:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        text = self._texts[path] = re.sub(r"//.*|/\*[\s\S]*?\*/", " ", text)
        for keyword, name, code, is_outside in _directives(text):
            if is_certain and is_outside:
                self.names_tensors |= bool(re.search(r"\b(at|torch|stable)::Tensor\b", code))
            if keyword == "include" and _PYTORCHS.match(name):
                self.headers += [name] * (is_certain and is_outside)
            elif keyword == "include":
                found = ((folder / name).resolve() for folder in (path.parent, *self._folders))
                if (
                    header := next(filter(Path.is_file, found), None)
                ) and header not in self._texts:
                    self._read(header, is_certain and is_outside)


def _directives(text: str) -> Iterator[tuple[str, str, str, bool]]:
    """Yield each directive, its first word, the code after it, and whether that is outside any #if.

    An include guard is no #if.
    """
    _, *pieces = _DIRECTIVE.split(text)
    found = list(zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True))
    depth = 0
    if len(found) > 2 and found[0][0] == "ifndef" and found[1][:2] == ("define", found[0][1]):
        depth = -1
    for keyword, name, code in found:
        depth = max(depth + keyword.startswith("if") - (keyword == "endif"), 0)
        yield keyword, name, without_comments(code), depth == 0
