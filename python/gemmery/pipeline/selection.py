"""What a command line selects: an arch, kernels, problems, and where their files go."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from gemmery.archs import ARCHS, Arch, arch_named, best_arch_for
from gemmery.bench.devices.discovery import visible_gpu
from gemmery.bench.rankings import Task
from gemmery.contracts.operation import Operation
from gemmery.errors import InputError, NoKernels
from gemmery.families import Families
from gemmery.files import digest
from gemmery.locations import search_path
from gemmery.pipeline.search_state import SearchState
from gemmery.pipeline.settings import Settings
from gemmery.progress import Progress
from gemmery.results.files import ResultFiles
from gemmery.runtime import DeviceError
from gemmery.search.space import Candidate
from gemmery.search.sweep_grids import SweepGrids
from gemmery.sweep.expansion import Expansion, Kernel, add_general_kernels, expand
from gemmery.sweep.problems import MOST_PROBLEMS
from gemmery.sweep.routes import Routing, route
from gemmery.sweep.sweeps import Sweep, find_sweep, read_sweep, read_sweeps

# These names are reserved in an arch's folder, which also holds the sweeps' folders.
_KERNELS, _JOURNAL, _VERIFIER = "kernels", "journal.sqlite", "verifier.so"
_MOST_KINDS_NAMED = 4


@dataclass(frozen=True)
class Selection:
    arch: Arch
    name: str
    sweeps: list[Sweep]
    expansion: Expansion
    arch_folder: Path
    routing: Routing
    is_for_release: bool = False
    search: SearchState | None = None  # in a search, the kernels are those tried so far

    def take_searched_kernels(self, progress: Progress) -> None:
        assert self.search is not None
        self.expansion.kernels = self.search.kernels()
        self.add_release_kernels(progress)

    def add_release_kernels(self, progress: Progress) -> None:
        for added in add_general_kernels(self.expansion) if self.is_for_release else ():
            progress.note_once(
                f"A release needs a kernel that takes any shape, so {added} is added."
            )

    @property
    def operations(self) -> list[Operation]:
        users = self.search.tasks if self.search else self.kernels
        return list({each.operation.name: each.operation for each in users}.values())

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels, sorted by name so that the order of a sweep file changes no output."""
        return [self.expansion.kernels[name] for name in sorted(self.expansion.kernels)]

    @property
    def folder(self) -> Path:
        return self.arch_folder / self.name

    @property
    def result_files(self) -> ResultFiles:
        return ResultFiles(self.folder)

    @property
    def verifier(self) -> Path:
        return self.arch_folder / _VERIFIER

    @property
    def journal(self) -> Path:
        return self.arch_folder / _JOURNAL

    def kernel_file(self, kernel: Kernel, suffix: str) -> Path:
        return self.arch_folder / _KERNELS / kernel.subfolder / (kernel.name + suffix)

    def tasks(self) -> list[Task]:
        for sweep in self.sweeps:
            if not sweep.problems:
                raise InputError(
                    f"{sweep.path}: it has no problems for {self.arch.name}; "
                    "add some, or pass problems="
                )
        if not self.routing.served:
            raise InputError(self.routing.explain_unserved())
        # Once routed, rows that differ only in the kernels that they ask for are one problem.
        positions = {problem: index for index, problem in enumerate(self.routing.served)}
        in_order = sorted(self.routing.routes, key=lambda each: positions[each.problem])
        plain = dict.fromkeys(each.identity for each in in_order)
        indices = {identity: index for index, identity in enumerate(plain)}
        tasks: dict[tuple[object, ...], Task] = {}
        for each in self.routing.routes:
            task = Task(each.operation, each.case, each.identity[0], indices[each.identity])
            tasks.setdefault((each.kind, each.identity), task)
        if len(indices) > MOST_PROBLEMS:
            raise InputError(
                f"the joined sweeps have more problems than the limit of {MOST_PROBLEMS:,}"
            )
        return list(tasks.values())


