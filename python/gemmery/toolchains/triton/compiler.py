"""Starts the Triton process for a kernel, and puts its binaries into the kernel's header."""

import atexit
import importlib.util
import json
import os
import pickle
import re
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemmery.archs import Arch
from gemmery.errors import InputError, Interrupted
from gemmery.files import digest
from gemmery.toolchains.dependencies import file_state
from gemmery.toolchains.toolchain import Resources
from gemmery.toolchains.triton.messages import ANSWER, QUESTION, Binary, Description
from gemmery.toolchains.triton.stencils import Stencil

# This line of a header says what Triton must compile, so it is part of the cache key.
_ORDER = re.compile(r"^// The build puts Triton's binaries here: (\w+) (.*)$", re.MULTILINE)
# In a header with this line, only the binaries for the tuned problems are compiled.
DRAFT = "\n// This is a draft, for timing. A kernel is compiled in full before its trials."
_LEFT_OUT = "left out of a draft of "
_IMAGE = re.compile(rb"\x7fELF\x02\x01.{12}[\xbe\xe0]\0", re.DOTALL)  # a GPU's ELF file
# With no GPU in sight, a file is imported alike on every machine, and takes none of its memory.
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
_AT_ONCE = 4
_IDLE_SECONDS = 20  # a server may hold PyTorch, and so a gigabyte of memory
_ESCAPES = [f"\\{byte:o}" for byte in range(256)]


class TritonFailure(Exception):
    """A request failed. The message is Triton's output."""


