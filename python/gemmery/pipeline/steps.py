"""What the build's actions do. SCons decides which of them run, and when."""

from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from gemmery.bench.benchmark import Benchmark
from gemmery.bench.pool import Pool
from gemmery.bench.rankings import outcomes_for
from gemmery.bench.result_files import publish
from gemmery.bench.supervisor import Supervisor
from gemmery.contracts.device import DeviceInfo
from gemmery.errors import BuildError
from gemmery.files import folder_lock
from gemmery.locations import search_path
from gemmery.pipeline.backends import Backend, LocalBackend
from gemmery.pipeline.compilation import Compilation
from gemmery.pipeline.libraries import Libraries
from gemmery.pipeline.reproducers import Reproducer
from gemmery.pipeline.selection import Selection
from gemmery.pipeline.settings import Settings
from gemmery.plugins.reads import are_current
from gemmery.progress import Progress
from gemmery.results.journal import Journal, open_journal
from gemmery.runtime import DeviceError
from gemmery.toolchains.toolchain import Toolchain


class Steps:
    def __init__(
        self,
        settings: Settings,
        selection: Selection,
        workspace: Path,
        progress: Progress,
        backend: Backend | None = None,
    ) -> None:
        self.settings, self.selection, self.progress = settings, selection, progress
        self.kernel_roots = search_path(workspace, "kernels")
        self.backend = backend or LocalBackend(settings, selection, progress)
        self.stop = self.backend.stop
        self.local_cache = selection.arch_folder / ".cache"
        self.compilation = Compilation(
            settings, self.kernel_roots, settings.cache or self.local_cache, self.backend, progress
        )
        self.libraries = Libraries(self.compilation, selection, progress)
        self.reproducer = Reproducer(settings, selection.arch)

    @property
    def toolchain(self) -> Toolchain:
        return self.compilation.toolchain

    def device(self) -> DeviceInfo:
        """Describe one of the measuring devices, which are all of one model."""
        try:
            return self.backend.device()
        except DeviceError as error:
            raise DeviceError(
                f"cannot measure {self.selection.arch.name} kernels: {error}. "
                "The `kernels` target needs no device."
            ) from None

    def require_verifier(self) -> None:
        if error := self.libraries.errors.get(self.selection.verifier):
            raise BuildError(f"nothing can be verified, as the verifier failed to compile: {error}")

    def supervisor(self) -> Supervisor:
        self.require_verifier()
        return self.backend.supervisor(self.device())

    def claim_device(self) -> AbstractContextManager[None]:
        """Lock the device. On the cpu this also pauses compilers, including this build's."""
        return self.backend.claim(self.device())

    def lock_build_folder(self) -> AbstractContextManager[None]:
        folder = self.selection.arch_folder
        on_wait = partial(self.progress.note, f"Waiting for another build in {folder}")
        return folder_lock(folder, on_wait, self.stop, across_machines=True)

    def benchmark(self, journal: Journal, pool: Pool) -> Benchmark:
        device, baselines = self.device(), self.backend.baselines()
        return Benchmark(journal, pool, device, baselines, self.settings.inputs, self.progress)

    def check_parameters(self) -> None:
        self.libraries.check_parameters(is_whole=not self.settings.is_narrowed)

    def measure(self) -> None:
        self.require_verifier()
        self.check_parameters()
        selection, search = self.selection, self.selection.search
        libraries = [self.libraries.built(kernel) for kernel in selection.kernels]
        with open_journal(selection.journal) as journal, self.backend.pool() as pool:
            benchmark = self.benchmark(journal, pool)
            if search:
                rankings = list(map(benchmark.ranking, search.tasks, search.outcomes(libraries)))
            else:
                tasks = selection.tasks()
                rankings = [benchmark.ranking(t, outcomes_for(t, libraries)) for t in tasks]
            benchmark.decide(rankings, self.settings.remeasure)
            revision, read = journal.revision(), journal.reads
        publish(
            selection.result_files,
            rankings,
            benchmark.device,
            self.toolchain.identity,
            benchmark.inputs,
            revision,
            read,
            self.reproducer.command,
            search.summary(rankings) if search else None,
        )

    def must_measure(self) -> bool:
        """Whether the results are stale for a reason that SCons does not track."""
        if self.settings.remeasure:
            return True
        try:
            run = self.selection.result_files.read_run()
            search = self.selection.search
            if run.get("search", {}).get("identity") != (search and search.record.identity):
                return True
            if not are_current(run.get("reads", {})):
                return True
            if run["try_again"] or not self.selection.journal.exists():
                return True
            with open_journal(self.selection.journal) as journal:
                return bool(journal.revision() != run["journal_revision"])
        except (OSError, ValueError, KeyError, TypeError):
            return False  # SCons notices a missing or damaged file by itself
