"""The SCons nodes: a header, an object and a library for each kernel, and the sweep's outputs."""

import functools
import shlex
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

from SCons.Script import Builder, GetOption

from gemmery import DeviceError, __version__
from gemmery.bench.checker_hash import checker_hash_of
from gemmery.bench.method import METHOD_VERSION
from gemmery.codegen.headers import render_header
from gemmery.codegen.sources import read_source
from gemmery.errors import BuildError, InputError
from gemmery.files import digest, write_atomically
from gemmery.locations import PACKAGE, VERIFIER_SOURCE
from gemmery.pipeline import package
from gemmery.pipeline.compilation import Unit
from gemmery.pipeline.libraries import OBJECT, RECORD
from gemmery.pipeline.steps import Steps
from gemmery.release.archives import WHEEL_SOURCES, own_wheels, source_files
from gemmery.sweep.expansion import Kernel

from .actions import Step, StepAction
from .folders import BuildFolder, keep_no_signature
from .trust import FILES_READ, content_decider, is_edited_since_start


class Graph:
    def __init__(self, env: Any, steps: Steps, folder: BuildFolder) -> None:
        self.steps, self.selection, self.folder = steps, steps.selection, folder
        self.kernels = self.selection.kernels
        self.action = StepAction()
        self.builder = Builder(action=self.action)
        self.kernel_folder = env.fs.Dir(str(self.selection.arch_folder / "kernels"))
        self._files: dict[Path, Any] = {}

        self.env = env.Clone()  # the caller's environment keeps its decider and cache
        self._decider = content_decider(steps.progress)
        self.env.Decider(self._decider)
        self.env.CacheDir(None)  # a signature omits the files that the compiler read
        self.files_read = self._value_node(FILES_READ)

    # Paths become nodes directly: as strings, SCons would expand any `$` in them.
    def file(self, path: Path) -> Any:
        if path not in self._files:
            self._files[path] = self.env.fs.File(str(path))
            self.folder.adopt(self._files[path])
            if path.is_relative_to(PACKAGE):
                keep_no_signature(self._files[path])
                # Gemmery's own code was imported when the build began, perhaps before a long wait.
                self._files[path].get_csig()
                if is_edited_since_start(path):
                    self._files[path] = self.value(f"{path} was being edited", time.time())
        return self._files[path]

    def _kernel_file(self, kernel: Kernel, suffix: str) -> Any:
        return self.kernel_folder.File(str(Path(kernel.subfolder, kernel.name + suffix)))

    def _make(self, targets: Iterable[Any], sources: Iterable[Any], step: Step) -> list[Any]:
        """Declare a step, or reuse the nodes of an earlier call that had the same sources."""
        nodes, sources = list(targets), list(dict.fromkeys(sources))
        if hasattr(nodes[0].attributes, "step"):
            earlier, now = set(nodes[0].sources), set(sources)
            if differing := sorted(map(str, now - earlier or earlier - now)):
                raise InputError(
                    f"an earlier call makes {nodes[0].abspath} too, and the two differ in "
                    f"`{differing[0]}`; give one of them another build="
                )
            return nodes
        for node in self.builder(self.env, nodes, sources):
            node.attributes.step = step
            self.folder.adopt(node)
        return nodes

    def make_whole(
        self, paths: Iterable[Path], sources: Iterable[Any], verb: str, run: Callable[[], None]
    ) -> list[Any]:
        """Declare a step that replaces its files atomically, so the old ones stay until then."""
        return list(self.env.Precious(self._make(map(self.file, paths), sources, Step(verb, run))))

    def _with_journal_lock(self, run: Callable[[], None]) -> Callable[[], None]:
        def locked() -> None:
            with self.folder.journal_lock:
                run()

        return locked

    def value(self, name: str, text: object) -> Any:
        """Make a Value node that --debug=explain shows with its name."""
        return self._value_node(f"{name}: {text}")

    def _value_node(self, text: str) -> Any:
        node = self.env.Value(text)
        node.Decider(self._decider)  # the environment's decider covers only files
        return node

    def package_sources(self, name: str) -> list[Any]:
        paths = sorted(
            path for pattern in ("*.py", "*.j2") for path in (PACKAGE / name).rglob(pattern)
        )
        return [self.file(path) for path in paths]

    def _generated(self, target: Any, verb: str, text: str) -> Any:
        """Declare a generated file that depends only on its own text."""
        step = Step(verb, functools.partial(write_atomically, Path(target.abspath), text))
        return self._make([target], [self.value("generated text", digest(text)[:32])], step)[0]

    @functools.cached_property
    def units(self) -> list[Unit]:
        path, arch = self.selection.kernel_file, self.selection.arch
        return [
            Unit(path(k, ".hpp"), render_header(k, arch), k.name, k.flags) for k in self.kernels
        ]

    @functools.cached_property
    def headers(self) -> list[Any]:
        return [
            self._generated(self._kernel_file(kernel, ".hpp"), "generate", unit.text)
            for kernel, unit in zip(self.kernels, self.units, strict=True)
        ]

    @functools.cached_property
    def compiler(self) -> list[Any]:
        toolchain, users = self.steps.toolchain, self.steps.compilation.common_flags
        flags = shlex.join((*toolchain.variables, *toolchain.flags, *users, *toolchain.link_flags))
        return [self.value("compiler", toolchain.identity), self.value("flags", flags)]

    def _compiled(self, targets: Sequence[Any], sources: Sequence[Any], unit: Unit) -> list[Any]:
        """Declare a compilation whose first target is the library.

        The decider checks the included files, since a node for each header of each kernel would be
        far too slow.
        """
        libraries, path = self.steps.libraries, Path(targets[0].abspath)
        kept = vars(targets[0].attributes)
        users = kept.setdefault("users", [])  # the Libraries of each call that has this kernel
        users.append(libraries)

        def make() -> None:
            libraries.make(unit, path)
            for other in users[1:]:
                if path in libraries.errors:
                    other.errors[path] = libraries.errors[path]
                else:
                    other.count(unit, "current")

        kept.setdefault("changes", lambda: libraries.changes(unit, path.with_suffix(RECORD)))
        kept.setdefault("when_current", []).append(lambda: self._found_current(unit, path))
        sources = [*sources, *self.compiler, self.files_read]
        return self._make(targets, sources, Step("compile", make))

    def _found_current(self, unit: Unit, library: Path) -> None:
        """Count an up-to-date library for the progress bar, and add it to a shared cache."""
        self.steps.libraries.count(unit, "current")
        if self.steps.settings.cache and not GetOption("no_exec"):
            self.steps.libraries.share(unit, library)

    @functools.cached_property
    def _libraries_and_objects(self) -> list[list[Any]]:
        """Each kernel's library and object, made in one step so that they always match."""
        self.steps.libraries.check_shared_libraries()
        return [
            self._compiled(
                [self._kernel_file(kernel, ".so"), self._kernel_file(kernel, OBJECT)],
                [
                    header,
                    *([self.value("declared flags", shlex.join(unit.flags))] if unit.flags else []),
                ],
                unit,
            )
            for kernel, header, unit in zip(self.kernels, self.headers, self.units, strict=True)
        ]

    @property
    def libraries(self) -> list[Any]:
        return [library for library, _ in self._libraries_and_objects]

    @property
    def objects(self) -> list[Any]:
        return [object_file for _, object_file in self._libraries_and_objects]

    @functools.cached_property
    def verifier(self) -> list[Any]:
        if self.selection.arch.kind == "cpu":
            return []
        unit = Unit(VERIFIER_SOURCE, read_source(VERIFIER_SOURCE))
        return self._compiled([self.file(self.selection.verifier)], [], unit)

    def compile_commands(self, path: Path) -> Any:
        selected = digest(
            [(k.name, k.subfolder, k.flags) for k in self.kernels],
            str(self.selection.arch_folder),
            str(self.steps.kernel_roots),
        )
        sources = [
            self.value("kernels", selected[:12]),
            *self.compiler,
            self.file(PACKAGE / "pipeline/libraries.py"),
        ]
        write = functools.partial(
            self.steps.libraries.write_compile_commands, path, self.steps.kernel_roots
        )
        return self.env.NoClean(self.make_whole([path], sources, "write", write))[0]

    def has_device(self) -> bool:
        try:
            self.steps.device()
        except DeviceError as error:
            if not self.selection.result_files.results.exists():
                raise BuildError(
                    f"there is no {self.selection.result_files.results} to package, and {error}"
                ) from None
            self.steps.progress.note(
                "No device here runs this arch, so the release rests on the stored verdicts."
            )
            return False
        return True

    @functools.cached_property
    def results(self) -> list[Any]:
        steps, files, settings = self.steps, self.selection.result_files, self.steps.settings
        device, tasks = steps.device(), self.selection.tasks()
        problems = digest([(astuple(task.case), astuple(task.problem)) for task in tasks])
        options = digest(
            [sorted((text, dict(o)) for text, o in k.option_sets.items()) for k in self.kernels],
            [
                (text, sorted(map(str, k.shortlisted[text])), text in k.fallbacks)
                for k in self.kernels
                for text in sorted(k.shortlisted)
            ],
        )
        checker_hashes = sorted(
            {(t.operation.name, checker_hash_of(t.operation)[:12]) for t in tasks}
        )
        values = [
            self.value("problems", f"{len(tasks)} ({problems[:12]})"),
            self.value("run-time options", options[:12]),
            self.value("device", f"{device.model}, {device.driver}"),
            self.value("references and verifier", checker_hashes),
            self.value("baseline", sorted(set(steps.backend.baselines().values()))),
            self.value("variables", " ".join(steps.reproducer.variables)),
            self.value("inputs", f"{settings.init}, seed {settings.seed}"),
            self.value("method", f"{METHOD_VERSION}, {settings.timing}, {device.method}"),
            self.file(PACKAGE / "bench/result_files.py"),
            self.file(PACKAGE / "pipeline/reproducers.py"),
        ]
        sources = [*values, self.compiler[0], *self.verifier, *self.libraries]
        nodes = self.make_whole(
            [files.run, files.results, files.best],
            sources,
            "measure for",
            self._with_journal_lock(steps.measure),
        )
        if steps.must_measure():
            self.env.AlwaysBuild(nodes[0])
        return nodes

    def package(self, measured: bool, after: Sequence[Any]) -> list[Any]:
        package.require_own_folder(self.steps)
        identity = package.release_identity(self.steps)
        results = self.results[1] if measured else self.file(self.selection.result_files.results)
        sources = [
            self.value("release", f"{identity}, by Gemmery {__version__}"),
            self.value("operations", digest(package.operation_notes(self.steps))[:12]),
            self.value("atomics", self.steps.settings.atomics),
            self.value("batch_invariant", self.steps.settings.batch_invariant),
            self.value("checked on a device", measured),
            *self.compiler, self.files_read, results, *self.libraries, *self.objects,
            *self.package_sources("release"), *map(self.file, source_files(WHEEL_SOURCES)),
            self.file(PACKAGE / "pipeline/package.py"),
        ]  # fmt: skip
        paths = identity.files_in(self.selection.folder)
        run = self._with_journal_lock(lambda: package.package(self.steps, measured))
        nodes = self.make_whole(paths, sources, "package", run)
        # Without a device no node tracks the verdicts, so they are looked up in every run.
        if not measured or not own_wheels(identity, self.selection.folder / "dist"):
            self.env.AlwaysBuild(nodes[0])
        nodes[0].attributes.changes = lambda: package.dispatch_changes(self.steps)
        self.env.Requires(nodes, after)
        return nodes

    def exports(self) -> list[Any]:
        exports = [
            self._generated(
                self.file(package.export_path(self.steps, kernel)),
                "export",
                package.export_text(self.steps, unit),
            )
            for kernel, unit in zip(self.kernels, self.units, strict=True)
        ]
        if not GetOption("no_exec"):
            package.drop_unselected_exports(self.steps)
        return exports
