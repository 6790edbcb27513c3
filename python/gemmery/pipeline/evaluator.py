"""Compiles and screens the candidates of a search, using a sweep's cache and journal."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from pathlib import Path

from gemmery.bench.benchmark import Benchmark
from gemmery.bench.checker_hash import checker_hash_of
from gemmery.bench.rankings import Built, Outcome
from gemmery.codegen.headers import render_header
from gemmery.codegen.sources import read_source
from gemmery.locations import VERIFIER_SOURCE
from gemmery.pipeline.compilation import Unit
from gemmery.pipeline.libraries import RECORD
from gemmery.pipeline.search_state import SearchState
from gemmery.pipeline.steps import Steps
from gemmery.results.journal import Journal
from gemmery.results.measurement import FAILURES
from gemmery.search.strategy import History, Try
from gemmery.sweep.expansion import Kernel
from gemmery.toolchains.trailer import read_intact

_SAMPLES_IN_A_SCREEN = 4  # two to verify, and two to time
_TRIALS_SHARE = 0.5  # the winners' trials take up to this share of the final rounds' time
_REPORT_SECONDS, _SECONDS_FOR_A_NODE = 5, 0.02


class BuildEvaluator:
    def __init__(
        self, steps: Steps, search: SearchState, journal: Journal, compilers: Executor
    ) -> None:
        self._steps, self._search, self._journal = steps, search, journal
        self._compilers = compilers
        self.overlaps = steps.selection.arch.kind != "cpu"
        self._built: dict[str, Future[Built]] = {}
        self._held = ExitStack()
        self._benchmark: Benchmark | None = None
        self._barred = journal.wrong_libraries({checker_hash_of(t.operation) for t in search.tasks})
        self._recorded = set(search.record.tries)
        self.kinds_tried: set[Hashable] = set()
        self._is_reversed = False
        self._method, self._devices = steps.device().method, 1
        self._screens, self._screening_seconds = 0, 0.0  # in this run, summed over the devices
        self._verifier = compilers.submit(self._make_verifier)

    def _make(self, unit: Unit, library: Path) -> None:
        libraries = self._steps.libraries
        if libraries.changes(unit, library.with_suffix(RECORD)) or not read_intact(library):
            library.unlink(missing_ok=True)
            libraries.make(unit, library)

    def _make_verifier(self) -> None:
        if self._steps.selection.arch.kind != "cpu":
            unit = Unit(VERIFIER_SOURCE, read_source(VERIFIER_SOURCE))
            self._make(unit, self._steps.selection.verifier)

    def _build(self, kernel: Kernel, unit: Unit) -> Built:
        self._make(unit, self._steps.selection.kernel_file(kernel, ".so"))
        return self._steps.libraries.built(kernel)

    def compile(self, tries: Sequence[Try]) -> Callable[[], None]:
        selection = self._steps.selection
        for candidate in (each.candidate for each in tries):
            if candidate.kernel not in self._built:
                kernel = self._search.grids.kernel(candidate)
                path = selection.kernel_file(kernel, ".hpp")
                unit = Unit(path, render_header(kernel, selection.arch), kernel.name, kernel.flags)
                self._built[kernel.name] = self._compilers.submit(self._build, kernel, unit)

        def wait() -> None:
            self._verifier.result()
            self._steps.require_verifier()
            for each in tries:
                self._built[each.candidate.kernel].result()

        return wait

    def _claimed(self) -> Benchmark:
        if self._benchmark is None:
            pool = self._held.enter_context(self._steps.backend.pool())
            self._benchmark = self._steps.benchmark(self._journal, pool)
        return self._benchmark

    def release_devices(self) -> None:
        self._benchmark = None
        self._held.close()

    def groups(self) -> Iterator[Sequence[int]]:
        """Yield problems in groups, reversing the order each round to reuse the last set-up."""
        problems = sorted(range(len(self._search.tasks)), reverse=self._is_reversed)
        self._is_reversed = not self._is_reversed
        self._devices = width = self._claimed().pool.width()
        for first in range(0, len(problems), width):
            yield problems[first : first + width]
        if not self.overlaps:  # compilers cannot run while the cpu is claimed
            self.release_devices()

    def screen(self, tries: Sequence[Try], history: History) -> None:
        search, benchmark = self._search, self._claimed()
        by_problem: dict[int, dict[Try, Outcome]] = defaultdict(dict)
        for each in tries:
            _, name, options = search.row(each)
            by_problem[each.problem][each] = Outcome(self._built[name].result(), options)
        rankings = [
            benchmark.ranking(search.tasks[problem], list(outcomes.values()))
            for problem, outcomes in by_problem.items()
        ]
        counts = self._steps.progress.counts
        began, before = time.monotonic(), counts["measured"]
        try:
            benchmark.screen(rankings)
            if counts["measured"] > before:
                self._screens += counts["measured"] - before
                self._screening_seconds += (time.monotonic() - began) * self._devices
        finally:  # keep what was measured before an interruption
            for outcomes in by_problem.values():
                for each, outcome in outcomes.items():
                    self._learn(each, outcome, history)

    def seconds_to_finish(self) -> float:
        """Estimate the time for the final rounds, the trials and the report from the screens."""
        method, problems = self._method, len(self._search.tasks)
        sample = self._screening_seconds / max(self._screens, 1) / _SAMPLES_IN_A_SCREEN
        sample += method.final_pause + method.final_replay
        final = (method.finalists + 1) * (method.final_rounds + 1) * sample
        measuring = -(-problems // self._devices) * final * (1 + _TRIALS_SHARE)
        return measuring + _REPORT_SECONDS + _SECONDS_FOR_A_NODE * len(self._built)

    def _learn(self, tried: Try, outcome: Outcome, history: History) -> None:
        if (screen := outcome.screen) is None:
            return
        is_broken = screen.status in FAILURES or outcome.built.sha256 in self._barred
        history.add(tried, outcome.screen_ms, is_broken)
        if not screen.is_final:
            self._search.unrecorded[self._search.row(tried)] = screen
        if tried not in self._recorded:
            self._recorded.add(tried)
            self._search.record.tries.append(tried)
        self.kinds_tried.add(tried.candidate.grid.kind)
