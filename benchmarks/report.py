"""What the report costs to write, load, sort and filter, on made-up results of 200,000 rows."""

import argparse
import itertools
import json
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from gemmery.bench.method import Inputs
from gemmery.compare.timings import parse_timings
from gemmery.compare.verdicts import compare
from gemmery.contracts.method import METHODS
from gemmery.report.html import render_report
from gemmery.results.files import BEST_COLUMNS, RESULT_COLUMNS, ResultFiles, to_csv

AXES = {
    "tile_m": range(16, 176, 16),
    "tile_n": range(16, 336, 16),
    "stages": range(2, 7),
    "cluster": range(1, 6),
}
SIZES = list(itertools.product((1, 16, 128, 512, 2048), (1024, 4096, 6144, 28672), (4096, 14336)))
REPEATS = 5
# From the event to the frame after the one that shows its effect.
TIMED = """async (action) => {
  const began = performance.now();
  eval(action);
  await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
  return performance.now() - began;
}"""
TYPE = "{{ const e = document.getElementById('{}'); e.value = '{}'; e.dispatchEvent(new Event('input')); }}"  # noqa: E501
ACTIONS = {
    "Sort by time": "document.querySelectorAll('#results-table th')[3].click()",
    "Sort by kernel": "document.querySelectorAll('#results-table th')[0].click()",
    "Filter the table": TYPE.format("results-filter", "stages=4 -cluster=2 x4096"),
    "Scroll the table": "document.getElementById('results-viewport').scrollTop += 50000",
    "Filter the parameters": TYPE.format("effects-filter", "-cluster=2"),
    "Filter the heat map": TYPE.format("heat-filter", "stages=4"),
    "Scroll the heat map": "document.getElementById('heat-viewport').scrollTop += 2000",
}


def made_up_rows(seed: int) -> Iterator[dict[str, object]]:
    noise = random.Random(seed)
    for index, (m, n, k) in enumerate(SIZES):
        for point in itertools.product(*AXES.values()):
            tile_m, tile_n, stages, _ = point
            work = -(-m // tile_m) * tile_m * n * k * (1 + 40 / tile_m + 40 / tile_n + 1 / stages)
            yield {
                "kernel": "gemm_bf16_rcr_made_up_{}x{}_s{}_c{}".format(*point),
                "parameters": " ".join(f"{a}={v}" for a, v in zip(AXES, point, strict=True)),
                "family": "made_up", "problem_idx": index, "M": m, "N": n, "K": k,
                "operation": "gemm", "sizes": f"{m}x{n}x{k}", "dtype": "bf16", "layout": "rcr",
                "status": "ok", "verified": True, "device": "made up", "format": 1,
                "latency_ms": work / 5e11 * noise.lognormvariate(0, 0.01),
                "spread": noise.random() / 100, "flops": 2 * m * n * k,
                "bytes": 2 * (m * k + k * n + m * n),
            }  # fmt: skip


def write_results(files: ResultFiles) -> None:
    rows = list(made_up_rows(seed=0))
    files.results.write_text(to_csv(RESULT_COLUMNS, rows))
    problems = itertools.groupby(rows, key=lambda row: row["problem_idx"])
    best = (min(own, key=lambda row: float(str(row["latency_ms"]))) for _, own in problems)
    files.best.write_text(to_csv(BEST_COLUMNS, best))
    device = {"kind": "nvidia", "driver": "", "cache_bytes": 0, "peak_bytes": None}
    method = asdict(METHODS["nvidia"]) | asdict(Inputs())
    run = {"device": device, "compiler": "", "method": method, "failures": []}
    files.run.write_text(json.dumps(run))


def load(page: Page, report: Path) -> float:
    page.goto("about:blank")
    page.goto(report.as_uri())
    page.wait_for_selector("body[data-ready]")
    return float(page.evaluate("performance.now()"))


def main(folder: Path) -> None:
    files, report = ResultFiles(folder), folder / "report.html"
    write_results(files)
    earlier = to_csv(RESULT_COLUMNS, made_up_rows(seed=1)).encode()
    began = time.perf_counter()
    before, after = (parse_timings(text, "") for text in (earlier, files.results.read_bytes()))
    comparison = compare(before, after, "earlier.csv", 3)
    print(f"Compare {len(after):,} rows: {time.perf_counter() - began:.1f} s")
    began = time.perf_counter()
    report.write_text(render_report(files, "made up", comparison), encoding="utf-8")
    megabytes = report.stat().st_size / 1e6
    print(f"Write the report: {time.perf_counter() - began:.1f} s, {megabytes:.1f} MB")

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        print(f"In Chromium {browser.version}, medians of {REPEATS}:")
        print(f"Load: {statistics.median(load(page, report) for _ in range(REPEATS)):.0f} ms")
        for name, action in ACTIONS.items():
            section = next((each for each in ("heat", "effects") if each in action), "results")
            page.locator(f"#{section}").scroll_into_view_if_needed()
            times = [page.evaluate(TIMED, action) for _ in range(REPEATS)]
            print(f"{name}: {statistics.median(times):.0f} ms")
        print(f"The filters left {page.inner_text('#results-count')}", end=" ")
        print(f"and {page.inner_text('#heat-count')}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder for the results and the report")
    keep = parser.parse_args().keep
    if not shutil.which("chromium"):
        parser.error("there is no chromium on PATH")
    with tempfile.TemporaryDirectory() as scratch:
        (keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        main((keep or Path(scratch)).resolve())
