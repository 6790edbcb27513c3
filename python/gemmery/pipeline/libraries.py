"""Builds each kernel's object file and library, and says whether they are up to date."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from gemmery.bench.rankings import Built
from gemmery.codegen.headers import render_header
from gemmery.errors import BuildError, InputError
from gemmery.files import write_atomically
from gemmery.pipeline.compilation import Compilation, Outcome, Unit
from gemmery.pipeline.parameter_use import own_declaration, require_effects, require_named
from gemmery.pipeline.selection import Selection
from gemmery.progress import Progress
from gemmery.sweep.existing.wrapper import VIEW_MARK
from gemmery.sweep.expansion import Kernel
from gemmery.toolchains.cache import CacheEntry, id_of
from gemmery.toolchains.dependencies import Dependencies
from gemmery.toolchains.diagnostics import errors_in, warnings_in
from gemmery.toolchains.trailer import read_intact
from gemmery.toolchains.triton.compiler import is_draft, without_draft

# The suffixes of a library's object file, dependency record and failure log.
OBJECT, RECORD, LOG = ".o", ".deps", ".log"
WHOLE = ".whole"  # comes before those, for the full build of a kernel that has a draft


class Libraries:
    def __init__(self, compilation: Compilation, selection: Selection, progress: Progress) -> None:
        self._compilation, self._selection, self._progress = compilation, selection, progress
        self.errors: dict[Path, str] = {}
        self.beside_compiling: list[Callable[[], None]] = []  # starts work in the background
        self._completed: set[Path] = set()
        self._counted: set[Path] = set()  # a search and the graph may both make one library

    def forget_unselected(self) -> None:
        """Drop the errors of kernels that a search compiled but had no time to try."""
        selected = {self._selection.kernel_file(k, ".so") for k in self._selection.kernels}
        for library in self.errors.keys() - selected:
            del self.errors[library]

    def check_shared_libraries(self) -> None:
        """Reject two shared libraries of one name, since a process would load only the first."""
        by_name: dict[str, Path] = {}
        for flags in dict.fromkeys(kernel.flags for kernel in self._selection.kernels):
            for path in self._compilation.placed(flags).shared_libraries:
                if (first := by_name.setdefault(path.name, path)).resolve() != path.resolve():
                    raise InputError(
                        f"{first} and {path} have one name, so they cannot be loaded together; "
                        "rename one, or link static libraries"
                    )

    def check_parameters(self, is_whole: bool) -> None:
        """Reject parameters with no effect. `is_whole` means that the whole sweep was built."""

        def object_of(kernel: Kernel) -> Path | None:
            path = self._selection.kernel_file(kernel, OBJECT)
            return path if path.exists() and path.with_suffix(".so") not in self.errors else None

        require_effects(self._selection.kernels, object_of, is_whole)

    def views(self, kernel: Kernel) -> list[str]:
        """Describe each argument that an existing kernel reads as a type other than its dtype."""
        intact = read_intact(self._selection.kernel_file(kernel, ".so"))
        notes = re.findall(VIEW_MARK.encode() + rb"([^\0]+)", intact.content if intact else b"")
        return sorted(note.decode(errors="replace") for note in notes)

    def changes(self, unit: Unit, record: Path, *, same_source: bool = True) -> list[str]:
        """List the files changed since the record was written, or the record if it is stale."""
        try:
            with record.open("rb") as file:
                key, _, identifier = file.readline().decode().strip().partition(" ")
                if same_source and key != self._compilation.key(unit):
                    return [str(record)]
                if (known := self._compilation.known_changes(unit, identifier)) is not None:
                    return known
                text = file.read()
        except (OSError, ValueError):
            return [str(record)]
        if id_of(text) != identifier:
            return [str(record)]
        return self._compilation.changes(unit, Dependencies.parse(text))

    def write_record(self, unit: Unit, record: Path, entry: CacheEntry) -> None:
        head = f"{self._compilation.key(unit)} {id_of(entry.dependencies)}\n"
        write_atomically(record, head.encode() + entry.dependencies)

    def make(self, unit: Unit, library: Path) -> None:
        """Build a library. A compile error is recorded, not raised, so the build goes on."""
        if library in self.errors:
            return
        if entry := self._compilation.cached(unit):
            outcome = Outcome(entry, is_cached=True)
        else:
            if unit.path not in self._counted:
                self._show_compiling()
            with suppress(IndexError):  # Only the first compilation finds any.
                self.beside_compiling.pop()()
            outcome = self._compilation.compile(unit)
        if outcome.entry is None:
            self._record_failure(unit, library, outcome.log)
            return
        require_named(unit.text, partial(self._compilation.included_files, unit, outcome.entry))
        library.with_suffix(LOG).unlink(missing_ok=True)
        self.write_record(unit, library.with_suffix(RECORD), outcome.entry)
        if unit.kernel:
            write_atomically(library.with_suffix(OBJECT), outcome.entry.object_file)
        write_atomically(library, outcome.entry.library)
        self.count(unit, "cached" if outcome.is_cached else "compiled")
        for warning in warnings_in(outcome.log):
            self._progress.note_once(warning, key=re.sub(r"\w*gemm\w*", "", warning))
        if (intact := read_intact(library)) and (note := intact.resources.compiler_note):
            self._progress.note_once(
                f"{unit.kernel}: {note}. The column compiler_note marks each such kernel.", key=note
            )

    def share(self, unit: Unit, library: Path) -> None:
        """Add an up-to-date library to the shared cache."""
        head, _, dependencies = library.with_suffix(RECORD).read_bytes().partition(b"\n")
        if self._compilation.cache.read(*head.decode().split()) is None:
            object_file = library.with_suffix(OBJECT).read_bytes() if unit.kernel else b""
            entry = CacheEntry(dependencies, object_file, library.read_bytes())
            self._compilation.share(unit, entry)

    def count(self, unit: Unit, outcome: str) -> None:
        """Count a kernel once, as "compiled", "cached" or "current"."""
        if unit.kernel and unit.path not in self._counted:
            self._counted.add(unit.path)
            self._progress.count(outcome)
        elif unit.kernel:
            return
        if outcome == "compiled":
            self._show_compiling()

    def _show_compiling(self) -> None:
        counts = self._progress.counts
        total = len(self._selection.expansion.kernels) - counts["current"] - counts["cached"]
        self._progress.advance("Compiling", counts["compiled"] + len(self.errors), total)

    def _record_failure(self, unit: Unit, library: Path, log: str) -> None:
        lines, path = errors_in(log), library.with_suffix(LOG)
        lines = [*own_declaration(unit.text, lines), *lines]
        write_atomically(path, log)
        self.errors[library] = cause = lines[0].strip()
        # Names and numbers are stripped so that an error common to many kernels is shown once.
        mistake = re.sub(r"\d+", "", cause.replace(unit.path.stem, ""))
        shown = [f"{unit.path.stem} failed to compile:", *lines, f"The whole log is in {path}"]
        self._progress.note_once("\n".join(shown), key=mistake)

    def built(self, kernel: Kernel) -> Built:
        path = self._selection.kernel_file(kernel, ".so")
        intact = read_intact(path)
        if intact is None:
            return Built(kernel, path, error=self.errors.get(path, "its library is damaged"))
        resources = intact.resources
        if resources.shared_bytes is not None:
            dynamic = kernel.family.dynamic_shared_bytes(kernel.point)
            resources = replace(resources, shared_bytes=resources.shared_bytes + dynamic)
        complete = partial(self._complete, kernel) if is_draft(intact.content) else None
        return Built(kernel, path, intact.sha256, resources, complete=complete)

    def _complete(self, kernel: Kernel) -> Path:
        """Build in full a kernel whose own library is a draft, and return the new library."""
        files = self._selection.kernel_file
        if (library := files(kernel, f"{WHOLE}.so")) in self._completed:
            return library
        text = without_draft(render_header(kernel, self._selection.arch))
        unit = Unit(files(kernel, ".hpp"), text, kernel.name, kernel.flags)
        parts = read_intact(library), library.with_suffix(OBJECT).exists()
        if self.changes(unit, library.with_suffix(RECORD)) or not all(parts):
            self.make(unit, library)
        if library in self.errors:
            raise BuildError(f"{kernel.name} failed to compile in full: {self.errors[library]}")
        self._completed.add(library)
        return library

    def write_compile_commands(self, path: Path, kernel_roots: list[Path]) -> None:
        toolchain, entries = self._compilation.toolchain, []
        command = [toolchain.compiler, *(f"-I{root}" for root in kernel_roots), *toolchain.flags]
        for kernel in self._selection.kernels:
            header = self._selection.kernel_file(kernel, ".hpp")
            flags = self._compilation.placed(kernel.flags)
            arguments = [*command, *flags.in_place(flags.compile), "-c", *toolchain.language]
            entries.append(
                {
                    "directory": str(header.parent),
                    "file": header.name,
                    "arguments": [*arguments, header.name],
                }
            )
        write_atomically(path, json.dumps(entries, indent=1) + "\n")
