"""`gemmery selftest`: runs every trial on this machine's device, and times nothing."""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from gemmery.bench.method import Candidate
from gemmery.bench.rankings import Built, complete_drafts
from gemmery.bench.supervisor import Supervisor
from gemmery.bench.verdicts import Verdicts, passed
from gemmery.bench.verification.trials import Scope
from gemmery.commands.build import build_kernels, steps_for
from gemmery.commands.workspace import init_workspace
from gemmery.errors import NoKernels
from gemmery.locations import is_shipped_family
from gemmery.pipeline.selection import chosen_arch
from gemmery.pipeline.settings import read_settings
from gemmery.progress import Progress
from gemmery.results.journal import open_journal
from gemmery.results.measurement import Measurement, Status

SHIPPED = (
    "selftest", "streamed", "multi_d", "multi_abd", "batched", "grouped", "preshuffle", "fp8",
    "elementwise",
)  # fmt: skip


def main(given: Mapping[str, str]) -> int:
    variables = {**given, "arch": chosen_arch(read_settings(given), Progress()).name}
    if "sweep" in variables:
        return _check_sweep(variables, with_problems=True)
    with tempfile.TemporaryDirectory(prefix="gemmery-") as folder, contextlib.chdir(folder):
        init_workspace(Path())
        served = []
        for name in SHIPPED:
            with contextlib.suppress(NoKernels):
                steps_for({**variables, "sweep": name})
                served.append(name)
        return _check_sweep(
            {**variables, "sweep": ",".join(served or SHIPPED)}, "problems" in given
        )


def _check_sweep(variables: Mapping[str, str], with_problems: bool) -> int:
    steps = steps_for(variables)
    device = steps.device()
    build_kernels(variables, steps)
    by_kind = defaultdict(list)
    for kernel in steps.selection.kernels:
        by_kind[kernel.kind].append(steps.libraries.built(kernel))
    complete_drafts(built for its in by_kind.values() for built in its)
    has_problems = with_problems and all(sweep.problems for sweep in steps.selection.sweeps)
    tasks = steps.selection.tasks() if has_problems else []

    failures, count = 0, len(steps.selection.kernels)
    with (
        steps.lock_build_folder(),
        open_journal(steps.selection.journal) as journal,
        steps.claim_device(),
        steps.supervisor() as supervisor,
    ):
        verdicts = Verdicts(journal, device, again=True)
        for kind, built in by_kind.items():
            cases = tuple(dict.fromkeys(task.case for task in tasks if task.kind == kind))
            scopes = [Scope(*kind[1:]), *(scope for case in cases for scope in Scope.all_of(case))]
            if cases and not all(is_shipped_family(each.kernel.family.folder) for each in built):
                scopes.append(Scope(*kind[1:], beyond=tuple(sorted(cases))))
            for name, fault in _faults(verdicts, supervisor, built, scopes).items():
                print(f"FAILED {name}: {fault}" if fault else f"ok {name}", flush=True)
                failures += bool(fault)
    print(f"{count - failures} of {count} kernels passed on the {device.model}.")
    return int(failures > 0)


def _faults(
    verdicts: Verdicts, supervisor: Supervisor, built: list[Built], scopes: list[Scope]
) -> dict[str, str]:
    """Map each kernel, all of one kind, to its first fault, or to "" if it passes."""
    found: dict[str, list[Measurement]] = {each.kernel.name: [] for each in built}
    for scope in scopes:
        rows = [
            (each.kernel.name, (each.sha256, options), Candidate(each.whole(), options))
            for each in built
            if all(map(passed, found[each.kernel.name]))
            for options in dict.fromkeys(("", *each.kernel.spellings()))
        ]
        candidates = {key: candidate for _, key, candidate in rows}
        by_key = verdicts.obtain(supervisor, built[0].kernel.operation, scope, candidates)
        for name, key, _ in rows:
            found[name].append(by_key[key])
    return {name: _fault_in(its) for name, its in found.items()}


def _fault_in(verdicts: list[Measurement]) -> str:
    for verdict in verdicts:
        if not passed(verdict):
            return f"{verdict.status} {verdict.detail}"
    return "" if any(each.status == Status.OK for each in verdicts) else "it declined every problem"
