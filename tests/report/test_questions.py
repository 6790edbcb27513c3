"""What a kernel engineer asks of a report, in a browser."""

import itertools

import pytest

pytestmark = pytest.mark.needs("chromium", "playwright")

DEFAULTS = {"hopper": {"split_k": 1, "pdl": False}}
PROBLEMS = [  # a name, a group and a speed-up
    ("square_4096", "square", 1.1), ("square_40960", "square", 0.9), ("my qkv", "decode", 0.95),
    *((f"llama3_8b_down_m{m}", "decode", 1.1) for m in range(35)),
    ("lm_head", "unaligned", 6), ("odd_cube", "unaligned", 5),
]  # fmt: skip
CANDIDATES = list(itertools.product((64, 128), (False, True), ("", "split_k=4 pdl=1")))
ROWS = len(PROBLEMS) * len(CANDIDATES)


@pytest.fixture(scope="module")
def report(made_up, tmp_path_factory):
    """The screen ranks the candidates in order, and the third wins the final round."""
    rows = []
    for p, (name, group, speedup) in enumerate(PROBLEMS):
        for rank, (tile, swap, options) in enumerate(CANDIDATES):
            final = {"final_ms": (0.016, 0.017, 0.015)[rank]} if rank < 3 else {}
            rows.append(made_up.row(
                f"gemm_hopper_{tile}{'_swap' * swap}", p, (10 + rank) / 1e3, family="hopper",
                parameters=f"tile_m={tile} swap={swap}", options=options, name=name, group=group,
                M=p + 1, registers=tile + 40 * swap, spill_bytes=0, baseline="cuBLAS",
                baseline_ms=0.015 * speedup, speedup=speedup, **final,
            ))  # fmt: skip
    return made_up.report(tmp_path_factory.mktemp("questions"), rows, defaults=DEFAULTS)


def is_in_view(locator):
    """Whether its middle is in the window, with nothing over it."""
    # A table draws its rows again in the frame after it scrolls.
    locator.page.evaluate(
        "new Promise((f) => requestAnimationFrame(() => requestAnimationFrame(f)))"
    )
    return locator.evaluate(
        """(element) => {
            const { x, y, width, height } = element.getBoundingClientRect();
            return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
        }"""
    )


def test_filters(browser, report):
    page = browser.open(report)
    half, each = ROWS // 2, len(CANDIDATES)
    expected = {
        "swap": half, "-swap": half, "swap -swap": 0, "swap=true": half, "swap=0": half,
        "split_k=1": half, "split_k": half, "split_k=1 split_k": 0, "split_k=1,4": ROWS,
        "pdl": half, "-pdl split_k=4": 0, "pdl=0": half, "pdl=True split_k=4": half,
        "group=decode": 36 * each, "-group=decode": 4 * each, "group!=decode": 4 * each,
        "name=square_4096": each, "name=square_*": 2 * each, "square_4096": 2 * each,
        'name="my qkv"': each, "name=square.4096": 0, "sizes=3x8x8": each, "M<=2": 2 * each,
        "tile_m = 64": half, "tile_m=6": 0, "tile_m>64": half, "tile_m=": ROWS,
        "registers>=168": ROWS // 4, "family=hopper dtype=bf16 layout=rcr status=ok": ROWS,
        "winner": len(PROBLEMS), "-winner": ROWS - len(PROBLEMS), "speedup<1": 2 * each,
        "constructor": 0, "name=(": 0, "grup=decode": 0,
    }  # fmt: skip
    assert {words: browser.count("results", words) for words in expected} == expected
    assert "No parameter, option or column is named grup" in page.inner_text("#results-count")
    assert [browser.count("heat", words) for words in ("-swap", "group=decode")] == [2, 4]
    assert browser.count("kernels", "winner group=decode") == 1


def test_the_losses_are_easy_to_find(browser, report):
    page = browser.open(report)
    headline = " ".join(page.inner_text(".headline").split())
    for words in (
        "1.182x cuBLAS (geometric mean), and lose on 2 of 40 problems.",
        "the lowest is 0.900x, on square_40960 2x8x8.",
        "Without lm_head 39x8x8 (6.00x) and odd_cube 40x8x8 (5.00x), the mean is 1.090x.",
        "unaligned 5.477x (2)",
    ):
        assert words in headline
    browser.sort("winners-table", "Speed-up")
    assert browser.column("winners-table", "Speed-up")[:3] == ["0.900", "0.950", "1.100"]
    browser.sort("winners-table", "Speed-up")
    assert browser.column("winners-table", "Problem")[0] == "lm_head 39x8x8"
    page.click("text=lose on 2")
    assert browser.column("winners-table", "Problem") == ["my qkv 3x8x8", "square_40960 2x8x8"]
    assert page.inner_text("#winners-count") == "2 of 40 problems, 0.925x cuBLAS"
    page.click(".headline a:text-is('unaligned')")
    assert browser.column("winners-table", "Group") == ["unaligned"] * 2
    assert [browser.count("winners", words) for words in ("swap", "-swap")] == [40, 0]


