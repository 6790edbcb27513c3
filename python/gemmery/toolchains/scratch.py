"""Runs one compile request in a scratch folder, and lists the files that it read."""

import functools
import os
import posixpath
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path

from gemmery.errors import BuildError, Interrupted
from gemmery.toolchains import inputs
from gemmery.toolchains.dependencies import (
    OUTSIDE,
    Dependencies,
    FileView,
    file_state,
    folders_from_environment,
    loader_settings,
    names_in_rule,
    probes_in,
    was_seen,
)
from gemmery.toolchains.symbols import without_unique_symbols
from gemmery.toolchains.toolchain import (
    ASSEMBLER_RULE,
    KERNELS,
    LIBRARY,
    OBJECT,
    RULE,
    CompileRequest,
    find_program,
    program_output,
)

SENT = "sent"  # in place of the hash of a file that came with the request
_HEADER_LIST = "headers.txt"
_PREPROCESSED = "preprocessed.txt"
_ENVIRONMENT = {
    # For HIP, -MD lists only what the host's pass read. With these, clang lists every pass's.
    "CC_PRINT_HEADERS": "1",
    "CC_PRINT_HEADERS_FILE": _HEADER_LIST,
    "LANGUAGE": "C",  # the log is searched for English words
    "PWD": "/proc/self/cwd",  # debug information would hold the scratch folder's name
}


@dataclass(frozen=True)
class Compiled:
    log: str
    dependencies: Dependencies | None = None  # None if the compile failed
    object_file: bytes = b""
    library: bytes = b""
    linked: tuple[str, ...] = ()  # the user's libraries in the final link
    modified: tuple[str, ...] = ()  # files that may have changed while they were being read


class _Failed(Exception):
    pass


def compile_in_scratch(request: CompileRequest, stop: threading.Event) -> Compiled:
    """Compile with relative paths, so that no real path reaches nvcc's shell or the output."""
    with tempfile.TemporaryDirectory(prefix="gemmery-", ignore_cleanup_errors=True) as folder:
        job = _Job(request, Path(folder), stop)
        try:
            return job.run()
        except _Failed:
            return Compiled(job.log)


@functools.cache
def _binary_utility(linker: str, name: str) -> str:
    """Find the binutils program that belongs to the compiler, which may be a cross compiler."""
    if found := find_program(program_output(linker, f"-print-prog-name={name}").strip(), name):
        return found
    raise BuildError(f"{name} was not found beside {linker} or on PATH; install binutils")


