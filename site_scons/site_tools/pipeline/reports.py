"""The nodes that are made from a sweep's results for people to read."""

from __future__ import annotations

from collections.abc import Set
from typing import TYPE_CHECKING, Any

from gemmery.run import reporting

if TYPE_CHECKING:
    from .graph import Graph


def declare_reports(graph: Graph, wanted: Set[str]) -> list[Any]:
    if "report" not in wanted:
        return []
    path = graph.selection.folder / "report.html"
    sources = [*graph.results, *graph.room("report")]
    return graph.make_whole(
        [path], sources, "write", lambda: reporting.write_report(graph.steps, path)
    )
