"""Compiles a source into an object file and a library, or takes them from the cache."""

import functools
import hashlib
import posixpath
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gemmery.codegen.c_types import with_probe, with_types
from gemmery.codegen.rejections import declining_stub
from gemmery.codegen.remedies import has_lean_headers, remedy_for
from gemmery.codegen.sources import SourceTree, with_real_path
from gemmery.errors import InputError
from gemmery.files import digest
from gemmery.pipeline.backends import Backend
from gemmery.pipeline.settings import Settings
from gemmery.progress import Progress
from gemmery.toolchains.cache import Cache, CacheEntry
from gemmery.toolchains.dependencies import Dependencies, FileView
from gemmery.toolchains.diagnostics import missing_headers
from gemmery.toolchains.flag_steps import FlagsByStep, split_by_step
from gemmery.toolchains.flags import with_absolute_paths
from gemmery.toolchains.inputs import thin_members
from gemmery.toolchains.local_compiler import LocalCompiler
from gemmery.toolchains.machine_code import shares_memory
from gemmery.toolchains.pytorch import LEAN_FLAGS, LEAN_FOLDER, lean_headers
from gemmery.toolchains.scratch import SENT, Compiled
from gemmery.toolchains.symbols import public_symbols
from gemmery.toolchains.toolchain import (
    KERNELS,
    CompileRequest,
    Toolchain,
    is_host_only,
    parts_of,
)
from gemmery.toolchains.trailer import with_trailer
from gemmery.toolchains.triton import stencils
from gemmery.toolchains.triton.compiler import TritonFailure, needs_triton, with_binaries

_MOST_TRIES = 3
_IN_TURN = "GEMMERY_IN_TURN"  # serialises the calls to an existing kernel
_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".def")


@dataclass(frozen=True)
class Unit:
    """One source file to compile."""

    path: Path
    text: str
    kernel: str = ""  # the kernel that it defines, whose symbols are made local
    flags: tuple[str, ...] = ()  # the flags that its family and sweep declare
    is_dispatch: bool = False  # a release's dispatch code, which is compiled but not linked


@dataclass(frozen=True)
class Outcome:
    entry: CacheEntry | None  # None if the compilation failed
    log: str = ""
    is_cached: bool = False


