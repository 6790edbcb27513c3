"""Made-up results, so that no test here depends on a time."""

import json
import shutil
from dataclasses import asdict

import pytest

from gemmery.bench.method import Inputs
from gemmery.compare.timings import parse_timings
from gemmery.compare.verdicts import compare
from gemmery.contracts.method import METHODS
from gemmery.report.html import render_report
from gemmery.results.files import BEST_COLUMNS, RESULT_COLUMNS, ResultFiles, to_csv
from gemmery.results.measurement import FAILURES

_PLAIN = {
    "operation": "gemm", "dtype": "bf16", "layout": "rcr", "M": 1, "N": 1, "K": 1, "options": "",
    "family": "f", "device": "H100", "driver": "580", "spread": 0.002, "format": 1,
    "flops": 4 * 10**9, "bytes": 5 * 10**6,
}  # fmt: skip


def _standing(row):
    return "barred" in row, row.get("final_ms", 1e9), row.get("latency_ms", 1e9)


def _with_sizes(columns, rows):
    return (*columns, "head_dim") if any("head_dim" in row for row in rows) else columns


class MadeUp:
    @staticmethod
    def row(kernel, problem, ms, **cells):
        """`ms` is a time, or the status of a row that has none."""
        outcome = {"status": ms} if isinstance(ms, str) else {"status": "ok", "latency_ms": ms}
        place = {"kernel": kernel, "problem_idx": problem, "sizes": f"{problem + 1}x8x8"}
        return _PLAIN | place | outcome | {"verified": outcome["status"] == "ok"} | cells

    @staticmethod
    def csv(rows):
        return to_csv(_with_sizes(RESULT_COLUMNS, rows), rows).encode()

    def compare(self, before, after, threshold=3, narrowed=False, against="old.csv"):
        sides = (parse_timings(self.csv(rows), "made up") for rows in (before, after))
        return compare(*sides, against, threshold, narrowed)

    def files(self, folder, rows):
        files, best = ResultFiles(folder), {}
        for row in sorted(rows, key=_standing):
            timed = {"latency_ms": row["final_ms"]} if "final_ms" in row else {}
            if row["status"] != "ok" or "barred" in row:
                timed = dict.fromkeys(("kernel", "latency_ms", "speedup", "baseline"), "")
            best.setdefault((row["operation"], row["problem_idx"]), row | timed)
        failures = {}
        for row in (row for row in rows if row["status"] in FAILURES):
            first = {"detail": "", **row, "problem": row["sizes"], "rows": 0}
            failures.setdefault((row["kernel"], row["status"]), first)["rows"] += 1
        run = {
            "device": {"kind": "nvidia", "driver": "580", "cache_bytes": 0, "peak_bytes": None},
            "compiler": "nvcc",
            "method": asdict(METHODS["nvidia"]) | asdict(Inputs()),
            "failures": list(failures.values()),
            "barred": {},
        }
        files.results.write_bytes(self.csv(rows))
        winners = [best[key] for key in sorted(best)]
        files.best.write_bytes(to_csv(_with_sizes(BEST_COLUMNS, rows), winners).encode())
        files.run.write_text(json.dumps(run))
        return files

    def report(self, folder, rows, title="t", **options):
        html = render_report(self.files(folder, rows), title, **options)
        (folder / "report.html").write_text(html, encoding="utf-8")
        return folder / "report.html"


class Browser:
    """One tab, with no network."""

    def __init__(self, page):
        self.page, self.opened, self.events = page, [], []
        page.set_default_timeout(20_000)
        page.on("pageerror", lambda error: self.events.append(str(error)))
        page.on("request", lambda request: self.events.append(request.url))

    def open(self, report, width=1280, height=900):
        self.page.goto("about:blank")
        self.page.set_viewport_size({"width": width, "height": height})
        self.opened.append(report.as_uri())
        self.page.goto(report.as_uri())
        self.page.wait_for_selector("body[data-ready]")
        return self.page

    def table(self, name):
        """The text of each row that is shown, by its column's heading."""
        return self.page.evaluate(
            """(name) => {
                const table = document.getElementById(name);
                const headings = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
                return [...table.querySelectorAll("tbody tr:not([hidden])")].map((row) =>
                    Object.fromEntries([...row.cells].map((cell, index) =>
                        [headings[index].split(" (")[0], cell.textContent.trim()])));
            }""",
            name,
        )

    def column(self, name, heading):
        return [row[heading] for row in self.table(name)]

    def sort(self, name, heading):
        self.page.locator(f"#{name} thead").get_by_role("button", name=heading).first.click()

    def count(self, section, words):
        """How many of its things a section shows with that filter."""
        self.page.fill(f"#{section}-filter", words)
        return int(self.page.text_content(f"#{section}-count").split()[0].replace(",", ""))

    def scroll(self, selector, **position):
        self.page.locator(selector).scroll_into_view_if_needed()
        self.page.locator(selector).evaluate(
            """async (box, position) => {
                const frame = () => new Promise(requestAnimationFrame);
                await frame(), await frame();
                box.scrollTo(position);
                await frame(), await frame();
            }""",
            position,
        )


@pytest.fixture(scope="session")
def made_up():
    return MadeUp()


@pytest.fixture(scope="module")
def tab():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield Browser(chromium.new_context(offline=True).new_page())


@pytest.fixture
def browser(tab):
    tab.opened.clear()
    tab.events.clear()
    yield tab
    assert tab.events == tab.opened  # no error, and nothing else fetched
