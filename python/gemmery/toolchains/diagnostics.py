"""Extracts errors, warnings and missing files from a compiler's log."""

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
    """Return the first errors with their source lines and notes, or else the end of the log."""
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
    """List the warnings. The one about serialised wgmma is reported through Resources instead."""
    return re.findall(r".*(?:\bwarning\b|Performance Loss(?!: wgmma)).*", log)


def missing_headers(log: str) -> list[str]:
    return ["".join(spellings) for spellings in _MISSING_FILE.findall(log)]
