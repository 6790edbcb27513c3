"""A large report with awkward text in it."""

import pytest

pytestmark = pytest.mark.needs("chromium", "playwright")

KERNELS, PROBLEMS = 200, 60
ROWS = KERNELS * PROBLEMS + 3
HOSTILE = "</script><img src=x onerror=alert(1)><!--&amp;'\"${x}é"
DARKEST, PALEST, RED, GREY = [12, 44, 132], [255, 252, 205], [198, 40, 40], [217, 217, 217]
LABELS, HEAD, LINE, CELL = 330, 150, 16, 22  # the heat map's geometry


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
    return made_up.report(tmp_path_factory.mktemp("report"), rows, HOSTILE, comparison=comparison)


def colour(page, line, column):
    return page.evaluate(
        """([x, y]) => [...document.getElementById("heat-canvas").getContext("2d")
            .getImageData(x, y, 1, 1).data.slice(0, 3)]""",
        [LABELS + column * CELL + 2, HEAD + line * LINE + 2],
    )


def test_the_table_sorts_filters_and_holds_only_what_is_in_view(browser, report):
    def cells(index, *headings):
        return [browser.table("results-table")[index][heading] for heading in headings]

    page = browser.open(report)
    assert browser.count("results", "") == ROWS
    assert 8 <= len(browser.table("results-table")) <= 22
    browser.sort("results-table", "µs")
    assert browser.column("results-table", "µs")[:3] == ["2.000", "10.00", "11.00"]
    assert cells(0, "Of best", "TFLOP/s", "GB/s") == ["100.0%", "", "2,500"]
    assert cells(2, "Of best", "TFLOP/s", "GB/s") == ["90.9%", "363.6", "454.5"]
    browser.sort("results-table", "µs")
    assert cells(0, "Kernel", "Problem", "µs") == ["gemm_f_199", "gemm bf16 rcr 60x8x8", "12,540"]
    browser.scroll("#results-viewport", top=10**9)
    assert browser.column("results-table", "µs")[-3:] == ["2.000", "", ""]
    last, frame = (
        page.locator(name).last.bounding_box()
        for name in ("#results-table tr", "#results-viewport")
    )
    assert frame["y"] < last["y"] <= frame["y"] + frame["height"] - last["height"]

    words = ("tile=1", "GEMM_F_19", "gemm_f_19 -odd=1", "nothing", "tile=7")
    assert [browser.count("results", each) for each in words] == [60, 660, 300, 0, 60]
    assert cells(0, "Change") == ["+100.0%"]
    page.select_option("#results-problem", label="gemm bf16 rcr 2x8x8")
    assert browser.count("results", "") == 200
    browser.sort("results-table", "Kernel")
    assert browser.column("results-table", "Kernel")[9:11] == ["gemm_f_9", "gemm_f_10"]


def test_the_heat_map_shows_each_kernel_on_each_problem(browser, report):
    def readout(line, column):
        position = {"x": LABELS + column * CELL + 9, "y": HEAD + line * LINE + 8}
        page.hover("#heat-canvas", position=position)
        return page.inner_text("#heat-readout"), position

    page = browser.open(report)
    assert [colour(page, line, 3) for line in (0, 20)] == [DARKEST, PALEST]
    assert readout(10, 1)[0] == (
        "gemm_f_10\ngemm bf16 rcr 2x8x8: 40.00 µs in the screen, 50.0% of the fastest there"
    )
    browser.scroll("#heat-viewport", top=10**9, left=10 * CELL)
    assert readout(31, 0)[0].startswith("gemm_f_199\ngemm bf16 rcr 11x8x8")
    assert browser.count("heat", "odd=1") == 100
    page.click("#heat-canvas", position=readout(0, 2)[1])
    [row] = browser.table("results-table")
    assert (row["Kernel"], row["Problem"]) == ("gemm_f_1", "gemm bf16 rcr 13x8x8")

    assert browser.count("heat", "operation=softmax") == 3
    cells = page.evaluate(  # Long names have moved the cells, so this records what is painted.
        """() => {
            const pen = document.getElementById("heat-canvas").getContext("2d"), painted = [];
            pen.fillRect = (x, y, width) => width > 20 && painted.push(pen.fillStyle);
            dispatchEvent(new Event("resize"));
            return painted;
        }"""
    )
    assert [list(bytes.fromhex(cell[1:])) for cell in cells] == [DARKEST, RED, GREY]
    page.fill("#heat-filter", "")
    page.select_option("#heat-kind", index=0)
    assert page.inner_text("#heat-count") == "200 of 200 kernels"


def test_users_text_stays_text_and_every_table_has_its_rows(browser, report):
    page = browser.open(report)
    page.select_option("#results-status", label="wrong")
    [row] = browser.table("results-table")
    assert (row["Kernel"], row["Options"], row["Detail"]) == (HOSTILE,) * 3
    page.click("#results-table tbody tr")
    assert page.inner_text("#results-readout").endswith(f"To reproduce: {HOSTILE}")
    assert page.text_content("#failed .command") == page.inner_text("h1") == HOSTILE
    assert page.locator("img").count() == 0
    assert [list(row.values())[:3] for row in browser.table("changed-kernels")[:2]] == [
        ["newly broken", HOSTILE, ""],
        ["slower", "gemm_f_7", "+100.0%"],
    ]
    assert page.inner_text("#conclusion").startswith("Regression")
    effects = [list(row.values())[:5] for row in browser.table("effects-table")]
    assert ["tile=2", "f", "-16.7%", "0", "60"] in effects
