"""The report's plots, as SVG text."""

import io
from collections.abc import Mapping, Sequence
from typing import Any
from xml.dom import minidom

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from gemmery.compare.timings import Problem
from gemmery.report.cells import abbreviations, counts_flop, problem_labels, significant
from gemmery.results.files import Row

Point = tuple[float, float]

OURS, THEIRS, INK = "#1f6fb2", "#d9822b", "#444444"
_MOST_LABELS = 80


def to_svg(figure: Figure) -> str:
    text = io.StringIO()
    # A fixed salt and no date make the same figure give the same bytes.
    with mpl.rc_context({"svg.hashsalt": "gemmery", "svg.fonttype": "none"}):
        figure.savefig(
            text, format="svg", bbox_inches="tight", metadata={"Date": None, "Creator": None}
        )
    return "<svg" + text.getvalue().partition("<svg")[2]


def ratio_bars(labels: Sequence[str], ratios: Sequence[float], title: str) -> str:
    """Plot ratios as bars from 1. A bar far beyond the rest is drawn with a break in it."""
    figure = Figure(figsize=(6, 0.8 + 0.21 * min(len(ratios), _MOST_LABELS)))
    figure.subplots_adjust(bottom=0.5 / figure.get_figheight(), top=1)
    axes = figure.subplots()
    limit = max(1.5, 1.25 * float(np.percentile(ratios, 75, method="higher")))
    ends = [min(ratio, limit) for ratio in ratios]
    low, high = min(*ends, 1), max(*ends, 1)
    span = max(high - low, 0.1)
    positions = range(len(ratios))
    colors = [OURS if ratio >= 1 else THEIRS for ratio in ratios]
    axes.barh(positions, [end - 1 for end in ends], left=1, color=colors)
    if cut := [position for position in positions if ratios[position] > limit]:
        slash = [(-5, -10), (1, -10), (5, 10), (-1, 10)]
        at = limit - 0.15 * (limit - 1)
        axes.scatter([at] * len(cut), cut, 200, "white", marker=slash, linewidths=0, gid="breaks")
    if len(ratios) <= _MOST_LABELS:
        axes.set_yticks(positions, labels, fontsize=8, parse_math=False)
        for position, ratio, end in zip(positions, ratios, ends, strict=True):
            # A loser's figure goes to the right of the axis, where it cannot reach its name.
            text = f"{ratio:.3f}" if ratio < 1 else f"{ratio:.2f}" + " (cut)" * (ratio > limit)
            axes.annotate(
                text, (max(end, 1), position), (3, 0), textcoords="offset points", va="center",
                fontsize=8,
            )  # fmt: skip
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set_xlim(low - 0.02 * span, high + 0.02 * span)
    axes.set_ylim(len(ratios) - 0.4, -0.6)
    axes.set_xlabel(title, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    return to_svg(figure)


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))  # XML cannot hold control characters.


def _names(best: Sequence[Row]) -> dict[Problem, str]:
    labels = problem_labels(map(Problem.of, best), brief=True)
    short = abbreviations(labels.values())
    return {problem: _printable(short[label]) for problem, label in labels.items()}


def speedup_plot(best: Sequence[Row]) -> str:
    """Draw one plot for each baseline. Of too many problems to name, each shows the extremes."""
    names, plots = _names(best), []
    timed = [row for row in best if row["speedup"]]
    for baseline in dict.fromkeys(row["baseline"] for row in timed):
        rows = [row for row in timed if row["baseline"] == baseline]
        title = f"speed-up over {_printable(baseline)}"
        if len(rows) > _MOST_LABELS:
            half = _MOST_LABELS // 2
            title += f": the lowest {half} and the highest {half} of {len(rows):,}"
            rows.sort(key=lambda row: float(row["speedup"]))
            del rows[half:-half]
        labels = [names[Problem.of(row)] for row in rows]
        plots.append(ratio_bars(labels, [float(row["speedup"]) for row in rows], title))
    return "".join(plots)


