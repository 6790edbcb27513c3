"""The steps that write report.html and compare.md."""

from pathlib import Path

from gemmery.files import write_atomically
from gemmery.pipeline.comparison import comparison_of
from gemmery.pipeline.steps import Steps
from gemmery.report.changes import describe
from gemmery.report.markdown import render_markdown


def write_report(steps: Steps, path: Path) -> None:
    from gemmery.report.html import render_report  # matplotlib takes a second to import

    comparison = comparison_of(steps) if steps.settings.against else None
    families = {kernel.family for kernel in steps.selection.kernels}
    defaults = {f.name: {option.name: option.default for option in f.options} for f in families}
    files = steps.selection.result_files
    write_atomically(path, render_report(files, _title(steps), comparison, defaults))


def write_markdown(steps: Steps, path: Path) -> None:
    write_atomically(path, render_markdown(describe(comparison_of(steps)), _title(steps)))


def _title(steps: Steps) -> str:
    return f"{steps.selection.name} on {steps.selection.arch.name}"
