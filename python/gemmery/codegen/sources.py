"""Follows quoted includes through the `kernels` folders."""

import json
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"\n]+)".*$', re.MULTILINE)


@dataclass(frozen=True)
class Source:
    name: str  # as included, from a `kernels` folder
    path: Path
    text: str


def read_source(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")


class SourceTree:
    """Reads each file once, so a build compiles what it hashed, whatever is saved meanwhile."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = roots
        self._sources: dict[str, Source | None] = {}
        self._closures: dict[tuple[str, ...], list[Source]] = {}

    def find(self, name: str, includer: str = "") -> Source | None:
        """Beside the includer first, as the compiler looks. None for a system header."""
        for candidate in (posixpath.join(posixpath.dirname(includer), name), name):
            candidate = posixpath.normpath(candidate)
            if candidate not in self._sources:
                inside = not candidate.startswith(("/", "../"))
                paths = (root / candidate for root in self._roots if inside)
                path = next((path for path in paths if path.is_file()), None)
                self._sources[candidate] = (
                    Source(candidate, path, read_source(path)) if path else None
                )
            if source := self._sources[candidate]:
                return source
        return None

    def included_by(self, text: str) -> list[Source]:
        """Every file that the text reaches, whatever the conditionals around the includes."""
        direct = tuple(_INCLUDE.findall(text))
        if direct not in self._closures:
            reached: dict[str, Source] = {}
            pending = [(name, "") for name in direct]
            while pending:
                source = self.find(*pending.pop())
                if source and source.name not in reached:
                    reached[source.name] = source
                    pending += [(name, source.name) for name in _INCLUDE.findall(source.text)]
            self._closures[direct] = [reached[name] for name in sorted(reached)]
        return self._closures[direct]

    def staged(self, text: str, *, real_paths: bool = False) -> dict[str, str]:
        """The included files, by their paths in a compiler's scratch folder."""
        return {
            f"kernels/{source.name}": locate(source.text, source.path)
            if real_paths
            else source.text
            for source in self.included_by(text)
        }

    def amalgamate(self, text: str) -> str:
        """The text with its includes pasted in."""
        everywhere: set[str] = set()

        def paste(text: str, includer: str, conditional: bool, chain: tuple[str, ...]) -> str:
            lines, depth = [], 0
            for line in text.splitlines():
                directive = re.match(r"\s*#\s*(if|endif|pragma\s+once)", line)
                if directive and directive[1].startswith("pragma"):
                    continue
                if directive and not line.startswith("#ifndef GEMMERY_"):  # those hold in an export
                    depth = depth + 1 if directive[1] == "if" else max(depth - 1, 0)
                include = _INCLUDE.match(line)
                source = self.find(include[1], includer) if include else None
                if source is None:
                    lines.append(line)
                elif source.name not in everywhere and source.name not in chain:
                    # A file pasted under a condition may be needed again, so it gets a guard.
                    maybe = conditional or depth > 0
                    if not maybe:
                        everywhere.add(source.name)
                    body = paste(source.text, source.name, maybe, (*chain, source.name))
                    guard = "PASTED_" + re.sub(r"\W", "_", source.name).upper()
                    lines += [f"#ifndef {guard}", f"#define {guard}", body, "#endif"]
            return "\n".join(lines)

        return paste(text, "", False, ()) + "\n"


def locate(text: str, path: Path) -> str:
    """Makes line information point at the real file rather than at a scratch copy."""
    return f"#line 1 {json.dumps(str(path), ensure_ascii=False)}\n{text}"
