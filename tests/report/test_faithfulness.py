"""The report ranks like with like, and its filters and links give the rows that they name."""

import csv
import itertools
import json
import operator
import re

import pytest

from gemmery.report.cells import abbreviations
from gemmery.report.changes import describe
from gemmery.report.markdown import render_markdown
from gemmery.report.plots import speedup_plot
from gemmery.report.terminal import print_winners
from gemmery.results.files import BEST_COLUMNS, read_rows
from support import faulty

in_browser = pytest.mark.needs("chromium", "playwright")

DEFAULTS = {"hopper": {"split_k": 1, "pdl": False}}
LONG = "gemm_bf16_rcr_hopper_128x256x64_s4_c2x1_w2_pingpong"
PROBLEMS = [  # an operation, a name, a group, a baseline and a speed-up
    ("gemm", "llama3_8b_gate_up_m2048", "decode", "cuBLAS 13", 0.9),
    ("gemm", "llama3_8b_gate_up_m2049", "", "cuBLAS 13", 0.8),
    ("gemm", "c", "Decode", "cuBLAS 13", 1.1),
    ("gemm", "d", 'say "a,b*"\\', "cuBLAS 13", 1.2),
    ("gemm", "e", "decode", "", ""),
    ("attention", "f", "decode", "PyTorch 2", 0.7),
    ("attention", "g", "", "PyTorch 2", 9),
]
# The machine slowed after the screen. The third in the screen won, and the fourth did not race.
TIMES = [(10, 22), (11, 21), (12, 20), (13, None), (14, None), (15, None)]
CANDIDATES = list(itertools.product((64, 128, 256), ("", "split_k=4 pdl=1")))


def sweep(made_up):
    rows = []
    for p, (operation, name, group, baseline, speedup) in enumerate(PROBLEMS):
        shared = {"operation": operation, "name": name, "group": group, "family": "hopper"}
        shared |= {"baseline": baseline, "speedup": speedup, "baseline_ms": speedup and 0.02}
        shared |= {"head_dim": 64 * (p - 4), "M": ""} if operation == "attention" else {}
        stem = LONG.replace("gemm", operation)
        for (tile, options), (screen, final) in zip(CANDIDATES, TIMES, strict=True):
            rows.append(made_up.row(
                f"{stem}_{tile}", p, screen / 1e3, options=options, spread=screen / 1e3, **shared,
                parameters=f"tile={tile} group={tile // 64} type=unsigned int", registers=tile,
                **({"final_ms": final / 1e3} if final else {}),
            ))  # fmt: skip
        wrong = {"barred": "wrong on c", "detail": "3 differ" * (p in (2, 3)), **shared}
        rows.append(made_up.row(f"{stem}_bad", p, "wrong" if p in (2, 3) else 0.001, **wrong))
        rows.append(made_up.row(f"{stem}_shy", p, "unsupported", detail=f"r{p % 2}: no", **shared))
    rows.append(made_up.row("lone", 7, "crashed", operation="softmax", name="h", detail="SIGSEGV"))
    return rows


@pytest.fixture(scope="module")
def comparison(made_up):
    """Every row worked before, and those with tiles of 256 took half the time."""
    rows = sweep(made_up)
    before = [row | {"barred": ""} for row in rows]
    for row in before:
        if row["status"] == "wrong":
            row |= {"status": "ok", "latency_ms": 1}
        if row["kernel"].endswith("256"):
            row["latency_ms"] /= 2
    return made_up.compare([*before, made_up.row("gone", 0, 1)], rows)


