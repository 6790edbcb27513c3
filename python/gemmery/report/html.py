"""The HTML report, which is one file that needs no network."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jinja2

from gemmery.compare.timings import Problem
from gemmery.compare.verdicts import BROKEN, Comparison
from gemmery.report import cells
from gemmery.report.changes import describe
from gemmery.report.dataset import OptionDefaults, pack_results
from gemmery.report.plots import roofline_plot, search_plot, speedup_plot
from gemmery.report.speedups import omissions, speedups_of, weighed_by_time
from gemmery.results.files import BEST_COLUMNS, RESULT_COLUMNS, ResultFiles, Row, read_rows


def render_report(
    files: ResultFiles,
    title: str,
    comparison: Comparison | None = None,
    defaults: OptionDefaults | None = None,
) -> str:
    results = read_rows(files.results, RESULT_COLUMNS)
    best, run = read_rows(files.best, BEST_COLUMNS), files.read_run()
    labels = cells.problem_labels(map(Problem.of, best), brief=True)
    # The rows are reversed so that each kernel and status keeps its first.
    first_rows = {(row["kernel"], row["status"]): row for row in reversed(results)}
    wins = Counter(row["kernel"] for row in best)
    kernels = sorted(
        {row["kernel"]: row for row in results}.values(), key=lambda row: -wins[row["kernel"]]
    )
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    jinja.filters |= {
        "number": cells.number,
        "label": lambda row: labels[Problem.of(row)],
        # A filter takes a value in quotes exactly as it is, with JSON's escapes.
        "quoted": lambda text: json.dumps(text, ensure_ascii=False),
        "none_ran": cells.none_ran,
        "counts_flop": cells.counts_flop,
        "rate": cells.rate,
    }
    return jinja.get_template("report.html.j2").render(
        title=title,
        run=run,
        best=best,
        kernels=kernels,
        kernel_names={row["kernel"] for row in kernels},
        wins=wins,
        first_rows=first_rows,
        problem_codes={problem: code for code, problem in enumerate(labels)},
        kinds=list(dict.fromkeys(" ".join(cells.kind_of(row)) for row in best)),
        devices=cells.devices_of(best),
        verified=Counter(row["kernel"] for row in results if row["status"] == "ok"),
        statuses=Counter(row["status"] for row in results),
        declined=Counter(cells.declining_rule(r) for r in results if r["status"] == "unsupported"),
        speedups=speedups_of(best),
        short_baselines=_short_baselines(best),
        omissions=omissions(best),
        weighed_by_time=weighed_by_time(best),
        speedup_plot=speedup_plot(best),
        roofline_plot=roofline_plot(best, run["device"]),
        search_plot=search_plot(run["search"]) if "search" in run else "",
        changes=comparison and describe(comparison),
        by_turns=comparison and comparison.by_turns,
        broken_verdicts=BROKEN,
        dataset=pack_results(results, best, comparison, defaults or {}),
    )


def _short_baselines(best: Sequence[Row]) -> dict[str, str]:
    """Give each baseline's name without its version, unless two would then read alike."""
    short = {row["baseline"]: row["baseline"].partition(" ")[0] for row in best}
    return short if len(set(short.values())) == len(short) else {name: name for name in short}
