"""The last step of a run, which prints the summary and raises if the run failed."""

import os
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from gemmery.errors import BuildError
from gemmery.pipeline.comparison import comparison_of
from gemmery.pipeline.steps import Steps
from gemmery.report.changes import describe
from gemmery.report.terminal import print_changes, print_failures, print_winners
from gemmery.results.files import BEST_COLUMNS, read_rows
from gemmery.results.measurement import Status


def close(steps: Steps, wanted: Set[str], measured: bool, outputs: Sequence[Path]) -> None:
    steps.progress.finish()
    if "kernels" in wanted and not measured:
        steps.check_parameters()
    all_barred: list[str] = []
    failed = {library.stem for library in steps.libraries.errors}
    if measured:
        files = steps.selection.result_files
        run = files.read_run()
        print_winners(read_rows(files.best, BEST_COLUMNS), run)
        print_failures(run)
        _print_advice(steps, run["failures"])
        failed |= {failure["kernel"] for failure in run["failures"]}
        all_barred = run["all_barred"]
    comparison = comparison_of(steps) if "compare" in wanted else None
    if comparison:
        print_changes(describe(comparison))
    for path in outputs:
        print(f"See {os.path.relpath(path) if path.is_relative_to(Path.cwd()) else path}")
    counts = steps.progress.counts
    print(
        f"{len(steps.selection.expansion.kernels)} kernels: {counts['compiled']} compiled, "
        f"{counts['cached']} cached, {counts['measured']} measured, "
        f"{counts['final rounds']} final rounds, {len(failed)} failed.",
        flush=True,
    )
    if failed:
        raise BuildError(f"{len(failed)} of the kernels failed")
    if all_barred:
        raise BuildError(f"{all_barred[0]} has no winner, as every kernel that ran on it is barred")
    if comparison and comparison.objection:
        raise BuildError(comparison.objection)


def _print_advice(steps: Steps, failures: Sequence[Mapping[str, Any]]) -> None:
    ran = {each["kernel"] for each in failures if each["status"] != Status.BUILD_FAILED}
    kernels = [kernel for kernel in steps.selection.kernels if kernel.name in ran]
    views = [note for kernel in kernels for note in steps.libraries.views(kernel)]
    for advice in filter(None, dict.fromkeys([*views, *(k.family.advice for k in kernels)])):
        print(advice)
