"""`gemmery run`: one kernel on one problem, in this process, for a profiler or a debugger."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from gemmery.bench.devices.discovery import open_device
from gemmery.bench.measuring import Contender
from gemmery.bench.method import Inputs
from gemmery.bench.workload import Dataset, Workload, WrongResult
from gemmery.commands.building import build_kernels, steps_for
from gemmery.errors import InputError
from gemmery.runtime import UnsupportedError
from gemmery.runtime.abi import Binary

_BACK_TO_BACK = 3


def _the_one(what: str, variable: str, found: Sequence[object]) -> None:
    if len(found) != 1:
        raise InputError(f"{len(found)} {what} are selected; pick one with {variable}=")


def main(given: Mapping[str, str]) -> int:
    variables = dict(given)
    options, dump = variables.pop("options", None), variables.pop("dump", "")
    steps = steps_for(variables)
    kernels, tasks = steps.selection.kernels, steps.selection.tasks()
    _the_one("kernels", "only", kernels)
    _the_one("problems", "problems", tasks)
    [kernel], [task], info = kernels, tasks, steps.device()
    if options is None:
        options = kernel.spellings(task.problem.split_k)[0]
    build_kernels(variables, steps)
    print(f"{kernel.name} {options} on {task.case}, on the {info.model}", flush=True)

    with ExitStack() as held:
        steps.claim_device(held)
        device = open_device(info, steps.selection.verifier)
        inputs = Inputs(steps.settings.init, steps.settings.seed)
        workload = Workload(device, task.operation, task.case, inputs, rotating=False)
        try:
            contender = Contender(workload, Binary(str(steps.built(kernel).path)), options)
        except UnsupportedError as error:
            print(f"unsupported: {error}")
            return 0
        return _run(workload, contender, Path(dump) if dump else None)


def _run(workload: Workload, contender: Contender, dump: Path | None) -> int:
    """Where the exact check fails, the chosen inputs still run: they may show more."""
    space, tile, status = contender.workspace_bytes, contender.tile, 0
    for name, dataset in (("integers", workload.integers), ("inputs", workload.timed)):
        launch = contender.launch_on(dataset)
        try:
            comparison, _ = workload.verify(dataset, launch, space, tile)
            if dataset is workload.timed:
                for _ in range(_BACK_TO_BACK):
                    launch(0)
                workload.check_output(dataset, space, tile)
                workload.check_inputs()
            print(f"ok on the {name}: max_rel {comparison.max_rel:.3g}", flush=True)
        except WrongResult as error:
            print(f"wrong on the {name}: {error}", flush=True)
            status = 1
        if dump:
            _dump(workload, dataset, dump / f"{name}.npz")
    return status


def _dump(workload: Workload, dataset: Dataset, path: Path) -> None:
    """As fp32, which holds every narrower type and needs no ml_dtypes to load."""
    arrays = workload.operation.download_inputs(
        workload.device, workload.case, dataset.sets[0][:-1]
    )
    names = [operand.name for operand in workload.operands[:-1]]
    keys = [
        name.replace(" ", "_") + (str(names[:i].count(name)) if names.count(name) > 1 else "")
        for i, name in enumerate(names)
    ]
    everything = zip(
        (*keys, "output", "reference"), (*arrays, *workload.download_outputs(dataset)), strict=True
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    widened: dict[str, Any] = {key: array.astype(np.float32) for key, array in everything}
    np.savez(path, **widened)
    print(f"See {path}")