class TritonProcess:
    """A server that has imported one kernel. It ends when idle, and a request starts it again."""

    def __init__(self, source: Path, entry: str, arch: Arch) -> None:
        if importlib.util.find_spec("triton") is None:
            raise InputError(
                f"{source.name} is a Triton kernel, and Triton is not installed; run "
                "`pip install 'gemmery[triton]'`. Only the build needs it, and a release does not"
            )
        self._source, self._arguments = source, (source, entry, arch.name)
        self._lock = threading.RLock()
        self._requests: socket.socket | None = None  # closing it ends the server
        self._open_requests, self._timer = 0, threading.Timer(0, self.close)
        self.description = self._start()
        self._close_when_idle()
        atexit.register(self.close)

    def _start(self) -> Description:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, tempfile.TemporaryDirectory(prefix="gemmery-") as folder:
            answer = Path(folder, ANSWER)
            self._process = subprocess.Popen(
                [sys.executable, "-Pum", f"{__package__}.server", *self._arguments, answer],
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            assert self._process.stdout
            with self._process.stdout as output:
                log = output.read().decode(errors="replace").strip()
            if not answer.exists():
                self.close()
                ending = f"ended Python with status {self._process.returncode}"
                raise InputError(log or f"importing {self._source} {ending}")
            description: Description = pickle.loads(answer.read_bytes())
        return description

    def close(self) -> None:
        """End the server and its forks, and wait for it."""
        with self._lock:
            if self._requests:
                self._requests.close()
                self._requests = None
                self._process.wait()

    def _close_when_idle(self) -> None:
        def close_if_idle() -> None:
            with self._lock:
                if not self._open_requests:
                    self.close()

        self._timer.cancel()
        self._timer = threading.Timer(_IDLE_SECONDS, close_if_idle)
        self._timer.daemon = True
        self._timer.start()

    @contextmanager
    def _running(self) -> Iterator[socket.socket]:
        with self._lock:
            if not self._requests and self._start().identity != self.description.identity:
                self.close()
                raise TritonFailure(f"error: {self._source} changed during the build")
            assert self._requests
            self._open_requests += 1
        try:
            yield self._requests
        finally:
            with self._lock:
                self._open_requests -= 1
                self._close_when_idle()

    def is_current(self) -> bool:
        files = self.description.files.items()
        return all(Path(path).is_file() and file_state(path).sha256 == x for path, x in files)

    def ask(self, method: str, *arguments: Any, stop: threading.Event | None = None) -> Any:
        """Call a method of the server's kernel in a fork. Return its result and its output."""
        with (
            self._running() as requests,
            tempfile.TemporaryDirectory(prefix="gemmery-", ignore_cleanup_errors=True) as folder,
        ):
            Path(folder, QUESTION).write_bytes(pickle.dumps((method, arguments)))
            log = _output_of_request(requests, folder, stop)
            if not Path(folder, ANSWER).exists():
                raise TritonFailure(log if "error: " in log else f"error: Triton crashed\n  {log}")
            return pickle.loads(Path(folder, ANSWER).read_bytes()), log


def _output_of_request(requests: socket.socket, folder: str, stop: threading.Event | None) -> str:
    ours, theirs = socket.socketpair()
    with ours:
        with theirs, suppress(ConnectionError):
            socket.send_fds(requests, [os.fsencode(folder)], [theirs.fileno()])
        ours.settimeout(0.2)
        parts: list[bytes] = []
        while parts[-1:] != [b""]:
            if stop and stop.is_set():
                raise Interrupted
            with suppress(TimeoutError):
                parts.append(ours.recv(1 << 16))
    return b"".join(parts).decode(errors="replace")


_by_source: dict[tuple[Path, str, str], TritonProcess] = {}
_by_identity: dict[str, TritonProcess] = {}
_drafted: dict[str, tuple[list[Binary], str]] = {}  # each draft's binaries and Triton's output


def triton_process(source: Path, entry: str, arch: Arch) -> TritonProcess:
    """Return the kernel's process, and start one if there is none or its files have changed."""
    key = source, entry, arch.name
    if key not in _by_source or not _by_source[key].is_current():
        _by_source[key] = process = TritonProcess(source, entry, arch)
        _by_identity[process.description.identity] = process
    return _by_source[key]


@dataclass(frozen=True)
class WithBinaries:
    header: str
    log: str
    resources: Resources
    stencil: Stencil | None  # of a draft, whose header still has to go through it


def needs_triton(header: str) -> bool:
    return _ORDER.search(header) is not None


def without_draft(header: str) -> str:
    return header.replace(DRAFT, "")


def is_draft(library: bytes) -> bool:
    return _LEFT_OUT.encode() in library


def with_binaries(header: str, debug: bool, stop: threading.Event | None = None) -> WithBinaries:
    """Compile what a header asks of Triton, or raise TritonFailure."""
    order = _ORDER.search(header)
    assert order
    process, variants = _by_identity[order[1]], json.loads(order[2])
    tuned, others = ([x for x in variants if x["is_tuned"] == each] for each in (True, False))
    if (key := digest(order[0], debug)) in _drafted:
        binaries, log = _drafted[key]
    else:
        binaries, log = process.ask("compile", tuned, None, debug, stop=stop)
    stencil, defined = None, []
    if DRAFT in header:
        _drafted[key], stencil = (binaries, log), Stencil()
        # A draft holds the order's hash, so it changes whenever the whole kernel would.
        defined = [f"{{nullptr, {stencil.field(_LEFT_OUT + key)}}}" for _ in others]
    elif others:

        def compile_one(variant: object) -> Any:
            return process.ask("compile", [variant], binaries[0], debug, stop=stop)

        # A winner's whole kernel is awaited alone, so it may have several cores.
        with ThreadPoolExecutor(_AT_ONCE if key in _drafted else 1) as pool:
            answers = list(pool.map(compile_one, others))
        defined = [binary or "{}" for [binary], _ in answers]
        log += "".join(output for _, output in answers)
    of_kind: dict[bool, Iterator[Binary | str]] = {True: iter(binaries), False: iter(defined)}
    listed = (next(of_kind[each["is_tuned"]]) for each in variants)
    definitions = "".join(_definition(index, each, stencil) for index, each in enumerate(listed))
    first = binaries[0]
    resources = Resources(
        first.registers, first.shared_bytes, first.spill_bytes, first.compiler_note
    )
    return WithBinaries(header.replace(order[0], definitions), log, resources, stencil)


def binaries_in(library: bytes) -> list[bytes]:
    """Find the binaries that Triton compiled. Each goes on to the library's end."""
    is_triton = b"Triton has not compiled this kernel" in library
    return [library[found.start() :] for found in _IMAGE.finditer(library) if is_triton]


def triton_program(name: str) -> str:
    """Find one of the NVIDIA tools that come with Triton."""
    spec = importlib.util.find_spec("triton")
    return str(Path(str(spec and spec.origin)).parent / "backends/nvidia/bin" / name)


def _definition(index: int, binary: Binary | str, stencil: Stencil | None) -> str:
    """Define an existing::Binary of common/existing/triton.hpp. Text initialises an absent one."""
    if isinstance(binary, str):
        return f"existing::Binary binary_{index}_ = {binary};\n"
    numbers = (
        binary.threads, binary.shared_bytes, binary.cluster, binary.scratch_bytes,
        binary.tensor_memory, binary.is_cooperative, binary.overlaps_previous, binary.is_narrowed,
    )  # fmt: skip
    if stencil:
        literals: list[int | str | bytes] = [binary.image, binary.name, *numbers]
        fields = ", ".join(map(stencil.field, literals))
        return f"existing::Binary binary_{index}_ = {{{fields}}};\n"
    fields = ", ".join(map(json.dumps, (binary.name, *numbers)))
    image = "".join(map(_ESCAPES.__getitem__, binary.image))
    return (
        f'alignas(64) const char image_{index}_[] = "{image}";\n'
        f"existing::Binary binary_{index}_ = {{image_{index}_, {fields}}};\n"
    )
