import shutil

import pytest

from gemmery.report.html import render_report

pytestmark = pytest.mark.needs("chromium", "playwright")

KERNELS, PROBLEMS = 200, 60
ROWS = KERNELS * PROBLEMS + 3
HOSTILE = "</script><img src=x onerror=alert(1)><!--&amp;'\"${x}é"
DARKEST, PALEST, RED, GREY = [12, 44, 132], [255, 252, 205], [198, 40, 40], [217, 217, 217]
LABELS, HEAD, LINE, CELL = 330, 130, 16, 22  # the heat map's geometry


@pytest.fixture(scope="module")
def report(made_up, tmp_path_factory):
    """Kernel k takes 10 + k microseconds, times the problem's number from 1."""
    rows = [
        made_up.row(f"gemm_f_{k}", p, (10 + k) * (p + 1) / 1e3, parameters=f"tile={k} odd={k % 2}")
        for p in range(PROBLEMS)
        for k in reversed(range(KERNELS))
    ]
    texts = dict.fromkeys(("detail", "reproduce", "options", "name", "sizes", "layout"), HOSTILE)
    others = {"operation": "softmax", "flops": 0, **texts}
    rows += [
        made_up.row("softmax_1", 0, 0.002, **others | {"detail": ""}),
        made_up.row(HOSTILE, 0, "wrong", **others),
        made_up.row("softmax_2", 0, "unsupported", **others),
    ]
    earlier = [r | {"latency_ms": r["latency_ms"] / 2} for r in rows if r["kernel"] == "gemm_f_7"]
    comparison = made_up.compare(earlier, rows, against=HOSTILE)
    folder = tmp_path_factory.mktemp("report")
    html = render_report(made_up.files(folder, rows), HOSTILE, comparison)
    (folder / "report.html").write_text(html, encoding="utf-8")
    return folder / "report.html"


@pytest.fixture(scope="module")
def tab():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_context(offline=True).new_page()
        tab.events = []
        tab.on("pageerror", lambda error: tab.events.append(str(error)))
        tab.on("request", lambda request: tab.events.append(request.url))
        yield tab


@pytest.fixture
def page(tab, report):
    tab.events.clear()
    tab.goto(report.as_uri())
    tab.wait_for_selector("body[data-ready]")
    yield tab
    assert tab.events == [report.as_uri()]  # no error, and nothing else fetched


def table(page, name="results-table"):
    return page.evaluate(
        """(name) => [...document.querySelectorAll(`#${name} tbody tr`)]
            .map((row) => [...row.cells].map((cell) => cell.textContent))""",
        name,
    )


def scroll(page, name, **position):
    page.evaluate(
        """([name, position]) => new Promise((done) => {
            const viewport = document.getElementById(name);
            viewport.addEventListener("scroll", () => done(), { once: true });
            viewport.scrollTo(position);
        })""",
        [name, position],
    )


def colour(page, line, column):
    return page.evaluate(
        """([x, y]) => [...document.getElementById("heat-canvas").getContext("2d")
            .getImageData(x, y, 1, 1).data.slice(0, 3)]""",
        [LABELS + column * CELL + 2, HEAD + line * LINE + 2],
    )


def test_the_table_sorts_filters_and_holds_only_what_is_in_view(page):
    def count(words):
        page.fill("#results-filter", words)
        return page.inner_text("#results-count").split()[0]

    assert (count(""), len(table(page))) == (f"{ROWS:,}", 22)
    page.click('th[title="µs"] button')
    assert [row[4] for row in table(page)[:3]] == ["2.000", "10.00", "11.00"]
    assert table(page)[0][5:8] == ["100.0%", "", "2,500"]
    assert table(page)[2][5:8] == ["90.9%", "363.6", "454.5"]
    page.click('th[title="µs"] button')
    assert table(page)[0][:5] == ["gemm_f_199", "", "bf16 rcr 60x8x8", "ok", "12,540"]
    scroll(page, "results-viewport", top=10**9)
    assert [row[4] for row in table(page)[-3:]] == ["2.000", "", ""]
    last, frame = (
        page.locator(name).last.bounding_box()
        for name in ("#results-table tr", "#results-viewport")
    )
    assert frame["y"] < last["y"] <= frame["y"] + frame["height"] - last["height"]

    assert [count(w) for w in ("tile=1", "GEMM_F_19", "gemm_f_19 -odd=1", "nothing")] == [
        "60", "660", "300", "0",
    ]  # fmt: skip
    assert (count("tile=7"), table(page)[0][10]) == ("60", "+100.0%")
    page.select_option("#results-problem", label="bf16 rcr 2x8x8")
    assert count("") == "200"
    page.click('th[title="Kernel"] button')
    assert [row[0] for row in table(page)[9:11]] == ["gemm_f_9", "gemm_f_10"]


def test_the_heat_map_shows_each_kernel_on_each_problem(page):
    def readout(line, column):
        position = {"x": LABELS + column * CELL + 9, "y": HEAD + line * LINE + 8}
        page.hover("#heat-canvas", position=position)
        return page.inner_text("#heat-readout"), position

    assert [colour(page, line, 3) for line in (0, 20)] == [DARKEST, PALEST]
    assert readout(10, 1)[0] == "gemm_f_10\nbf16 rcr 2x8x8: 40.0 µs, 50.0% of the fastest"
    scroll(page, "heat-viewport", top=10**9, left=10 * CELL)
    assert readout(31, 0)[0].startswith("gemm_f_199\nbf16 rcr 11x8x8")
    page.fill("#heat-filter", "odd=1")
    assert page.inner_text("#heat-count") == "100 of 200 kernels"
    page.click("#heat-canvas", position=readout(0, 2)[1])
    assert [row[:3] for row in table(page)] == [["gemm_f_1", "", "bf16 rcr 13x8x8"]]

    page.fill("#heat-filter", "")
    page.select_option("#heat-kind", index=1)
    assert [colour(page, line, 0) for line in range(3)] == [DARKEST, RED, GREY]


def test_users_text_stays_text_and_every_table_has_its_rows(page):
    page.select_option("#results-status", label="wrong")
    [row] = table(page)
    assert (row[0], row[1], row[-1]) == (HOSTILE,) * 3
    page.click("#results-table tbody tr")
    assert page.inner_text("#results-readout").endswith(f"To reproduce: {HOSTILE}")
    assert page.text_content("#failed .command") == page.inner_text("h1") == HOSTILE
    assert page.locator("img").count() == 0
    assert [row[:3] for row in table(page, "changed-kernels")[:2]] == [
        ["newly broken", HOSTILE, ""],
        ["slower", "gemm_f_7", "+100.0%"],
    ]
    assert page.inner_text("#conclusion").startswith("Regression")
    assert ["2", "-16.7%", "0", "60"] in [row[2:6] for row in table(page, "effects")]
