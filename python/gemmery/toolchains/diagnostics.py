"""Finds what matters in a compiler's log."""

import re

_MOST_LINES = 30
_SOURCE_LINE = re.compile(r"\s*\d*\s*\||\s\s")
_KIND = re.compile(
    r"\b(error|fatal|warning|note|remark|info)( #[\w-]+)?\s*:"
    r"|undefined reference|multiple definition|cannot find",
    re.IGNORECASE,
)
_MISSING_FILE = re.compile(
    r"error: (?:(.+): No such file or directory|'(.+)' file not found)"
    # The assemblers' .incbin and .include.
    r"|Error: (?:file not found: (.+)|can't open (.+) for reading)|Could not find \w+ file '(.+)'"
)
_MOVED_HEADER = re.compile(r"cpu/vector\.hpp|hopper/(ptx|ring|gemm)\.cuh")
_UPGRADE_ADVICE = (
    "{} has moved under kernels/common/. CHANGELOG.md has the command that updates this family, "
    'under "Forks of shipped families".'
)


def errors_in(log: str) -> list[str]:
    """The first errors, each with its source line and its notes. Failing that, the log's end."""
    lines, kept, keeping = log.strip().splitlines(), [], False
    for line in lines:
        if not _SOURCE_LINE.match(line):
            found = _KIND.search(line)
            kind = (found[1] or "error").lower() if found else ""
            keeping = kind in ("error", "fatal") or (keeping and kind == "note")
        if keeping:
            kept.append(line)
    moved = [name for name in missing_headers(log) if _MOVED_HEADER.fullmatch(name)]
    advice = [_UPGRADE_ADVICE.format(name) for name in moved[:1]]
    return (kept[:_MOST_LINES] or lines[-_MOST_LINES:]) + advice


def warnings_in(log: str) -> list[str]:
    """Serialised wgmma is left out, since a library's Resources hold that."""
    return re.findall(r".*(?:\bwarning\b|Performance Loss(?!: wgmma)).*", log)


def missing_headers(log: str) -> list[str]:
    return ["".join(spellings) for spellings in _MISSING_FILE.findall(log)]
