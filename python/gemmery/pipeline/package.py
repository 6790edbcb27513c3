"""The `package` and `export` steps."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from gemmery.bench.checker_hash import checker_hash_of
from gemmery.bench.rankings import Built, complete_drafts
from gemmery.bench.verdicts import Verdicts
from gemmery.codegen.headers import traits
from gemmery.codegen.sources import read_source
from gemmery.errors import BuildError, InputError
from gemmery.files import digest, write_atomically
from gemmery.locations import DATA
from gemmery.pipeline.compilation import Unit
from gemmery.pipeline.libraries import LOG, OBJECT, RECORD
from gemmery.pipeline.release_trials import ReleaseTrials
from gemmery.pipeline.steps import Steps
from gemmery.release.archives import make_archive, make_wheel
from gemmery.release.contents import release_files
from gemmery.release.dispatch import dispatch_source
from gemmery.release.export import exported_source, is_export
from gemmery.release.folders import write_release
from gemmery.release.identity import Identity
from gemmery.release.link import KernelObject, link_release
from gemmery.release.manylinux import wheel_platform
from gemmery.release.selection import Table, select_tables
from gemmery.results.files import BEST_COLUMNS, RESULT_COLUMNS, Row, read_rows
from gemmery.results.journal import UNRECORDED_CHECKER, open_journal
from gemmery.sweep.expansion import Kernel
from gemmery.toolchains.cache import CacheEntry
from gemmery.toolchains.dependencies import Dependencies
from gemmery.toolchains.diagnostics import errors_in
from gemmery.toolchains.triton.compiler import (
    TritonFailure,
    needs_triton,
    with_binaries,
    without_draft,
)

_LINK_RECORD, _SWEEPS_RECORD = f"link{RECORD}", "packaged.json"


def release_identity(steps: Steps) -> Identity:
    selection, arch = steps.selection, steps.selection.arch
    default = "_".join(
        re.findall("[a-z0-9]+", f"gemmery {selection.name[:80]} {arch.name}".lower())
    )
    name = next((sweep.release_name for sweep in selection.sweeps if sweep.release_name), default)
    version = next((s.release_version for s in selection.sweeps if s.release_version), "0.1.0")
    return Identity.of(name, version, arch)


def operation_notes(steps: Steps) -> dict[str, dict[str, object]]:
    """Give the manifest each user's operation's description, and its backward if that is built."""
    built = {operation.name for operation in steps.selection.operations}
    notes: dict[str, dict[str, object]] = {}
    for sweep in steps.selection.sweeps:
        for name in (x.name for x in sweep.operations if x.checker.is_users and x.name in built):
            if sweep.description:
                notes.setdefault(name, {})["description"] = sweep.description
            if sweep.backward and sweep.backward.operation in built:
                notes.setdefault(name, {})["backward"] = sweep.backward._asdict()
    return notes


def _sweep_files(steps: Steps) -> list[str]:
    """List the selected sweep files that are the user's own."""
    paths = (sweep.path.resolve() for sweep in steps.selection.sweeps)
    return [os.path.relpath(path) for path in paths if not path.is_relative_to(DATA / "configs")]


def require_own_folder(steps: Steps) -> None:
    """Refuse to replace the release of another sweep file that has the same name."""
    folder, own = steps.selection.folder, _sweep_files(steps)
    with suppress(OSError, ValueError):
        for other in json.loads((folder / _SWEEPS_RECORD).read_bytes()):
            if other not in own and Path(other).exists() and (folder / "release").exists():
                raise InputError(
                    f"{folder} holds the release of {other}, which has the same name as this "
                    "sweep; rename one of the files, or give it another build="
                )


def package(steps: Steps, check: bool) -> None:
    """Build the release. Without `check` there is no device, so stored verdicts must do."""
    selection = steps.selection
    steps.progress.finish()
    steps.progress.note("Packaging...")
    libraries = {kernel.name: steps.libraries.built(kernel) for kernel in selection.kernels}
    checker_hashes = {checker_hash_of(kernel.operation) for kernel in selection.kernels}
    with open_journal(selection.journal) as journal:
        # Without a device, a failure that an earlier Gemmery recorded cannot be tested again.
        wrong = journal.wrong_libraries(
            checker_hashes if check else {*checker_hashes, UNRECORDED_CHECKER}
        )
    rows = read_rows(selection.result_files.results, RESULT_COLUMNS)
    settings, note = steps.settings, steps.progress.note
    tables = select_tables(rows, libraries, wrong, settings.atomics, note, settings.batch_invariant)
    complete_drafts(libraries[name] for table in tables for name, _ in table.candidates)
    device = steps.device() if check else f"{rows[0]['device']} ({rows[0]['driver']})"
    with (
        open_journal(selection.journal) as journal,
        steps.supervisor() if check else nullcontext() as supervisor,
    ):
        trials = ReleaseTrials(steps, Verdicts(journal, device), supervisor, libraries)
        trials.try_kernels(tables)
        _release(steps, tables, libraries, rows, trials)


