"""`gemmery compare`: compares two result files as the `compare` target does, with no build."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from gemmery.compare.timings import Timing, parse_timings
from gemmery.compare.verdicts import compare
from gemmery.errors import BuildError, InputError, unknown
from gemmery.files import user_path, write_atomically
from gemmery.pipeline.settings import read_settings
from gemmery.report.changes import describe
from gemmery.report.markdown import render_markdown
from gemmery.report.terminal import print_changes
from gemmery.results.measurement import FAILURES

_VARIABLES = ("threshold", "only", "markdown")
_COMPARISON = re.compile(r"## `.*` against `.*`\n")


def main(old: str, new: str, given: Mapping[str, str]) -> int:
    """Compare two files. As in a build, a failed kernel is an error even if it failed before."""
    if stray := [name for name in given if name not in _VARIABLES]:
        raise InputError(unknown("variable", stray[0], _VARIABLES))
    variables = dict(given)
    markdown = variables.pop("markdown", "")
    settings = read_settings(variables)
    before, after = _read(old), _read(new)
    if markdown:
        _require_replaceable(user_path(markdown))
    globs = settings.only.split(",")
    after = [row for row in after if any(fnmatchcase(row.kernel, glob) for glob in globs)]
    if not after:
        raise InputError(f"only={settings.only} matches no kernel in {new}")

    comparison = compare(before, after, old, settings.threshold, narrowed=settings.only != "*")
    changes = describe(comparison)
    print_changes(changes, most_rows=None)
    if markdown:
        _write(user_path(markdown), render_markdown(changes, new))
    if comparison.objection:
        raise BuildError(comparison.objection)
    if failed := {row.kernel for row in after if row.status in FAILURES}:
        raise BuildError(f"{len(failed)} of the kernels in {new} failed")
    return 0


def _require_replaceable(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"markdown={path}: it is a folder")
    text = path.read_text(errors="replace") if path.is_file() else ""
    if text.strip() and not _COMPARISON.match(text):
        raise InputError(
            f"markdown={path}: that file exists and holds no earlier comparison, so it is kept; "
            "name another"
        )


def _write(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():  # a pipe or a terminal, as /dev/stdout is
        path.write_text(text)
    else:
        write_atomically(path.resolve(), text)


def _read(name: str) -> list[Timing]:
    try:
        return parse_timings(user_path(name).read_bytes(), name)
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from None
