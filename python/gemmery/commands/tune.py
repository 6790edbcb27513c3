"""`gemmery.tune`: runs a sweep's build from Python, and reads what it wrote."""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from gemmery.commands.build import scons_command
from gemmery.errors import InputError
from gemmery.files import write_atomically
from gemmery.library import Library, load
from gemmery.pipeline.settings import read_settings, spell
from gemmery.results.files import ResultFiles
from gemmery.results.typed_rows import TypedRow, typed_rows
from gemmery.runtime import DeviceError, GemmeryError, LoadError
from gemmery.sweep.documents import DICT_SUFFIX

Sweep = str | os.PathLike[str] | Mapping[str, Any]
_SCONSTRUCT = Path(__file__).with_name("tune.SConstruct")
_CALLER = "GEMMERY_TUNE"  # tells that SConstruct who started it, and where to reply
_MOST_LINES = 60  # of the build's output, in an error
_SECONDS_TO_STOP = 10


class Tuning:
    """A sweep's results and its release, as they were when `tune` finished."""

    def __init__(self, folder: Path, is_packaged: bool) -> None:
        self.folder = folder
        self.report = folder / "report.html"
        self.results: list[TypedRow]
        self.best: list[TypedRow]
        self.results, self.best = typed_rows(ResultFiles(folder))
        self._library: Library | GemmeryError = LoadError("load: the build made no release")
        try:
            if is_packaged:
                self._library = load(folder / "release")
        except (LoadError, DeviceError) as error:  # as when the GPU is a Dask worker's
            self._library = error

    @property
    def library(self) -> Library:
        """The loaded release. If this process could not load it, the reason is raised."""
        if isinstance(self._library, GemmeryError):
            raise self._library
        return self._library

    def __repr__(self) -> str:
        return f"<gemmery.Tuning: {len(self.results)} results in {self.folder}>"


class TuningError(GemmeryError):
    """A failed `tune`. Its `run` holds the results, or None if the build measured nothing."""

    def __init__(self, message: str, run: Tuning | None = None) -> None:
        super().__init__(message)
        self.run = run


def tune(
    sweep: Sweep | Sequence[Sweep],
    *,
    jobs: int | None = None,
    quiet: bool = False,
    **variables: Any,
) -> Tuning:
    """Compile, verify, time and package a sweep, as `scons sweep=... report package` does.

    `sweep` is a name, a file, a dict with a file's keys, or a list of those. `variables` are those
    of `scons`, and `jobs` is its -j. Progress goes to stderr, unless `quiet` is set.
    """
    if _CALLER in os.environ:
        raise TuningError(
            "the build imported a file that calls gemmery.tune; put that call under "
            '`if __name__ == "__main__":`'
        )
    try:
        words = [f"{name}={text}" for name, text in _spelled(sweep, variables).items()]
    except (InputError, OSError) as error:
        raise TuningError(str(error)) from None
    with tempfile.NamedTemporaryFile("r", prefix="gemmery-") as reply:
        command = [*scons_command(_SCONSTRUCT), *words, *[f"-j{jobs}"] * bool(jobs)]
        caller = json.dumps([os.getpid(), reply.name])
        status, output = _build([*command, "bench", "report", "package"], caller, quiet)
        made = json.loads(reply.read() or "null")
    run = Tuning(Path(made["folder"]), made["is_packaged"]) if made else None
    if status or run is None:
        commands = [row["reproduce"] for row in run.results if row["reproduce"]] if run else []
        hint = f"\nTo reproduce: {commands[0]}" if commands and commands[0] not in output else ""
        raise TuningError(f"the build failed, with status {status}:\n{output}{hint}", run)
    return run


def _build(command: Sequence[str], caller: str, quiet: bool) -> tuple[int, str]:
    """Run the build, and return its exit status and the end of its output."""
    lines: deque[str] = deque(maxlen=_MOST_LINES)
    with subprocess.Popen(
        command,
        env=os.environ | {_CALLER: caller, "PYTHONUNBUFFERED": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,  # so that Ctrl-C reaches it once, from here
    ) as process:
        try:
            for line in process.stdout or ():
                lines.append(line)
                if not quiet:
                    print(line, end="", file=sys.stderr, flush=True)
            process.wait()
        except BaseException:
            process.terminate()  # SIGINT would end only a search, and go on to its final rounds
            try:
                process.communicate(timeout=_SECONDS_TO_STOP)
            finally:
                process.kill()
                process.wait()
            raise
    return process.returncode, "".join(lines).strip()


def _spelled(sweep: Sweep | Sequence[Sweep], given: Mapping[str, Any]) -> dict[str, str]:
    """Spell the variables for the command line, and save as files what it cannot hold."""
    variables = {name: spell(name, value) for name, value in given.items()}
    folder = read_settings(variables).build / "sweeps"
    problems = given.get("problems")
    if isinstance(problems, Mapping) or (
        isinstance(problems, list | tuple) and not all(isinstance(each, str) for each in problems)
    ):
        variables["problems"] = _save(folder, "problems", ".json", _as_json(problems, folder))
    sweeps = [
        _save(folder, _name_of(each), DICT_SUFFIX, _as_json(each, folder))
        if isinstance(each, Mapping)
        else each
        for each in (sweep if isinstance(sweep, list | tuple) else [sweep])
    ]
    if not (names := spell("sweep", sweeps)):
        raise InputError("name a sweep, or pass a dict with a sweep file's keys")
    return {"sweep": names, **variables}


def _name_of(sweep: Mapping[str, Any]) -> str:
    kernel = sweep["kernel"] if isinstance(sweep.get("kernel"), Mapping) else {}
    name = kernel.get("name") or kernel.get("entry")
    word = re.match(r"\w{1,40}", name, re.ASCII) if isinstance(name, str) else None
    return word[0] if word else "sweep"


def _save(folder: Path, name: str, suffix: str, text: str) -> str:
    """Write a file that is named after its content, so that a `reproduce` command stays true."""
    path = folder / f"{name}_{hashlib.sha256(text.encode()).hexdigest()[:8]}{suffix}"
    write_atomically(path, text)
    return spell(name, path)


def _as_json(value: object, folder: Path) -> str:
    def plain(part: object) -> object:
        if isinstance(part, os.PathLike):
            return os.fspath(part)
        if isinstance(part, np.ndarray | np.generic):
            return part.tolist()
        if isinstance(part, Mapping):
            return dict(part)
        if isinstance(part, Iterable):
            return sorted(part) if isinstance(part, set | frozenset) else list(part)
        if callable(part):
            return f"{_save(folder, 'function', '.py', _module_with(part))}:function"
        raise TypeError(f"{part!r:.60} is a {type(part).__name__}")

    try:
        return json.dumps(value, default=plain, indent=1)
    except (TypeError, ValueError, cloudpickle.pickle.PicklingError) as error:
        raise InputError(f"a sweep file cannot hold this: {error}") from None


def _module_with(function: object) -> str:
    """Write the source of a module that holds a function, which may come from a notebook."""
    paths = [os.path.abspath(each) for each in sys.path]  # noqa: PTH100
    return (
        f"import pickle, sys\nsys.path += {paths!r}\n"
        f"function = pickle.loads({cloudpickle.dumps(function)!r})\n"
    )
