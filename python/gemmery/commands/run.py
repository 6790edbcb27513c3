"""`gemmery run`: one kernel on one problem, in this process, for a profiler or a debugger."""

import io
import os
import sys
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gemmery.bench.devices.discovery import open_device
from gemmery.bench.sanitizers import NeedsRestart, open_binary
from gemmery.bench.verification.datasets import Dataset
from gemmery.bench.verification.mismatches import WrongResult
from gemmery.bench.verification.plans import PlannedCandidate
from gemmery.bench.verification.session import Record
from gemmery.bench.workload import Workload
from gemmery.commands.build import build_kernels, steps_for
from gemmery.commands.trials import run_trials
from gemmery.contracts.operands import reference_dtype
from gemmery.errors import InputError
from gemmery.files import user_path, write_atomically
from gemmery.pipeline.settings import number_from, parse_variable
from gemmery.pipeline.steps import Steps
from gemmery.runtime import UnsupportedError
from gemmery.runtime.abi import Binary, View
from gemmery.runtime.dtypes import numpy_type

_BACK_TO_BACK = 3
_RESTARTED = "GEMMERY_RESTARTED"
_DATASETS = ("integers", "inputs")


def _the_one(what: str, variable: str, found: Sequence[object]) -> None:
    if len(found) != 1:
        raise InputError(f"{len(found)} {what} are selected; pick one with {variable}=")


def _require_replaceable(path: Path) -> None:
    """Refuse to overwrite a file that is not an earlier dump."""
    kinds = set()
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as arrays:
        kinds = {Path(name).stem.partition("_")[0] for name in arrays.namelist()}
    if path.exists() and not kinds >= {"output", "reference"}:
        raise InputError(f"dump={path.parent}: {path.name} there is no earlier dump, so it is kept")


def main(given: Mapping[str, str]) -> int:
    variables = dict(given)
    options, dump = variables.pop("options", None), variables.pop("dump", "")
    trial, repeat = variables.pop("trial", ""), variables.pop("repeat", "")
    count = parse_variable("repeat", repeat, number_from(1)) if repeat else 0
    if trial and dump:
        raise InputError("dump= saves the inputs of init=, so it takes no trial=")
    for name in _DATASETS if dump else ():
        _require_replaceable(user_path(dump) / f"{name}.npz")
    steps = steps_for(variables)
    kernels, tasks = steps.selection.kernels, steps.selection.tasks()
    _the_one("kernels", "only", kernels)
    _the_one("problems", "problems", tasks)
    [kernel], [task], info = kernels, tasks, steps.device()
    if options is None:
        options = kernel.spellings(dict(task.problem.pins))[0]
    binary = _load(variables, steps)
    print(f"{kernel.name} {options} on {task.case}, on the {info.model}", flush=True)

    with steps.claim_device():
        device = open_device(info, steps.selection.verifier)
        if trial:
            record = Record(binary, options)
            return run_trials(device, task.operation, record, task.case, trial, count or 1)
        workload = Workload(device, task.operation, task.case, steps.settings.inputs)
        try:
            candidate = workload.plan(binary, options)
        except UnsupportedError as error:
            print(f"unsupported: {error}")
            return 0
        status = _run(workload, candidate, user_path(dump) if dump else None)
        if count:
            _repeat(workload, candidate, count)
        return status


def _load(variables: Mapping[str, str], steps: Steps) -> Binary:
    """Build and load the one kernel. If its sanitizer must come first, start this program again."""
    if not (is_restarted := os.environ.pop(_RESTARTED, "")):
        build_kernels(variables, steps)
    try:
        return open_binary(steps.libraries.built(steps.selection.kernels[0]).whole())
    except NeedsRestart as need:
        if is_restarted:
            raise
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | need.environment | {_RESTARTED: "1"})


def _repeat(workload: Workload, candidate: PlannedCandidate, count: int) -> None:
    """Launch the kernel back to back and unchecked, so that a profile shows little else."""
    launch = workload.launcher(candidate)

    def launch_all() -> None:
        for index in range(count):
            launch(index % len(workload.sets))

    print(f"{count} more launches took {workload.device.stopwatch(launch_all)():.3g} s")


def _run(workload: Workload, candidate: PlannedCandidate, dump: Path | None) -> int:
    """Verify on the integers and then on the chosen inputs, even if the first check fails."""
    launch, status = workload.launcher(candidate), 0
    for name, dataset in zip(_DATASETS, (workload.integers, workload.timed[0]), strict=True):

        def dumping(index: int, file: str = f"{name}.npz", dataset: Dataset = dataset) -> None:
            launch(index)
            if dump:
                _dump(workload, dataset, dump / file)

        try:
            comparison, _ = workload.verify(dataset, dumping, candidate)
            if dataset is not workload.integers:
                _back_to_back(workload, candidate)
            print(f"ok on the {name}: max_rel {comparison.max_rel:.3g}", flush=True)
        except WrongResult as error:
            print(f"wrong on the {name}: {error}", flush=True)
            workload.reset()
            status = 1
    return status


def _back_to_back(workload: Workload, candidate: PlannedCandidate) -> None:
    """Check consecutive launches. The first reuses the previous buffers with new values."""
    workload.renew([0])
    used = workload.take(min(_BACK_TO_BACK, workload.set_count))
    for index in used:
        workload.launcher(candidate)(index)
    workload.check(used, candidate)


def _dump(workload: Workload, dataset: Dataset, path: Path) -> None:
    """Save the operands and the reference. Narrow types become fp32, which plain NumPy loads."""
    operands, device = workload.operands, workload.device
    names = [operand.name.replace(" ", "_") for operand in operands]
    keys = [
        name + str(names[:i].count(name)) * (names.count(name) > 1) for i, name in enumerate(names)
    ]
    views: dict[str, View] = {}
    inputs, expected = iter(dataset.inputs), iter(dataset.expected)
    for key, operand, view in zip(keys, operands, workload.sets[0], strict=True):
        if operand.is_read:
            views[key] = next(inputs)
        if operand.is_written:
            suffix = f"_{key}" * (len(dataset.expected) > 1)
            views |= {f"output{suffix}": view, f"reference{suffix}": next(expected)}
    arrays: dict[str, Any] = {
        key: device.read(view).astype(numpy_type(reference_dtype(view.dtype)))
        for key, view in views.items()
    }
    np.savez(content := io.BytesIO(), **arrays)
    write_atomically(path, content.getvalue())
    print(f"See {path}")
