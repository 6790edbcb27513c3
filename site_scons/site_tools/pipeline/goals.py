"""The nodes that each target needs, for a whole command or as part of a larger build."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from SCons.Script import GetOption

from gemmery import DeviceError
from gemmery.errors import BuildError
from gemmery.files import LOCK_FILE, digest, write_atomically
from gemmery.pipeline import exit_status
from gemmery.pipeline.cleanup import files_to_clean, is_foreign_compile_commands

from .actions import Step
from .graph import Graph
from .reports import declare_reports


@dataclass(frozen=True)
class _Goals:
    nodes: list[Any]
    products: list[Any]  # the nodes that the targets name
    close: Callable[[], None]
    is_measured: bool = False


def _goals(graph: Graph, targets: Sequence[str], compile_commands: Path | None) -> _Goals:
    wanted, folder = set(targets), graph.selection.folder
    nodes = [*graph.headers]
    products = [*graph.headers] if "headers" in wanted else []
    if wanted & {"kernels", "bench", "report", "compare", "package"}:
        nodes += [*graph.verifier, *graph.libraries]
        nodes += [graph.compile_commands(compile_commands)] if compile_commands else []
    measured = bool(wanted & {"bench", "report", "compare"}) or (
        "package" in wanted and graph.has_device()
    )
    if measured:
        nodes += graph.results
    products += graph.libraries if "kernels" in wanted else []
    products += graph.results[1:] if "bench" in wanted else []
    made = declare_reports(graph, wanted)
    outputs = [Path(node.abspath) for node in made]
    if "package" in wanted:
        made += graph.package(measured, after=[*nodes, *made])
        outputs += [folder / "release", folder / "dist"]
    if "export" in wanted:
        made += graph.exports()
        outputs.append(folder / "export")
    return _Goals(
        nodes + made,
        products + made,
        lambda: exit_status.close(graph.steps, wanted, measured, outputs),
        measured,
    )


def declare_command(graph: Graph, targets: Sequence[str]) -> list[Any]:
    env, path = graph.env, graph.steps.settings.build / "compile_commands.json"
    compile_commands = None if is_foreign_compile_commands(path) else path
    if compile_commands is None:
        graph.steps.progress.note(f"{path} is another tool's, so it is left as it is.")
    if GetOption("clean"):
        aliases = [env.Alias(target, []) for target in targets]
        shared = filter(None, (graph.selection.arch_folder / LOCK_FILE, compile_commands))
        env.Clean(aliases[0], [*_nodes_to_clean(graph), *map(graph.file, shared)])
        env.Default(aliases)
        return []
    goals = _goals(graph, targets, compile_commands)
    if goals.is_measured:
        modules = ["gemmery.report.plots"] if "report" in targets else []  # for matplotlib
        graph.steps.libraries.beside_compiling.append(partial(graph.steps.backend.warm_up, modules))
    [verdict] = env.AlwaysBuild(env.Alias("sweep", [], graph.action))
    verdict.attributes.step = Step("", goals.close)
    env.Requires(verdict, goals.nodes)
    env.Default([env.Alias(target, verdict) for target in targets])
    return goals.products


def declare_part(graph: Graph, targets: Sequence[str]) -> list[Any]:
    """Declare a sweep inside a larger build. The last file returned exists only after a success."""
    call = digest(repr(graph.steps.settings), sorted(targets))[:12]
    passed = graph.selection.folder / f"passed-{call}"
    try:
        goals = _goals(graph, targets, None)
    except (DeviceError, BuildError) as error:
        goals = _Goals([graph.value("obstacle", error)], [], _raising(error))

    def close() -> None:
        passed.unlink(missing_ok=True)
        goals.close()
        write_atomically(passed, "")

    [verdict] = graph.make_whole([passed], goals.nodes, "check", close)
    graph.env.Clean(verdict, _nodes_to_clean(graph) if GetOption("clean") else [])
    if not verdict.is_under(graph.env.fs.Top):  # `scons .` builds it wherever build= is
        graph.env.Depends(graph.env.fs.Top, verdict)
    return [*goals.products, verdict]


def _raising(error: Exception) -> Callable[[], None]:
    """Defer an error, so that a machine with no device or compiler can build other targets."""

    def fail() -> None:
        raise error

    return fail


def _nodes_to_clean(graph: Graph) -> list[Any]:
    cache = graph.env.fs.Dir(str(graph.steps.local_cache))
    return [*map(graph.file, files_to_clean(graph.steps)), cache]