def search_plot(search: Mapping[str, Any]) -> str:
    """Plot the best speed after each round of a search, as a share of the best at its end."""
    rounds = search["rounds"]
    figure = Figure(figsize=(7.5, 3))
    axes = figure.subplots()
    spent = [each[search["axis"]] for each in rounds]
    mean, lowest = ([each[key] for each in rounds] for key in ("mean", "lowest"))
    axes.step(spent, mean, "o-", where="post", color=OURS, markersize=4, label="mean problem")
    if lowest != mean:
        axes.step(spent, lowest, "--", where="post", color=THEIRS, label="furthest behind")
        axes.legend(frameon=False, loc="lower right")
    axes.set(xlabel=f"budget spent, in {search['axis']}", ylabel="best so far / best found")
    axes.set_xlim(left=0)
    axes.spines[["top", "right"]].set_visible(False)
    return to_svg(figure)


def _name_points(axes: Axes, names: Sequence[str], points: Sequence[Point]) -> None:
    """Name the last of the points, wherever a name would cover no point and no other name."""
    axes.autoscale_view()
    taken = [Bbox([at - 3, at + 3]) for at in axes.transData.transform(points)]
    for name, point in zip(names, points[-len(names) :], strict=True):
        text = axes.annotate(
            name, point, (5, -3), textcoords="offset points", fontsize=6.5, parse_math=False
        )
        extent = text.get_window_extent()
        if extent.count_overlaps(taken) or extent.x1 > axes.figure.bbox.x1:
            text.remove()
        else:
            taken.append(extent)


def _with_tooltips(svg: str, tooltips: Mapping[str, Sequence[str]]) -> str:
    """Give each marker of the series with those ids a title, which a browser shows on hover."""
    document = minidom.parseString(svg)
    for group in document.getElementsByTagName("g"):
        texts = tooltips.get(group.getAttribute("id"), ())
        for marker, text in zip(group.getElementsByTagName("use"), texts, strict=False):
            title = marker.appendChild(document.createElement("title"))
            title.appendChild(document.createTextNode(text))
    return document.getElementsByTagName("svg")[0].toxml()


def _roofline_point(row: Row, time_column: str) -> Point:
    flops = float(row["flops"])
    return flops / float(row["bytes"]), flops / float(row[time_column]) / 1e9


def roofline_plot(best: Sequence[Row], device: Mapping[str, Any]) -> str:
    """Plot each winner and baseline. An operation that counts no FLOP or no bytes is left out."""
    labels = _names(best)
    best = [row for row in best if counts_flop(row) and float(row["bytes"] or 0)]
    winners = [row for row in best if row["latency_ms"]]
    if not winners:
        return ""
    figure = Figure(figsize=(7.5, 4.2))
    axes = figure.subplots()
    points: list[Point] = []
    tooltips = {}
    for column, series, color, marker in (
        ("baseline_ms", "baseline", THEIRS, "x"),
        ("latency_ms", "winner", OURS, "o"),
    ):
        if rows := [row for row in best if row[column]]:
            own = [_roofline_point(row, column) for row in rows]
            axes.plot(
                *np.transpose(own), marker, color=color, label=series, gid=series, markersize=5,
                fillstyle="none",
            )  # fmt: skip
            points += own
            tooltips[series] = [
                f"{labels[Problem.of(row)]}: the {series}, {significant(rate)} TFLOP/s"
                for row, (_, rate) in zip(rows, own, strict=True)
            ]
    if device["peak_bytes"] and device["peak_flops"]:
        roof, top, slope = (
            "the device's peak with 16-bit inputs",
            device["peak_flops"] / 1e12,
            device["peak_bytes"] / 1e12,
        )
    else:
        roof, top, slope = (
            "the best rates measured",
            max(y for _, y in points),
            max(y / x for x, y in points),
        )
    intensity = np.geomspace(min(points)[0] / 2, max(points)[0] * 2, 300)
    axes.loglog(intensity, np.minimum(top, slope * intensity), color=INK, linewidth=1, label=roof)
    axes.set(xlabel="FLOP per byte", ylabel="TFLOP/s")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, fontsize=9)
    if len(winners) <= _MOST_LABELS:
        # A name or the sizes will do only where no other point has the same.
        brief = [_printable(row["name"] or row["sizes"]) for row in winners]
        names = [
            text if brief.count(text) == 1 and text in label else label
            for text, label in zip(brief, (labels[Problem.of(row)] for row in winners), strict=True)
        ]
        _name_points(axes, names, points)
    return _with_tooltips(to_svg(figure), tooltips)
