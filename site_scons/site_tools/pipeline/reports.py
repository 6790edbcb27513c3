"""The nodes of report.html and compare.md."""

from __future__ import annotations

import functools
from collections.abc import Set
from typing import TYPE_CHECKING, Any

from SCons.Script import GetOption

from gemmery.locations import PACKAGE
from gemmery.pipeline import comparison, races, reports

if TYPE_CHECKING:
    from .graph import Graph


def declare_reports(graph: Graph, wanted: Set[str]) -> list[Any]:
    if not wanted & {"report", "compare"}:
        return []
    sources = [*graph.results, *graph.package_sources("report")]
    writers = {"report.html": reports.write_report}
    if "compare" in wanted or graph.steps.settings.against:
        sources += _comparison_sources(graph)
    if "compare" in wanted:
        writers["compare.md"] = reports.write_markdown
    nodes = []
    for name, write in writers.items():
        path = graph.selection.folder / name
        step = functools.partial(write, graph.steps, path)
        nodes += graph.make_whole([path], sources, "write", step)
    return nodes


def _comparison_sources(graph: Graph) -> list[Any]:
    """List a comparison's sources. The earlier file is a value, as it may be a target too."""
    steps = graph.steps
    earlier = comparison.earlier_results(steps)
    if not GetOption("no_exec"):
        comparison.keep_earlier_results(steps)
    sources = [
        graph.value("against", f"{steps.settings.against!r} ({earlier.sha256[:12]})"),
        graph.value("threshold", steps.settings.threshold),
        graph.value("narrowed", steps.settings.is_narrowed),
        *graph.package_sources("compare"),
    ]
    if not earlier.is_build:
        return sources
    turns = graph.make_whole(
        [comparison.races_file(steps)],
        [*sources, *graph.results, *graph.libraries, graph.file(PACKAGE / "pipeline/races.py")],
        "time by turns for",
        functools.partial(races.race_winners, steps),
    )
    if steps.settings.remeasure:
        graph.env.AlwaysBuild(turns)
    return [*sources, *turns]
