"""Builds the command that reproduces a failed row."""

import shlex
from dataclasses import fields, replace
from pathlib import Path

from gemmery.archs import Arch
from gemmery.bench.rankings import Outcome, Task
from gemmery.locations import DATA, is_workspace
from gemmery.pipeline.settings import Settings, read_settings, spell
from gemmery.results.measurement import Status

# A command repeats every other variable that differs from its default.
_IRRELEVANT = {
    "problems", "only", "max_kernels", "cache", "remeasure", "verbose", "release_name",
    "release_version", "atomics", "batch_invariant", "against", "threshold", "budget",
}  # fmt: skip
_NOT_FOR_COMPILING = {"devices", "timeout", "init", "seed", "timing"}
# `gemmery run` always uses the local device, and gets line information for a debugger.
_NOT_FOR_RUNNING = {"dask", "dask_unencrypted", "debug"}


class Reproducer:
    def __init__(self, settings: Settings, arch: Arch) -> None:
        settings, defaults = replace(settings, arch=arch.name, isa=arch.isa), read_settings({})
        self._words = {
            name: _word(name, spell(name, getattr(settings, name)))
            for name in (variable.name for variable in fields(Settings))
            if name not in _IRRELEVANT and getattr(settings, name) != getattr(defaults, name)
        }

    @property
    def variables(self) -> list[str]:
        """The VARIABLE=VALUE words that the commands repeat."""
        return list(self._words.values())

    def command(self, task: Task, outcome: Outcome) -> str:
        only = _word("only", outcome.built.kernel.name)
        if outcome.screen and outcome.screen.status == Status.BUILD_FAILED:
            file = "" if is_workspace(Path()) else f" -f {shlex.quote(str(DATA / 'SConstruct'))}"
            return " ".join([f"scons{file}", *self._without(_NOT_FOR_COMPILING), only, "kernels"])
        row = [only, _word("problems", task.case.sizes), _word("options", outcome.options)]
        if outcome.screen and outcome.screen.in_trials:
            row.append("trial=all")
        return " ".join(["gemmery run", *self._without(_NOT_FOR_RUNNING), *row, "debug=1"])

    def _without(self, names: set[str]) -> list[str]:
        return [word for name, word in self._words.items() if name not in names]


def _word(name: str, text: str) -> str:
    return f"{name}={shlex.quote(text)}"
