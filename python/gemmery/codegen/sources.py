"""Follows #include lines by scanning the text, without evaluating any #if."""

import codecs
import json
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from gemmery.toolchains.dependencies import FileView, probes_in

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include(?:_next)?[ \t]*(["<])([^">\n]+)[">].*$', re.MULTILINE)
_DIRECTIVE = re.compile(r"\s*#\s*(if|el|endif|pragma\s+once)")
_GUARD = re.compile(
    r"\A(?:\s|//[^\n]*\n|/\*(?:[^*]|\*(?!/))*\*/)*(#\s*ifndef\s+(\w+)).*\s*#\s*define\s+\2\b"
)


def read_source(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")


def with_real_path(content: bytes, path: str) -> bytes:
    """Prepend a #line, so that debug information names the real file and not the scratch copy."""
    line = f"#line 1 {json.dumps(path, ensure_ascii=False)}\n"
    return os.fsencode(line) + content.removeprefix(codecs.BOM_UTF8)


class SourceTree:
    """Reads and caches source files, by the names that they have in a compile's scratch folder."""

    def __init__(self, view: FileView, searched: Sequence[str]) -> None:
        self._view, self._searched = view, searched
        self._contents: dict[str, bytes] = {}

    def content(self, name: str) -> bytes:
        name = self._view.normalized(name)
        if name not in self._contents:
            self._contents[name] = Path(self._view.locate(name) or name).read_bytes()
        return self._contents[name]

    def _text(self, name: str) -> str:
        return self.content(name).decode("utf-8-sig", errors="replace")

    def find(self, spelling: str, beside: Iterable[str] = ()) -> list[str]:
        """List the files that an #include may mean, in the compiler's search order."""
        names = (posixpath.join(folder, spelling) for folder in (*beside, *self._searched))
        return [name for name in map(self._view.normalized, names) if self._view.locate(name)]

    def reached_from(self, text: str, names: Iterable[str] = ()) -> set[str]:
        """Collect `names` and all that they or `text` include, or test with __has_include."""
        reached: set[str] = set()
        pending = [*names, *self._included_by(text, [])]
        while pending:
            if (name := pending.pop()) not in reached and self._view.locate(name):
                reached.add(name)
                pending += self._included_by(self._text(name), [posixpath.dirname(name)])
        return reached

    def _included_by(self, text: str, beside: Sequence[str]) -> list[str]:
        spellings = (*(found[1] for found in _INCLUDE.findall(text)), *probes_in(text.encode()))
        return [name for spelling in spellings for name in self.find(spelling, beside)]

    def amalgamate(self, text: str, forced: Sequence[str] = ()) -> str:
        """Return the text with its includes pasted in, after the files in `forced`."""
        # For each open conditional, the files that are sure to have been pasted within it.
        scopes: list[set[str]] = [set()]

        def include(name: str, chain: tuple[str, ...]) -> list[str]:
            if name in chain or any(name in scope for scope in scopes):
                return []
            body = self._text(name)
            says_once = re.search(r"^\s*#\s*pragma\s+once", body, re.MULTILINE)
            if says_once or _GUARD.match(body):
                scopes[-1].add(name)
            lines = paste(body, (*chain, name))
            guard = "PASTED_" + re.sub(r"\W", "_", name).upper()
            return (
                [f"#ifndef {guard}", f"#define {guard}", *lines, "#endif"] if says_once else lines
            )

        def paste(text: str, chain: tuple[str, ...]) -> list[str]:
            lines, guard = [], _GUARD.match(text)
            opened: list[bool] = []  # for each open conditional, whether it has a scope
            for line in text.splitlines():
                directive = found[1] if (found := _DIRECTIVE.match(line)) else ""
                if directive == "if":
                    opened.append(not (guard and line.strip().startswith(guard[1])))
                    scopes.extend([set()] if opened[-1] else [])
                elif directive == "el" and opened and opened[-1]:
                    scopes[-1] = set()
                elif directive == "endif" and opened and opened.pop():
                    scopes.pop()
                names = []
                if included := _INCLUDE.match(line):
                    beside = map(posixpath.dirname, chain[-1:] if included[1] == '"' else ())
                    names = self.find(included[2], beside)
                if names:
                    lines += include(names[0], chain)
                elif not directive.startswith("pragma"):
                    lines.append(line)
            return lines

        first = [line for name in forced for line in include(name, ())]
        return "\n".join([*first, *paste(text, ())]) + "\n"