def test_names_are_everywhere_and_a_kernel_leads_to_its_registers(browser, report):
    page = browser.open(report)
    speedups, roofline = page.locator("svg").all_text_contents()
    assert "odd_cube 40x8x8" in speedups
    assert "odd_cube 40x8x8: the winner, 267 TFLOP/s" in roofline
    assert browser.column("results-table", "Problem")[0] == "square_4096 1x8x8"
    headings = page.evaluate(
        """() => {
            const pen = document.getElementById("heat-canvas").getContext("2d"), drawn = [];
            pen.fillText = (text) => drawn.push(text);
            dispatchEvent(new Event("resize"));
            return drawn;
        }"""
    )
    assert {"square_4096", "my qkv"} <= set(headings)

    page.click("#winners-table a:has(code)")
    assert browser.column("kernels-table", "Registers at launch") == ["104"]
    assert is_in_view(page.locator("#kernels-table tbody tr:visible"))
    page.click("#results-table tbody tr >> nth=4")
    assert "128 registers" in page.inner_text("#results-readout")
    page.click("#results-readout a")
    assert browser.column("kernels-table", "Kernel") == ["gemm_hopper_128"]


def test_the_winner_is_marked_and_comes_first_by_every_measure_of_speed(browser, report):
    page = browser.open(report)
    page.click("#winners-table a:text('my qkv')")
    assert browser.column("results-table", "Problem") == ["my qkv 3x8x8"] * len(CANDIDATES)
    for heading, clicks in (("µs", 0), ("µs", 1), ("TFLOP/s", 2), ("Of best", 2)):
        for _ in range(clicks):
            browser.sort("results-table", heading)
        first, *others = browser.table("results-table")
        assert (first["Kernel"], first["µs"], first["Screen µs"]) == ("★ 64_swap", "15.00", "12.00")
        assert not any("★" in row["Kernel"] for row in others)


@pytest.mark.parametrize("width", [1024, 480])
def test_a_narrow_window_keeps_names_and_headings_in_view(browser, report, width):
    page = browser.open(report, width, 600)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    box, last = page.locator("#winners .box"), page.locator("#winners-table tbody tr").last
    browser.scroll("#winners .box", top=10**6)
    assert box.evaluate("(box) => box.scrollTop") > 0
    assert is_in_view(last.locator("td").nth(1))
    assert is_in_view(page.locator("#winners-table th:has-text('Speed-up')"))
    for section, scroller in (("winners", "#winners .box"), ("results", "#results-viewport")):
        browser.scroll(scroller, top=10**6, left=10**6)
        assert is_in_view(page.locator(f"#{section}-table tbody tr").last.locator("td").first)
        assert is_in_view(page.locator(f"#{section}-table th").first)
    page.click("#results-table tbody td >> nth=0")
    assert is_in_view(page.locator("#results-readout"))


def test_the_keyboard_alone(browser, report):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    page = browser.open(report, 1024, 600)
    page.focus("#results-status")
    press("Tab", "ArrowDown")
    assert "square_4096 1x8x8 (square): the winner" in page.inner_text("#results-readout")
    press("End", "ArrowUp")
    assert "odd_cube" in page.inner_text("#results-readout")
    assert is_in_view(page.locator("#results-readout"))
    assert is_in_view(page.locator("#results-table [aria-selected=true] td").first)
    press("Tab", "Enter")
    assert page.get_attribute("#results-table th", "aria-sort") == "ascending"

    page.focus("#heat-kind")
    press("Tab", "ArrowDown", *["ArrowRight"] * 39)
    kernel, outcome, _ = page.inner_text("#heat-readout").splitlines()
    assert kernel == "gemm_hopper_64"  # It leads in the screen, which the map shows first.
    assert outcome.startswith("odd_cube 40x8x8: 10.00 µs in the screen, 100.0% of the fastest")
    assert page.evaluate("document.getElementById('heat-viewport').scrollLeft") > 0
    press("Enter", "ArrowDown")
    assert browser.column("results-table", "Problem") == ["odd_cube 40x8x8"] * 2
    assert "64 registers" in page.inner_text("#results-readout")
