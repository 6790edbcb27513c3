"""What the build's actions do. SCons decides which of them run, and when."""

from contextlib import AbstractContextManager
from pathlib import Path

from gemmery.bench.campaign import Campaign
from gemmery.bench.contests import Built
from gemmery.bench.pool import Pool
from gemmery.bench.result_files import publish
from gemmery.bench.supervisor import Supervisor
from gemmery.contracts.device import DeviceInfo
from gemmery.errors import BuildError
from gemmery.locations import search_path
from gemmery.pipeline.compilation import Compilation
from gemmery.pipeline.libraries import Libraries
from gemmery.pipeline.reproducers import Reproducer
from gemmery.pipeline.selection import Selection
from gemmery.pipeline.settings import Settings
from gemmery.pipeline.sites import LocalSite, Site
from gemmery.plugins.reads import are_current
from gemmery.progress import Progress
from gemmery.results.journal import Journal, open_journal
from gemmery.runtime import DeviceError
from gemmery.sweep.expansion import Kernel
from gemmery.toolchains.toolchain import Toolchain


class Steps:
    def __init__(
        self,
        settings: Settings,
        selection: Selection,
        workspace: Path,
        progress: Progress,
        site: Site | None = None,
    ) -> None:
        self.settings, self.selection, self.progress = settings, selection, progress
        self.kernel_roots = search_path(workspace, "kernels")
        self.site = site or LocalSite(settings, selection, progress)
        self.stop = self.site.stop
        self.local_cache = selection.arch_folder / ".cache"
        self.compilation = Compilation(
            settings, self.kernel_roots, settings.cache or self.local_cache, self.site, progress
        )
        self.libraries = Libraries(self.compilation, selection, progress)
        self.reproducer = Reproducer(settings, selection.arch)

    @property
    def toolchain(self) -> Toolchain:
        return self.compilation.toolchain

    def device(self) -> DeviceInfo:
        """One of those that measure. They are all of one model."""
        try:
            return self.site.device()
        except DeviceError as error:
            raise DeviceError(
                f"cannot measure {self.selection.arch.name} kernels: {error}. "
                "The `kernels` target needs no device."
            ) from None

    def built(self, kernel: Kernel) -> Built:
        return self.libraries.built(kernel)

    def require_verifier(self) -> None:
        if error := self.libraries.errors.get(self.selection.verifier):
            raise BuildError(f"nothing can be verified, as the verifier failed to compile: {error}")

    def supervisor(self) -> Supervisor:
        self.require_verifier()
        return self.site.supervisor(self.device())

    def claim_device(self) -> AbstractContextManager[None]:
        """On the cpu this also keeps compilers waiting, this build's too."""
        return self.site.claim(self.device())

    def campaign(self, journal: Journal, pool: Pool) -> Campaign:
        return Campaign(journal, pool, self.device(), self.settings.inputs, self.progress)

    def check_parameters(self) -> None:
        settings = self.settings
        is_whole = settings.only == "*" and not (settings.max_kernels or settings.budget)
        self.libraries.check_parameters(is_whole)

    def measure(self) -> None:
        self.require_verifier()
        self.check_parameters()
        selection, search = self.selection, self.selection.search
        libraries = [self.built(kernel) for kernel in selection.kernels]
        with open_journal(selection.journal) as journal, self.site.pool() as pool:
            campaign, baselines = self.campaign(journal, pool), self.site.baselines()
            if search:
                pairs = zip(search.tasks, search.outcomes(libraries), strict=True)
                contests = [campaign.contest(task, outcomes, baselines) for task, outcomes in pairs]
                campaign.decide(contests, self.settings.remeasure)
            else:
                tasks = selection.tasks()
                contests = campaign.run(tasks, libraries, baselines, self.settings.remeasure)
            revision, read = journal.revision(), journal.reads
        publish(
            selection.result_files,
            contests,
            campaign.device,
            self.toolchain.identity,
            campaign.inputs,
            revision,
            read,
            self.reproducer.command,
            search.summary(contests) if search else None,
        )

    def must_measure(self) -> bool:
        """Whether the results need writing again although nothing that SCons tracks has changed."""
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
            return False  # SCons sees for itself that the file is missing or damaged
