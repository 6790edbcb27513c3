"""Runs compile requests on this machine."""

import os
import shlex
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gemmery.errors import Interrupted
from gemmery.files import device_lock_folder, folder_lock
from gemmery.machine import compiler_slots
from gemmery.progress import Progress
from gemmery.toolchains.toolchain import OUTPUT, CompileRequest


@dataclass(frozen=True)
class Compiled:
    output: bytes | None  # None if the compiler failed
    log: str


Compile = Callable[[CompileRequest], Compiled]


class LocalCompiler:
    def __init__(self, progress: Progress, stop: threading.Event) -> None:
        self._slots = threading.Semaphore(compiler_slots())
        self._progress = progress
        self._stop = stop

    def __call__(self, request: CompileRequest) -> Compiled:
        def on_wait() -> None:
            self._progress.note_once("Waiting for another build to finish timing on the cpu")

        with self._slots, folder_lock(device_lock_folder("cpu"), on_wait, self._stop, shared=True):
            if self._stop.is_set():
                raise Interrupted
            self._progress.command(shlex.join([request.compiler, *request.arguments]))
            return compile_in_scratch(request, self._stop)


def compile_in_scratch(request: CompileRequest, stop: threading.Event) -> Compiled:
    """Each run gets a scratch folder and relative paths, so no path of the user's reaches the
    compiler: not its shell, which would expand `$`, and not its output, which must not vary.
    """
    with tempfile.TemporaryDirectory(prefix="gemmery-", ignore_cleanup_errors=True) as scratch:
        for name, content in request.files.items():
            path = Path(scratch, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return _run([request.compiler, *request.arguments], Path(scratch), stop)


def _run(command: list[str], scratch: Path, stop: threading.Event) -> Compiled:
    with subprocess.Popen(
        command,
        cwd=scratch,
        env={**os.environ, "TMPDIR": str(scratch)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # so that its children can be ended with it
    ) as process:
        log = None
        while log is None:
            with suppress(subprocess.TimeoutExpired):
                log = process.communicate(timeout=0.2)[0]
            if stop.is_set():
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise Interrupted
    if process.returncode == 0 and (scratch / OUTPUT).exists():
        return Compiled((scratch / OUTPUT).read_bytes(), log)
    if process.returncode < 0:
        log += f"error: the compiler was killed by {signal.Signals(-process.returncode).name}\n"
    return Compiled(
        None, log or f"error: the compiler gave no output (status {process.returncode})"
    )