class Compilation:
    def __init__(
        self,
        settings: Settings,
        kernel_roots: Sequence[Path],
        cache_folder: Path,
        backend: Backend,
        progress: Progress,
    ) -> None:
        self._settings, self._roots, self._backend = settings, kernel_roots, backend
        self._progress = progress
        self._local = LocalCompiler(progress, backend.stop)  # Triton runs here, even with Dask
        self.cache = Cache(cache_folder)
        self.reads_cache = self.writes_cache = True
        try:
            self.common_flags = with_absolute_paths(settings.flags, Path())
        except InputError as error:
            raise InputError(f"flags=: {error}") from None
        self.placed = functools.cache(lambda own: split_by_step((*own, *self.common_flags)))
        self._changes: dict[tuple[str, tuple[str, ...]], list[str]] = {}
        self._views: dict[tuple[str, ...], FileView] = {}
        self._found_needed: set[str] = set()  # files that no plain #include leads to
        self._stencils: dict[Unit, Compiled] = {}
        self._stencil_locks: dict[Unit, threading.Lock] = {}
        self._lock = threading.Lock()

    @functools.cached_property
    def toolchain(self) -> Toolchain:
        return self._backend.toolchain()

    def view(self, flags: FlagsByStep) -> FileView:
        return FileView({KERNELS: self._roots} | {n: [path] for n, path in flags.mounts.items()})

    def bare_request(self, unit: Unit) -> CompileRequest:
        """Make a request that has the unit's commands but none of its files."""
        toolchain, flags = self.toolchain, self.placed(unit.flags)
        # A sanitizer's report names lines only if the library keeps its line information.
        compiling = ["-g"] * flags.is_sanitized + flags.compile
        is_lean = has_lean_headers(unit.text, unit.flags)
        compiling = [*LEAN_FLAGS * is_lean, *compiling]
        parts = tuple(
            toolchain.part_arguments(unit.path.name, number, language, compiling)
            for number, language in parts_of(unit.text).items()
        )
        # Taking turns on a GPU needs device code.
        if toolchain.host_language and is_host_only(unit.text) and f"-D{_IN_TURN}" not in compiling:
            toolchain = replace(toolchain, language=toolchain.host_language)
        return toolchain.request(
            source=unit.path.name,
            compile=toolchain.compile_arguments(unit.path.name, compiling, unit.is_dispatch),
            parts=parts,
            searched=(KERNELS, *[LEAN_FOLDER] * is_lean, *flags.searched),
            public_symbols=public_symbols(unit.kernel) if unit.kernel else (),
            archives=tuple(flags.archives),
            link=() if unit.is_dispatch else toolchain.link_arguments(flags.link),
            users_link_flags=tuple(flags.link),
            debug=self._settings.debug or flags.is_sanitized,
        )

    def key(self, unit: Unit) -> str:
        """Hash the source and commands as a cache key. Only a debug build's key includes paths."""
        request, mounts = self.bare_request(unit), self.placed(unit.flags).mounts
        paths = [*map(str, (unit.path, *self._roots, *mounts.values()))] if request.debug else []
        commands = request.compile, request.public_symbols, request.archives, request.link
        return digest(self.toolchain.identity, self.toolchain.variables, commands, unit.text, paths)

    def known_changes(self, unit: Unit, dependencies_id: str) -> list[str] | None:
        """The cached result of `changes`, if any. Most kernels share one list of dependencies."""
        return self._changes.get((dependencies_id, unit.flags))

    def changes(self, unit: Unit, dependencies: Dependencies) -> list[str]:
        """List the real paths of the dependencies that were edited, added or removed."""
        with self._lock:
            if (known := self.known_changes(unit, dependencies.id)) is not None:
                return known
            view = self._views.setdefault(unit.flags, self.view(self.placed(unit.flags)))
            names = dependencies.changes_here(view) or self._backend.system_changes(dependencies)
            paths = [view.locate(name) or name for name in names]
            self._changes[dependencies.id, unit.flags] = paths
            return paths

    def included_files(self, unit: Unit, entry: CacheEntry) -> Iterator[str]:
        """Yield the user's files that the unit may include, then the system headers read."""
        flags = self.placed(unit.flags)
        view = self.view(flags)
        read = Dependencies.parse(entry.dependencies).files
        users = [name for name in read if name[0] != "/"]

        def paths(names: Iterable[str]) -> Iterator[str]:
            others = (n for n in names if n != unit.path.name and not n.startswith(f"{KERNELS}/"))
            return filter(None, map(view.locate, others))

        yield from paths(users)
        yield from paths(sorted(SourceTree(view, list(flags.searched)).reached_from(unit.text)))
        yield from paths(name for name in read if name[0] == "/")

    def cached(self, unit: Unit) -> CacheEntry | None:
        key = self.key(unit)
        for candidate in self.cache.ids(key) if self.reads_cache else ():
            entry = None if self.known_changes(unit, candidate) else self.cache.read(key, candidate)
            if entry and not self.changes(unit, Dependencies.parse(entry.dependencies)):
                return entry
        return None

    def share(self, unit: Unit, entry: CacheEntry) -> None:
        try:
            if self.writes_cache:
                self.cache.write(self.key(unit), entry)
        except OSError as error:
            self._progress.note_once(
                f"Cannot add to the cache {self.cache.folder}: {error.strerror}"
            )

    def compile(self, unit: Unit) -> Outcome:
        typed, triton = unit, None
        if needs_triton(unit.text):
            try:
                with self._local.slot():
                    triton = with_binaries(unit.text, self._settings.debug, self._backend.stop)
            except TritonFailure as failure:
                return Outcome(None, str(failure))
            typed = replace(unit, text=triton.header)
        if probe := with_probe(unit.text):
            log = self._compile_settled(replace(unit, text=probe)).log
            typed = replace(unit, text=with_types(unit.text, log))
        if triton and triton.stencil:
            compiled = self._from_stencil(typed, triton.stencil)
        else:
            compiled = self._compile_settled(typed)
        while more := remedy_for(unit.text, typed.flags, compiled.log):
            typed = replace(typed, flags=(*typed.flags, *more))
            compiled = self._compile_settled(typed)
        if compiled.dependencies is None and (declining := declining_stub(unit.text, compiled.log)):
            text, more = declining
            compiled = self._compile_settled(replace(unit, text=text, flags=(*typed.flags, *more)))
        elif (
            compiled.dependencies
            and f"The build defines {_IN_TURN}" in unit.text
            and shares_memory(compiled.object_file, unit.kernel)
        ):
            compiled = self._compile_settled(replace(typed, flags=(*typed.flags, f"-D{_IN_TURN}")))
        flags = self.placed(unit.flags)
        log = compiled.log + (triton.log if triton else "")
        for name, path in flags.mounts.items():
            log = log.replace(name, str(path))
        if compiled.dependencies is None:
            return Outcome(None, log)
        # A measurement also depends on the shared libraries, so their hashes are added.
        hashes = (compiled.dependencies.files.get(name) for name in compiled.linked)
        resources = triton.resources if triton else self.toolchain.read_resources(log)
        library = compiled.library and with_trailer(compiled.library, resources, hashes)
        entry = CacheEntry(compiled.dependencies.text, compiled.object_file, library)
        self.share(unit, entry)
        return Outcome(entry, log)

    def _from_stencil(self, unit: Unit, stencil: stencils.Stencil) -> Compiled:
        """Make a Triton kernel's draft from a library that its other configs share."""
        text = stencil.source(unit.text, unit.kernel)
        shared = Unit(Path(f"{stencils.KERNEL}.hpp"), text, stencils.KERNEL, unit.flags)
        with self._stencil_locks.setdefault(shared, threading.Lock()):
            if shared not in self._stencils:
                self._stencils[shared] = self._compile_settled(shared)
        compiled = self._stencils[shared]
        return replace(compiled, library=compiled.library and stencil.filled(compiled.library))

    def _compile_settled(self, unit: Unit) -> Compiled:
        """Compile until the files that the compiler read match those on this machine.

        They differ if a file was saved meanwhile, or if the request lacked one that a macro names.
        """
        flags, tries = self.placed(unit.flags), 0
        while True:
            request, tree, by_absolute_path = self._request(unit)
            compiled = self._backend.compile(request)
            if compiled.dependencies is None:
                folders = {posixpath.dirname(name) for name in request.files} - {""}
                spellings = missing_headers(compiled.log)
                differing = [name for s in spellings for name in tree.find(s, sorted(folders))]
            else:
                files = dict(compiled.dependencies.files)
                for name in [name for name, sha256 in files.items() if sha256 == SENT]:
                    files[name] = hashlib.sha256(tree.content(name)).hexdigest()
                ours = by_absolute_path | set(map(str, flags.shared_libraries))
                also_here = tuple(sorted(n for n in files if posixpath.normpath(n) in ours))
                dependencies = replace(compiled.dependencies, files=files, also_here=also_here)
                compiled = replace(compiled, dependencies=dependencies)
                differing = [*dependencies.changes_here(self.view(flags)), *compiled.modified]
            view = self.view(flags)
            lacking = {
                view.normalized(name)
                for name in self._sendable(differing, request)
                if view.locate(name) and posixpath.normpath(name) not in request.files
            }
            if lacking:
                self._found_needed = self._found_needed | lacking
            elif compiled.dependencies is None or not differing:
                return compiled
            elif (tries := tries + 1) == _MOST_TRIES:
                where = "keeps changing" if self._backend.shares_files else "differs on the worker"
                return Compiled(f"error: {view.locate(differing[0]) or differing[0]} {where}\n")

    @staticmethod
    def _sendable(names: Iterable[str], request: CompileRequest) -> list[str]:
        """Keep the names that lie inside the scratch folder and not behind one of its links."""
        in_place = tuple(f"{link}/" for link in request.links)
        return [
            name
            for name in names
            if not name.startswith(in_place)
            and not posixpath.normpath(name).startswith(("/", "../"))
        ]

    def _request(self, unit: Unit) -> tuple[CompileRequest, SourceTree, set[str]]:
        """Return the request, its source tree, and the files included by absolute path."""
        flags, request = self.placed(unit.flags), self.bare_request(unit)
        view = self.view(flags)
        # Debug builds copy their files, to add a line that gives each file's real path.
        if self._backend.shares_files and not request.debug:
            request = replace(request, links=flags.mounts)
        tree = SourceTree(view, [name for name in request.searched if name not in request.links])
        forced = [name for spelling in flags.forced for name in (spelling, *tree.find(spelling))]
        forced += (
            lean_headers() if LEAN_FOLDER in request.searched else []
        )  # PyTorch includes them.
        reached = tree.reached_from(
            unit.text, self._sendable((*forced, *self._found_needed), request)
        )
        # Sending the neighbouring headers too avoids most retries.
        reached |= {
            f"{folder}/{name}"
            for folder in {posixpath.dirname(n) for n in reached if n.startswith(f"{KERNELS}/")}
            for name in view.entries(folder)
            if name.endswith(_HEADER_SUFFIXES) and view.locate(f"{folder}/{name}")
        }
        sources = {unit.path.name: (unit.text.encode(), str(unit.path))} | {
            posixpath.normpath(name): (tree.content(name), view.locate(name) or name)
            for name in sorted(self._sendable(reached, request))
        }
        files = {
            name: with_real_path(content, path) if request.debug else content
            for name, (content, path) in sources.items()
        }
        for archive in self._sendable(filter(view.locate, flags.archives), request):
            members = thin_members(archive, Path(view.locate(archive) or archive))
            names = self._sendable(filter(view.locate, (archive, *members)), request)
            files |= {posixpath.normpath(name): tree.content(name) for name in names}
        return replace(request, files=files), tree, {n for n in reached if n.startswith("/")}