@pytest.fixture(scope="module")
def report(made_up, comparison, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faithful")
    return made_up.report(folder, sweep(made_up), defaults=DEFAULTS, comparison=comparison)


def csv_rows(report, name):
    with report.with_name(name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def counts(page, section, filters):
    """The line beside a section's filter, for each of those filters."""
    return page.evaluate(
        """([section, filters]) => Object.fromEntries(filters.map((text) => {
            const input = document.getElementById(`${section}-filter`);
            input.value = text;
            input.dispatchEvent(new Event("input"));
            return [text, document.getElementById(`${section}-count`).textContent];
        }))""",
        [section, list(filters)],
    )


def kept(page, section, filters):
    return {text: int(line.split()[0]) for text, line in counts(page, section, filters).items()}


@in_browser
def test_finalists_rank_first_by_their_own_round(browser, report):
    page = browser.open(report, height=1200)
    page.click("#winners-table a:text('m2048')")
    fastest_first = ["20.00", "21.00", "22.00", "13.00", "14.00", "15.00", "1.000"]
    for heading, clicks in (("µs", 0), ("µs", 1), ("TFLOP/s", 2), ("GB/s", 2), ("Of best", 2)):
        for _ in range(clicks):
            browser.sort("results-table", heading)
        assert browser.column("results-table", "µs") == [*fastest_first, ""]
    rows = browser.table("results-table")
    assert [row["Round"] for row in rows[:6]] == ["final"] * 3 + ["screen"] * 3
    assert [row["Of best"] for row in rows[:4]] == ["100.0%", "95.2%", "90.9%", "76.9%"]
    assert (rows[0]["Screen spread"], rows[6]["Status"]) == ("1.2%", "ok, barred")
    browser.sort("results-table", "GB/s")
    assert browser.column("results-table", "µs") == [*reversed(fastest_first), ""]


def heat_texts(page):
    return page.evaluate(
        """() => {
            const pen = document.getElementById("heat-canvas").getContext("2d"), drawn = [];
            pen.fillText = (text) => drawn.push(text);
            dispatchEvent(new Event("resize"));
            return drawn;
        }"""
    )


@in_browser
def test_the_heat_map_shows_one_round_and_a_cell_leads_to_its_own_rows(browser, report):
    def means():
        return [text for text in heat_texts(page) if text.endswith("%")]

    page = browser.open(report)
    assert means() == ["100.0%", "83.3%", "71.4%"]
    page.select_option("#heat-round", "final")
    assert means() == ["100.0%", "95.2%"]
    page.fill("#heat-filter", "split_k=4")
    page.focus("#heat-viewport")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    [row] = browser.table("results-table")
    assert (row["Options"], row["µs"]) == ("split_k=4 pdl=1", "21.00")


@in_browser
@pytest.mark.parametrize(("section", "name"), [("results", "results.csv"), ("winners", "best.csv")])
def test_every_column_of_the_csv_filters_as_the_file_does(browser, report, section, name):
    rows, expected = csv_rows(report, name), {}
    for column in rows[0]:
        cells = [row[column] for row in rows]
        for value in {min(cells), max(cells)}:
            exact = json.dumps(value)
            expected[f"{column}={exact}"] = cells.count(value)
            expected[f"{column}!={exact}"] = len(cells) - cells.count(value)
            if re.fullmatch(r"[\d.]+", value):
                expected[f"{column}={float(value):e}"] = cells.count(value)
                for sign, holds in (("<=", operator.le), (">", operator.gt)):
                    passing = (holds(float(cell), float(value)) for cell in cells if cell)
                    expected[f"{column}{sign}{value}"] = sum(passing)
    assert kept(browser.open(report), section, expected) == expected


@in_browser
def test_settings_changes_and_empty_cells(browser, report):
    page = browser.open(report)
    expected = {
        "split_k=4": 21, "split_k!=4": 36, "pdl": 21, "tile=64, 128": 28, "tile!=64": 43,
        "parameter.group=2": 14, 'type="unsigned int"': 42, "HEAD_DIM=64": 8, "m=1": 41,
        "change>0": 14, "change>=100%": 14, "change>101%": 0, "change=0 round=final": 21,
        "newly_broken": 7, "barred": 7, "-verified": 10, "us>=20": 21, "of_best>95%": 14,
    }  # fmt: skip
    assert kept(page, "results", expected) == expected
    expected = {"speedup<1 group!=decode": 1, "group=decode": 4, 'group="decode"': 3, "tile=128": 7}
    assert kept(page, "winners", expected) == expected


@in_browser
def test_a_term_that_matches_nothing_says_so(browser, report):
    remarks = {
        "name=x": "0 of 57 rows. name=x matches no row.",
        "name!=x": "57 of 57 rows. name=x matches no row.",
        "tile=64,12": "14 of 57 rows. tile=12 matches no row.",
        "-swap": "57 of 57 rows. swap matches no row.",
        "-grup=decode": "0 of 57 rows. No parameter, option or column is named grup.",
        "latency_ms<1ms": "0 of 57 rows. In latency_ms<1ms, 1ms is not a number.",
        "tile=64 tile=128": "0 of 57 rows. No row meets all of this at once.",
        "tile=64": "14 of 57 rows",
    }
    lines = counts(browser.open(report), "results", [*remarks, "group=2"])
    assert "Write parameter.group for the parameter" in lines.pop("group=2")
    assert lines == remarks


def followed_links(page):
    """For each link that filters: its text, the text after it, and how many rows it shows."""
    return page.evaluate(
        """() => [...document.querySelectorAll("a[data-filter]")].map((link) => {
            link.addEventListener("click", (event) => event.preventDefault());
            link.click();
            const count = parseInt(document.querySelector(`${link.hash}-count`).textContent);
            return [link.textContent, link.nextSibling?.textContent ?? "", count];
        })"""
    )


def check_links(page):
    """Return the texts of the links that state a count."""
    checked = []
    for text, after, count in followed_links(page):
        assert count > 0, text
        stated = re.match(r"(?:lose on )?(\d+)(?: |$)", text) or re.match(r" \S+x \((\d+)\)", after)
        if stated:
            assert int(stated[1]) == count, text
            checked.append(text)
    return checked


@in_browser
def test_every_count_leads_to_the_rows_that_it_counts(browser, report):
    assert {
        "lose on 2 of 4 problems", "lose on 1 of 2 problems", "decode", "Decode", "no group",
        'say "a,b*"\\', "1 with no winner", "1 with no baseline", "2 wrong", "7 unsupported",
    } <= set(check_links(browser.open(report)))  # fmt: skip


@in_browser
def test_a_broken_kernel_stands_out_and_leads_to_its_failure(browser, report):
    page = browser.open(report, height=500)
    verdicts = browser.column("changed-kernels", "Verdict")
    assert verdicts[:5] == ["newly broken"] * 2 + ["slower"] * 2 + ["still broken"]
    colours = page.locator("#changed-kernels tbody tr").evaluate_all(
        "(rows) => rows.map((row) => getComputedStyle(row).backgroundColor)"
    )
    assert [colour == colours[0] for colour in colours] == ["broken" in v for v in verdicts]
    for kernel, cause in ((f"{LONG}_bad", "3 differ"), ("lone", "SIGSEGV"), ("attention", "on c")):
        page.click(f"#changed-kernels .broken a:has-text('{kernel}')")
        failure = page.locator("#failed .chosen")
        assert cause in failure.inner_text()
        assert 0 <= failure.bounding_box()["y"] < 500


@in_browser
@pytest.mark.parametrize("width", [1280, 375])
def test_names_are_whole_and_a_wide_window_shows_every_column(browser, report, width):
    page = browser.open(report, width)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    cut = page.locator("#results-table :is(th, td:not(:last-child))").evaluate_all(
        "(cells) => cells.filter((c) => c.scrollWidth > c.clientWidth).map((c) => c.textContent)"
    )
    assert cut == []
    drawn = "".join(heat_texts(page))
    assert all(name in drawn for _, name, *_ in PROBLEMS[:5])
    assert "…" not in drawn.replace(f"{LONG}_…", "")
    overflows = page.locator("#results-viewport, #winners .box, .box:has(.changes)").evaluate_all(
        "(boxes) => boxes.map((box) => box.scrollWidth > box.clientWidth)"
    )
    assert overflows == [width == 375] * 4


@in_browser
def test_empty_columns_are_left_out(browser, made_up, tmp_path):
    rows = [made_up.row(k, 0, 1, flops=0, parameters=f"a={k} b={k}") for k in "xy"]
    page = browser.open(made_up.report(tmp_path, rows))
    headings = set(page.locator("thead th:visible").all_text_contents())
    assert {"Kernel", "GB/s", "Wins"} <= headings
    assert not headings & {"Options", "Detail", "TFLOP/s", "Barred", "Shared bytes", "Pairs"}


@in_browser
def test_no_text_of_the_speedup_plots_covers_another(browser, report):
    plots = browser.open(report).locator(".plot >> nth=0").locator("svg")
    assert plots.count() == 2  # one for each baseline
    boxes = plots.locator("text").evaluate_all(
        "(texts) => texts.map((text) => text.getBoundingClientRect().toJSON())"
    )
    for a, b in itertools.combinations(boxes, 2):
        across = min(a["right"], b["right"]) - max(a["left"], b["left"])
        assert across <= 0 or min(a["bottom"], b["bottom"]) - max(a["top"], b["top"]) <= 1


def test_a_cut_bar_is_marked(made_up, tmp_path):
    def plot(*speedups):
        rows = [made_up.row("k", p, 1, baseline="b", speedup=x) for p, x in enumerate(speedups)]
        return speedup_plot(read_rows(made_up.files(tmp_path, rows).best, BEST_COLUMNS))

    cut, whole = plot(0.9, 1, 1.1, 1.1, 1.2, 20), plot(0.9, 1.4)
    assert (re.findall(r">(\S+) \(cut\)<", cut), 'id="breaks"' in cut) == (["20.00"], True)
    assert ("(cut)" in whole, 'id="breaks"' in whole) == (False, False)


def test_long_labels_keep_the_part_that_differs():
    labels = [f"{at}{'a' * at}{letter}{'z' * (200 - at)}" for at in (0, 99, 190) for letter in "XY"]
    short = abbreviations(labels, 40)
    assert all(len(text) <= 40 and re.search("[XY]", text) for text in short.values())
    assert len(set(short.values())) == len(labels)


def test_the_terminal_says_what_its_means_leave_out(report, capsys):
    run = json.loads(report.with_name("run.json").read_text())
    print_winners(read_rows(report.with_name("best.csv"), BEST_COLUMNS), run)
    assert "leave out 1 with no baseline and 1 with no winner." in capsys.readouterr().out


def test_the_comment_marks_a_broken_kernel_and_gives_its_cause(comparison):
    [line] = re.findall(rf".*{LONG}_bad.*", render_markdown(describe(comparison), "t"))[:1]
    assert line.startswith("| **newly broken** |")
    assert "wrong on c 3x8x8 (2 in all): 3 differ" in line


def test_a_broken_kernel_is_never_called_faster(made_up):
    before, after = (
        [made_up.row("k", p, ms if p else "timeout") for p in range(9)] for ms in (2, 1)
    )
    comparison = made_up.compare(before, after)
    assert (comparison.kernels[0].verdict, comparison.mean_change) == ("still broken", None)


def test_a_comparison_says_when_its_winners_times_are_from_the_screen(made_up):
    before, after = [made_up.row("k", 0, 1)], [made_up.row("k", 0, 2, final_ms=9)]
    winners = describe(made_up.compare(before, after)).sections[1]
    assert winners.rows[0][4:6] == ("1,000.0", "2,000.0")
    assert "On 1 of 1 problems a file has no final round" in winners.summary


@in_browser
@pytest.mark.slow
def test_a_measured_sweep_with_run_time_options(browser, project):
    space = faulty("none", "wrong_when_m_is_33", copy=[1, 2], noisy=[False, True])
    project.write_sweep(space, problems="8x8x8,33x16x16")
    project.scons(succeeds=False)
    page, rows = browser.open(project.path("s/report.html")), project.rows()
    assert len(check_links(page)) > 5
    half = len(rows) // 2
    expected = {"noisy": half, "noisy=0": half, "noisy!=1 M=33": half // 2, "winner": 2}
    assert kept(page, "results", expected) == expected
    assert browser.count("results", "M=8 -barred") == 4
    browser.sort("results-table", "µs")
    eligible = [row for row in rows if row["M"] == "8" and not row["barred"]]
    eligible.sort(key=lambda row: (float(row["final_ms"] or "inf"), float(row["latency_ms"])))
    times = [1e3 * float(row["final_ms"] or row["latency_ms"]) for row in eligible]
    shown = [float(text.replace(",", "")) for text in browser.column("results-table", "µs")]
    assert shown == pytest.approx(times, rel=0.01)
