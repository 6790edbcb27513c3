"""Recognises a PyTorch extension by what its sources include."""

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gemmery.archs import Arch
from gemmery.errors import InputError
from gemmery.sweep.documents import Entry
from gemmery.sweep.existing.sources import Source, without_comments
from gemmery.toolchains.pytorch import ALL_OF_PYTORCH, PyTorchInstallation, find_pytorch

_DIRECTIVE = re.compile(r'\n[ \t]*#[ \t]*(\w+)[ \t]*["<]?([^">\s]*)')
_TENSOR = re.compile(r"\b(at|torch|torch::stable)::Tensor\b")
_PYTORCHS = re.compile(r"(torch|ATen|c10)/")
_FUNCTION = re.compile(r"(?<![\w.>])(?<!std::)(\w+)\s*\(", re.ASCII)
# The stand-in headers lack these, or would give them another meaning.
_NEEDS_ALL = re.compile(
    r"\btorch::(autograd|jit|nn|CustomClassHolder)\b|\b(py|pybind11)::class_\b"
    r"|(torch::|[=(,]\s*)tensor\s*\(|\brequires_grad\s*\(\s*[^\s)]"
)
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
    flags += [ALL_OF_PYTORCH] * bool(_NEEDS_ALL.search(code))

    def headers_of(scan: _Scan) -> list[str]:
        headers = [
            *scan.headers,
            *(h for x, h in _REGISTRATIONS.items() if re.search(x, scan.code)),
        ]
        uses_aten = not is_stable and re.search(r"\b(at|torch)::|namespace (at|torch)\b", scan.code)
        names = (name.removesuffix("_") for name in _FUNCTION.findall(scan.code) if uses_aten)
        return [*headers, *pytorch.operator_headers(re.sub("_(out|symint)$", "", x) for x in names)]

    return Extension(pytorch, flags, is_stable, {x: headers_of(scan) for x, scan in scans.items()})


class _Scan:
    """Reads a source and the user's headers that it includes. What lies in an #if may not count."""

    def __init__(self, source: Path, folders: Sequence[Path]) -> None:
        self.headers: list[str] = []  # PyTorch's
        self.names_tensors = False
        self._folders = folders
        self._texts: dict[str, str] = {}
        self._read(str(source), is_certain=True)

    @functools.cached_property
    def code(self) -> str:
        return "\n".join(map(without_comments, self._texts.values()))

    def _read(self, path: str, is_certain: bool) -> None:
        text = self._texts[path] = Path(path).read_text(encoding="utf-8-sig", errors="replace")
        # A large library, such as CUTLASS, must cost little.
        if may_count := is_certain and any(
            word in text for word in ("orch", "ATen", "c10", "at::")
        ):
            text = re.sub(r"//.*|/\*[\s\S]*?\*/", " ", text)
        for keyword, name, code, is_outside in _directives(text):
            if may_count and is_outside:
                self.names_tensors |= bool(_TENSOR.search(without_comments(code)))
            if keyword == "include" and _PYTORCHS.match(name):
                self.headers += [name] * (is_certain and is_outside)
            elif keyword == "include":
                folders = (os.path.dirname(path), *self._folders)  # noqa: PTH120
                paths = (os.path.normpath(f"{folder}/{name}") for folder in folders)
                header = next(filter(os.path.isfile, paths), None)
                if header and header not in self._texts:
                    self._read(header, is_certain and is_outside)


def _directives(text: str) -> Iterator[tuple[str, str, str, bool]]:
    """Yield each directive, its first word, the code after it, and whether that is outside any #if.

    An include guard is no #if.
    """
    _, *pieces = _DIRECTIVE.split(f"\n{text}")
    found = list(zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True))
    depth = 0
    if len(found) > 2 and found[0][0] == "ifndef" and found[1][:2] == ("define", found[0][1]):
        depth = -1
    for keyword, name, code in found:
        depth = max(depth + keyword.startswith("if") - (keyword == "endif"), 0)
        yield keyword, name, code, depth == 0
