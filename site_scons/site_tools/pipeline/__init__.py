"""The SCons tool. `env.Pipeline(variables, targets)` declares a sweep's graph.

Given COMMAND_LINE_TARGETS itself, the tool serves the whole command line. Given any other list, it
is one part of a larger build, and changes nothing outside its own nodes.
"""

import atexit
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import SCons.Node.FS
import SCons.SConsign
from SCons.Errors import UserError
from SCons.Script import ARGUMENTS, COMMAND_LINE_TARGETS, Exit, GetOption, Help, SetOption

from gemmery import GemmeryError
from gemmery.cluster import cluster_at
from gemmery.errors import InputError, unknown
from gemmery.locations import search_path
from gemmery.machine import usable_cores
from gemmery.pipeline.selection import select
from gemmery.pipeline.settings import Settings, describe_variables, read_settings, spell
from gemmery.pipeline.steps import Steps
from gemmery.progress import Progress
from gemmery.sweep.sweeps import sweeps_in

from .folders import build_folder
from .goals import declare_command, declare_part
from .graph import Graph
from .searches import search_first
from .signals import stop_on_signals

TARGETS = {
    "list": "print the valid kernel names, and what each rule rejected",
    "headers": "stop after generation",
    "kernels": "stop after compilation",
    "bench": "verify and time",
    "report": "the default: the winners, and the HTML report",
    "package": "the release library, its archive and its wheel",
    "export": "one self-contained source file for each kernel",
    "compare": "this sweep's results against those of against=",
}


def generate(env: Any) -> None:
    env.AddMethod(pipeline, "Pipeline")


def exists(env: Any) -> bool:
    return True


def pipeline(
    env: Any, arguments: Mapping[str, object], targets: str | Sequence[str] = ()
) -> list[Any]:
    """Declare a sweep's graph, and return the files that the targets stand for."""
    names = [targets] if isinstance(targets, str) else list(targets)
    variables = {name: spell(name, _with_paths(name, value)) for name, value in arguments.items()}
    try:
        for target in names:
            if target not in TARGETS:
                raise InputError(unknown("target", target, TARGETS))
        if targets is COMMAND_LINE_TARGETS:
            return _serve_command_line(env, read_settings(variables), names)
        if arguments is ARGUMENTS:  # other arguments belong to the SConstruct
            variables = {v.name: variables[v.name] for v in fields(Settings) if v.name in variables}
            if not variables.get("sweep"):
                return []
        return _join_build(env, read_settings(variables), names)
    except (GemmeryError, OSError) as error:
        if targets is not COMMAND_LINE_TARGETS:
            raise UserError(f"gemmery: {error}") from None
        print(f"gemmery: {error}", file=sys.stderr)
        raise SystemExit(2) from None


def _with_paths(name: str, value: object) -> object:
    """Replace the SCons nodes in a variable's value with their paths."""
    if isinstance(value, list | tuple):
        return [_with_paths(name, each) for each in value]
    if isinstance(value, SCons.Node.FS.Base):
        return (value if name in ("build", "cache") else value.srcnode()).abspath
    return value


def _help(workspace: Path) -> str:
    targets = "\n".join(f"  {name:<18}{meaning}" for name, meaning in TARGETS.items())
    sweeps = " ".join(sorted(sweeps_in(search_path(workspace, "configs"))))
    return (
        "usage: scons sweep=NAME [VARIABLE=VALUE ...] [TARGET ...] [-j JOBS]\n\n"
        f"Targets:\n{targets}\n\nVariables:\n{describe_variables()}\n\nSweeps: {sweeps}\n"
    )


def _serve_command_line(env: Any, settings: Settings, targets: list[str]) -> list[Any]:
    workspace = Path(env.fs.Top.abspath)
    if GetOption("help"):
        Help(_help(workspace))
        return []
    if not settings.sweep:
        if targets or GetOption("clean"):
            raise InputError("name a sweep, as in sweep=bf16_rcr; `scons` alone lists them")
        print(_help(workspace), end="")
        Exit(0)
    graph = _graph(env, _steps(workspace, settings, targets, alone=True), targets)
    SetOption("no_progress", True)
    SetOption("max_drift", -1)  # otherwise an edit with an old timestamp is missed
    SCons.SConsign.DataBase[env.fs.Top] = graph.folder.database  # no .sconsign in the workspace
    return declare_command(graph, targets or ["report"])


def _join_build(env: Any, settings: Settings, targets: list[str]) -> list[Any]:
    if not settings.sweep:
        raise InputError('name a sweep, as in env.Pipeline({"sweep": "bf16_rcr"}, ["package"])')
    steps = _steps(Path(env.fs.Top.abspath), settings, targets, alone=False)
    graph = _graph(env, steps, targets)
    files = declare_part(graph, targets or ["report"])
    if targets == COMMAND_LINE_TARGETS:  # SCons needs an alias for each target named
        for target in targets:
            env.Alias(target, files)
    return files


def _steps(workspace: Path, settings: Settings, targets: list[str], alone: bool) -> Steps:
    progress = Progress(settings.verbose)
    atexit.register(progress.finish)
    cluster = None
    if settings.dask:
        cluster = cluster_at(settings.dask, progress, settings.dask_unencrypted)
        settings = cluster.with_arch(settings)
    selection = select(settings, workspace, progress, packaging="package" in targets)
    if "list" in targets:
        print("\n".join(selection.expansion.kernels), flush=True)
        for line in selection.expansion.explain_rejections():
            progress.note(line)
        if alone and set(targets) == {"list"}:
            Exit(0)
    if alone:
        SetOption("num_jobs", cluster.capacity() if cluster else usable_cores())
    backend = cluster.backend(settings, selection, GetOption("num_jobs")) if cluster else None
    return Steps(settings, selection, workspace, progress, backend)


def _graph(env: Any, steps: Steps, targets: list[str]) -> Graph:
    dry = bool(GetOption("no_exec") or GetOption("help"))
    folder = build_folder(steps, dry)
    steps.compilation.reads_cache = not GetOption("cache_disable")
    steps.compilation.writes_cache = not (GetOption("cache_disable") or GetOption("cache_readonly"))
    if not dry:
        stop_on_signals(steps.stop)
    search_first(steps, targets or ["report"], dry)
    return Graph(env, steps, folder)
