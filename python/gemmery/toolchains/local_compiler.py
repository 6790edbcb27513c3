"""Runs compile requests on this machine."""

import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gemmery.errors import Interrupted
from gemmery.files import device_lock_folder, folder_lock
from gemmery.machine import compiler_slots
from gemmery.progress import Progress
from gemmery.toolchains.scratch import Compiled, compile_in_scratch
from gemmery.toolchains.toolchain import CompileRequest


class LocalCompiler:
    def __init__(self, progress: Progress, stop: threading.Event) -> None:
        self._slots = threading.Semaphore(compiler_slots())
        self._progress = progress
        self._stop = stop

    @contextmanager
    def slot(self) -> Iterator[None]:
        """Wait until this machine has room for a compiler, and no build is timing on its cpu."""

        def on_wait() -> None:
            self._progress.note_once("Waiting for another build to finish timing on the cpu")

        with self._slots, folder_lock(device_lock_folder("cpu"), on_wait, self._stop, shared=True):
            if self._stop.is_set():
                raise Interrupted
            yield

    def __call__(self, request: CompileRequest) -> Compiled:
        with self.slot():
            self._progress.command("\n".join(map(shlex.join, request.commands)))
            return compile_in_scratch(request, self._stop)