class _Job:
    def __init__(self, request: CompileRequest, scratch: Path, stop: threading.Event) -> None:
        self._request, self._scratch, self._stop = request, scratch, stop
        self.log = ""

    def run(self) -> Compiled:
        request, began = self._request, time.time()
        self._stage()
        read: list[str] = []
        linked: tuple[str, ...] = ()
        for arguments in filter(None, (*request.parts, request.compile)):
            read += self._compile(arguments)
        if request.public_symbols:
            read += self._localise_symbols()
            read += [word for word in request.archives if not word.startswith("-")]
        if request.link:
            choices = (word for word in request.link if word.startswith(("-fuse-ld", "-B/")))
            listing = inputs.listing_flags(request.linker, *choices, "-Wl,--help")
            opened = self._link(request.linker, *request.link, *listing)
            linked = self._users_libraries(opened)
            read += [name for name in opened if not inputs.is_system_library(name)]
        # Some flags name a file that no list has, such as a response file, a plugin or a profile.
        named = inputs.paths_in_flags((*request.compile, *request.users_link_flags))
        dependencies, modified = self._dependencies([*read, *linked, *named], began)
        if linked:
            dependencies = replace(dependencies, loader=loader_settings())
        library = self._required(LIBRARY) if request.link else b""
        return Compiled(self.log, dependencies, self._content(OBJECT), library, linked, modified)

    def _stage(self) -> None:
        for name, content in self._request.files.items():
            (self._scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (self._scratch / name).write_bytes(content)
        for name in self._request.searched:  # or a name such as FOLDER/../x.h is not found
            if name not in self._request.links:
                (self._scratch / name).mkdir(parents=True, exist_ok=True)
        for name, target in self._request.links.items():
            (self._scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (self._scratch / name).symlink_to(target)

    def _compile(self, arguments: Sequence[str]) -> list[str]:
        """Compile, and return the files that the compiler and its assembler read."""
        request = self._request
        self._execute(request.compiler, *arguments)
        listed = os.fsdecode(self._content(_HEADER_LIST)).splitlines()
        read = [re.sub(r"\\(.)", r"\1", name) for name in listed]
        read += names_in_rule(os.fsdecode(self._required(RULE)))
        # If a precompiled header replaces a file of -include, the compiler lists neither.
        forced = (name for option, name in pairwise(arguments) if option == "-include")
        read += self._existing([name + end for name in forced for end in ("", ".gch", ".pch")])
        if assembled := self._content(ASSEMBLER_RULE):
            return [*read, *self._existing(list(names_in_rule(os.fsdecode(assembled))))]
        paths = (str(self._scratch / name) for name in self._existing(read))
        if any(file_state(path).may_name_assembler_files for path in paths):
            preprocessing = ("-E" if word == "-c" else word for word in arguments[:-1])
            self._execute(request.compiler, *preprocessing, _PREPROCESSED)
            text = os.fsdecode(self._content(_PREPROCESSED))
            read += inputs.assembler_files(text, request.searched, self._scratch)
        return read

    def _link(self, *command: str) -> list[str]:
        """Link, and return the files that the linker read."""
        trace = self._execute(*command, logs_output=False)
        rule = os.fsdecode(self._content(inputs.LINKER_LIST))
        opened = self._existing(list(inputs.linker_files(trace, rule)))
        members = (inputs.thin_members(name, self._scratch / name) for name in opened)
        return [*opened, *chain(*members)]

    def _existing(self, names: Sequence[str]) -> list[str]:
        """Keep the names that are files, except the tools' own temporary files."""
        lasting = (name for name in dict.fromkeys(names) if not name.startswith(str(self._scratch)))
        return [name for name in lasting if os.path.isfile(self._scratch / name)]  # noqa: PTH113

    def _localise_symbols(self) -> list[str]:
        """Link in the static libraries, localise non-public symbols, and return the files read.

        The partial link also dissolves COMDAT groups. Otherwise a release would keep only one
        kernel's copy of each template or inline function, even if the copies differ.
        """
        request, merged = self._request, "merged.o"
        ld = _binary_utility(request.linker, "ld")
        opened = self._link(
            ld, *inputs.listing_flags(ld, "--help"), "-r", "-d", "--force-group-allocation", OBJECT,
            *(arguments[-1] for arguments in request.parts),
            "--start-group", *request.archives, "--end-group", "-o", merged,
        )  # fmt: skip
        (self._scratch / merged).write_bytes(without_unique_symbols(self._required(merged)))
        kept = (word for name in request.public_symbols for word in ("-G", name, "-W", name))
        stripping = () if request.debug else ("--strip-unneeded",)
        self._execute(_binary_utility(request.linker, "objcopy"), *kept, *stripping, merged, OBJECT)
        return opened

    def _library_names(self) -> set[str]:
        """List the file names that the user's -l flags may mean."""
        stems = (word[2:] for word in self._request.users_link_flags if word.startswith("-l"))
        return {
            name
            for stem in stems
            for name in ([stem[1:]] if stem[:1] == ":" else [f"lib{stem}.so", f"lib{stem}.a"])
        }

    def _users_libraries(self, opened: Sequence[str]) -> tuple[str, ...]:
        """List the libraries that the user's flags name, and those that they load in turn."""
        names = {*self._library_names(), *map(posixpath.basename, self._request.users_link_flags)}
        named = [path for path in opened if path[:1] == "/" and posixpath.basename(path) in names]
        loaded = (
            inputs.loaded_libraries(self._scratch / LIBRARY)
            if self._request.users_link_flags
            else []
        )
        return tuple(dict.fromkeys([*named, *loaded]))

    def _dependencies(self, read: list[str], began: float) -> tuple[Dependencies, tuple[str, ...]]:
        request = self._request
        tops = {name.split("/")[0] for name in (*request.files, *request.searched) if "/" in name}
        mounts = {name: [target] for name, target in request.links.items()}
        view = FileView(mounts | {top: [self._scratch / top] for top in (KERNELS, *tops)})

        def sent(name: str) -> bytes | None:
            return request.files.get(posixpath.normpath(name))

        def hash_of(name: str) -> str:
            return view.hash(name) if sent(name) is None else SENT

        names = sorted(filter(view.locate, {name.removeprefix("./") for name in read}))
        probes = set(probes_in(request.files.get(request.source, b"")))
        for name in names:
            content = sent(name)
            probes.update(
                file_state(view.locate(name) or name).probes
                if content is None
                else probes_in(content)
            )
        probes.update(self._library_names())
        folders = [name for name in read if name[:1] == "/" and Path(name).is_dir()]
        searched = (
            *request.searched,
            *folders,
            *folders_from_environment(bool(request.users_link_flags)),
        )
        draft = Dependencies(dict.fromkeys(names, SENT), searched, tuple(sorted(probes)))
        files = draft.rescan(view, hash_of, absolute=False)
        files |= draft.rescan(view, hash_of, absolute=True)
        in_place = {name: view.locate(name) or name for name in files if sent(name) is None}
        modified = (name for name, path in in_place.items() if not file_state(path).predates(began))
        # nvcc also lists the names in #line directives, which need never have been files.
        removed = (n for n in read if not view.locate(n) and (OUTSIDE.match(n) or was_seen(n)))
        return replace(draft, files=files), (*modified, *removed)

    def _content(self, name: str) -> bytes:
        with suppress(FileNotFoundError):
            return (self._scratch / name).read_bytes()
        return b""

    def _required(self, name: str) -> bytes:
        if not (content := self._content(name)):
            self.log += f"error: the compiler succeeded, but wrote no {name}\n"
            raise _Failed
        return content

    def _execute(self, *command: str, logs_output: bool = True) -> str:
        """Run a command in the scratch folder, log its messages, and return its stdout."""
        with subprocess.Popen(
            command,
            cwd=self._scratch,
            env={**os.environ, **_ENVIRONMENT, "TMPDIR": str(self._scratch)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # so that its children can be ended with it
        ) as process:
            printed = None
            while printed is None:
                with suppress(subprocess.TimeoutExpired):
                    printed = process.communicate(timeout=0.2)
                if self._stop.is_set():
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    raise Interrupted
        output, errors = printed
        self.log += (errors + output if logs_output else errors).decode(errors="replace")
        if process.returncode < 0:
            killer = signal.Signals(-process.returncode).name
            self.log += f"error: the compiler was killed by {killer}\n"
        elif process.returncode and not self.log.strip():
            self.log = f"error: the compiler gave no output (status {process.returncode})\n"
        if process.returncode:
            raise _Failed
        return os.fsdecode(output)
