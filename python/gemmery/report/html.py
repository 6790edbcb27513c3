"""report.html: one file that needs no network."""

from collections import Counter
from pathlib import Path

import jinja2

from gemmery.bench.results import BEST_COLUMNS, RESULT_COLUMNS, ResultFiles, read_rows
from gemmery.report.plots import roofline_plot, speedup_plot
from gemmery.report.terminal import baseline_of, mean_speedup, number, sizes


def render_report(files: ResultFiles, title: str) -> str:
    results = read_rows(files.results, RESULT_COLUMNS)
    best, run = read_rows(files.best, BEST_COLUMNS), files.read_run()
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
    jinja.filters |= {"number": number, "sizes": sizes}
    return jinja.get_template("report.html.j2").render(
        title=title,
        run=run,
        best=best,
        kernels=kernels,
        wins=wins,
        verified=Counter(row["kernel"] for row in results if row["status"] == "ok"),
        statuses=Counter(row["status"] for row in results),
        declined=Counter(
            row["detail"].partition(":")[0] for row in results if row["status"] == "unsupported"
        ),
        speedup=mean_speedup(best),
        baseline=baseline_of(best),
        speedup_plot=speedup_plot(best),
        roofline_plot=roofline_plot(best, run["device"]),
    )