def _release(
    steps: Steps,
    tables: Sequence[Table],
    libraries: Mapping[str, Built],
    rows: Sequence[Row],
    trials: ReleaseTrials,
) -> None:
    selection, toolchain, release = steps.selection, steps.toolchain, release_identity(steps)
    names = sorted({name for table in tables for name, _ in table.candidates})
    kernels = [libraries[name].kernel for name in names]
    objects = {
        kernel.name: KernelObject(
            libraries[kernel.name].whole().with_suffix(OBJECT).read_bytes(),
            steps.compilation.placed(kernel.flags),
        )
        for kernel in kernels
    }
    dispatch_unit = _dispatch_unit(steps, dispatch_source(tables, names))
    dispatch = _compile_dispatch(steps, dispatch_unit)
    linked = link_release(release, dispatch.object_file, objects, toolchain, steps.backend.compile)
    assert linked.dependencies is not None

    provenance = {
        "arch": selection.arch.name,
        "isa": selection.arch.isa or None,
        "compiler": toolchain.identity,
        "flags": [*toolchain.flags, *steps.settings.flags],
        "source_sha256": digest([_sources_of(steps, kernel) for kernel in kernels]),
        "objects": {n: hashlib.sha256(kernel.content).hexdigest() for n, kernel in objects.items()},
        "measured_on": sorted({f"{row['device']} ({row['driver']})" for row in rows}),
        "linked_library_checked": trials.supervisor is not None,
        "atomics": steps.settings.atomics,
        "batch_invariant": steps.settings.batch_invariant,
        "kernels": {kernel.name: json.loads(traits(kernel, selection.arch)) for kernel in kernels},
        "operations": operation_notes(steps),
    }
    header = read_source(DATA / "kernels/common/gemmery.h")
    best = selection.result_files.best
    best_rows = read_rows(best, BEST_COLUMNS) if best.exists() else []
    files = release_files(release, linked.library, header, tables, provenance, best_rows)
    platform = wheel_platform(files[release.library], toolchain.compiler)
    archives = {
        release.archive: make_archive(release, files),
        release.wheel(platform.tag): make_wheel(release, files, platform),
    }

    def check(staged: Path) -> None:
        if trials.supervisor:
            trials.check_library(staged / release.library, tables)

    write_release(selection.folder, release, files, archives, check)
    if platform.obstacle:
        steps.progress.note(f"The wheel has no manylinux tag, because {platform.obstacle}.")
    write_atomically(selection.folder / _SWEEPS_RECORD, json.dumps(_sweep_files(steps)))
    write_atomically(selection.folder / _LINK_RECORD, linked.dependencies.text)
    steps.libraries.write_record(dispatch_unit, dispatch_unit.path.with_suffix(RECORD), dispatch)
    count = "1 kernel" if len(kernels) == 1 else f"{len(kernels)} kernels"
    steps.progress.note(f"Packaged {count} as {release.name} {release.version}.")


def _dispatch_unit(steps: Steps, text: str = "") -> Unit:
    return Unit(steps.selection.folder / "dispatch.cpp", text, is_dispatch=True)


def dispatch_changes(steps: Steps) -> list[str]:
    """List the changed files among those that the last release's dispatch and link read."""
    unit, record = _dispatch_unit(steps), steps.selection.folder / _LINK_RECORD
    try:
        link = Dependencies.parse(record.read_bytes())
    except (OSError, ValueError, KeyError, TypeError):
        return [str(record)]
    compiled = steps.libraries.changes(unit, unit.path.with_suffix(RECORD), same_source=False)
    return compiled or steps.backend.system_changes(link)


def _compile_dispatch(steps: Steps, unit: Unit) -> CacheEntry:
    if entry := steps.compilation.cached(unit):
        return entry
    outcome = steps.compilation.compile(unit)
    if outcome.entry is None:
        write_atomically(log := unit.path.with_suffix(LOG), outcome.log)
        lines = ["the release's dispatch failed to compile:", *errors_in(outcome.log)]
        raise BuildError("\n".join([*lines, f"The whole log is in {log}"]))
    return outcome.entry


def _sources_of(steps: Steps, kernel: Kernel) -> str:
    """Return the hashes of a kernel's header, commands and dependencies, from its record."""
    return steps.selection.kernel_file(kernel, RECORD).read_text().partition("\n")[0]


def export_path(steps: Steps, kernel: Kernel) -> Path:
    return steps.selection.folder / "export" / (kernel.name + steps.toolchain.suffix)


def export_text(steps: Steps, unit: Unit) -> str:
    flags = steps.compilation.placed(unit.flags)
    view = steps.compilation.view(flags)
    try:
        text = without_draft(unit.text)
        text = with_binaries(text, False).header if needs_triton(text) else text
    except TritonFailure as failure:
        raise BuildError(f"{unit.kernel} failed to compile:\n{failure}") from None
    return exported_source(unit.kernel, text, flags, view, steps.toolchain)


def drop_unselected_exports(steps: Steps) -> None:
    """Delete the exported sources of kernels that are no longer selected."""
    for path in (steps.selection.folder / "export").glob(f"*{steps.toolchain.suffix}"):
        if path.stem not in steps.selection.expansion.kernels and is_export(path):
            path.unlink()
