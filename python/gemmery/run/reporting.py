"""The `report` step."""

from pathlib import Path

from gemmery.files import write_atomically
from gemmery.run.steps import Steps


def write_report(steps: Steps, path: Path) -> None:
    from gemmery.report.html import render_report  # matplotlib takes a second to import

    title = f"{steps.selection.name} on {steps.selection.arch.name}"
    write_atomically(path, render_report(steps.selection.result_files, title))