def select(
    settings: Settings, workspace: Path, progress: Progress, packaging: bool = False
) -> Selection:
    configs = search_path(workspace, "configs")
    is_one_file = os.path.isfile(settings.sweep)  # noqa: PTH113 (a list may be too long for a name)
    names = [settings.sweep] if is_one_file else settings.sweep.split(",")
    paths = list(dict.fromkeys(find_sweep(name.strip(), configs) for name in names))
    arch = chosen_arch(settings, progress)
    families = Families(search_path(workspace, "kernels"))
    overrides = settings.sweep_overrides
    sweeps = [sweep for path in paths for sweep in read_sweeps(path, arch, families, overrides)]
    for note in dict.fromkeys(note for sweep in sweeps for note in sweep.notes):
        progress.note(note)
    name = "+".join(path.stem for path in paths)
    if name in (_KERNELS, _JOURNAL, _VERIFIER) or name.startswith("."):
        raise InputError(f"{paths[0]}: the build folder keeps the name {name!r}; rename the file")
    if len(name.encode()) > 200:
        name = f"{name[:40]}+{digest(name)[:12]}"
    if settings.budget:
        grids, expansion = SweepGrids(sweeps, arch, settings.only), Expansion()
        routing = route(sweeps, grids.kinds)
    else:
        expansion = expand(sweeps, arch, settings.only, settings.max_kernels, progress)
        routing = route(sweeps, {kernel.kind for kernel in expansion.kernels.values()})
    if routing.served and routing.unserved:
        progress.note(routing.explain_unserved(name_all=settings.verbose))
    if routing.served and all(sweep.problems for sweep in sweeps):
        _leave_out_idle_kernels(expansion, routing, progress)
    arch_folder = settings.build / (arch.name + "-debug" * settings.debug)
    selection = Selection(arch, name, sweeps, expansion, arch_folder, routing, packaging)
    if settings.budget:
        tasks, folder = selection.tasks(), selection.folder
        starts = _starts(grids, sweeps, arch, families, settings, progress)
        search = SearchState(grids, starts, tasks, settings.budget, settings.seed, folder)
        selection = replace(selection, search=search)
        selection.take_searched_kernels(progress)
    else:
        selection.add_release_kernels(progress)
    return selection


def _starts(
    grids: SweepGrids,
    sweeps: list[Sweep],
    arch: Arch,
    families: Families,
    settings: Settings,
    progress: Progress,
) -> list[Candidate]:
    starts: list[Candidate] = []
    for path in dict.fromkeys(sweep.start_from for sweep in sweeps if sweep.start_from):
        try:
            found, lacking = grids.starts(
                read_sweep(path, arch, families, settings.sweep_overrides), arch
            )
        except NoKernels:
            progress.note(f"{path} has no kernel for {arch.name} to start from.")
            continue
        if lacking:
            progress.note(
                f"{path}: {len(lacking)} of its kernels lie outside the space, such as "
                f"{min(lacking)}, so the search does not start from those."
            )
        starts += found
    return starts


def _leave_out_idle_kernels(expansion: Expansion, routing: Routing, progress: Progress) -> None:
    """Drop the kernels that serve no problem, since nothing would verify or time them."""
    busy = {each.kind for each in routing.routes}
    idle = [kernel for kernel in expansion.kernels.values() if kernel.kind not in busy]
    for kernel in idle:
        del expansion.kernels[kernel.name]
    if kinds := list(dict.fromkeys(" ".join(kernel.kind) for kernel in idle)):
        named = ", ".join(kinds[:_MOST_KINDS_NAMED])
        more = f" or {rest} more kinds" if (rest := len(kinds[_MOST_KINDS_NAMED:])) else ""
        progress.note(f"No problem is for {named}{more}, so those kernels are left out.")


def chosen_arch(settings: Settings, progress: Progress) -> Arch:
    return arch_named(settings.arch or _default_arch(settings, progress), settings.isa)


def _default_arch(settings: Settings, progress: Progress) -> str:
    try:
        gpu = visible_gpu(settings.devices[0])
    except DeviceError as error:
        if settings.named_devices:
            raise InputError(f"devices={settings.devices[0]}: {error}") from None
        progress.note(f"No GPU found ({error}), so arch=cpu.")
        return "cpu"
    arch = ARCHS.get(gpu.arch) or best_arch_for(gpu.capability)
    name = arch.name if arch else "cpu"
    progress.note(f"Found {gpu.model} ({gpu.arch}), so arch={name}.")
    return name
