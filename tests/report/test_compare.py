import re

import pytest
from markdown_it import MarkdownIt

from gemmery.compare.timings import parse_timings
from gemmery.compare.verdicts import compare
from gemmery.errors import InputError
from gemmery.report.changes import describe
from gemmery.report.markdown import render_markdown
from gemmery.report.terminal import print_changes
from support import ROOT

CK = "kernel,problem_idx,M,N,K,device,latency_ms,tflops,non_zero,max_rel,verified\n"


def verdicts(changes):
    return [str(change.verdict) for change in changes]


def test_every_fate_of_a_kernel(made_up):
    fates = {
        "unchanged": (1, 1.01), "slower": (2, 2.4), "faster": (2, 1.5), "missing": (2, None),
        "new": (None, 2), "newly broken": (2, "wrong"), "fixed": ("crashed", 2),
        "still broken": ("timeout", "timeout"), "missing 2": (2, "unsupported"),
        "newly broken 2": (None, "build_failed"), "unchanged 2": ("unsupported", "unsupported"),
    }  # fmt: skip
    before, after = (
        [made_up.row(k, p, ms[side]) for k, ms in fates.items() for p in range(6) if ms[side]]
        for side in (0, 1)
    )
    comparison = made_up.compare(before, after)
    assert {k.kernel: k.verdict for k in comparison.kernels} == {k: k.strip(" 2") for k in fates}
    for kernel in fates.keys() - {"unchanged"}:
        sides = ([r for r in s if r["kernel"] in (kernel, "unchanged")] for s in (before, after))
        assert made_up.compare(*sides).passed != kernel.startswith(("slower", "newly broken"))


def test_every_fate_of_a_winner(made_up):
    row, steady = made_up.row, [made_up.row("a", p, 1, final_ms=1) for p in range(6, 20)]
    before = [row("a", p, 1, final_ms=1) for p in range(4)] + [row("a", 5, "unsupported")]
    before.append(row("b", 0, 2, final_ms=2))
    after = [
        row("b", 0, 2, final_ms=2),
        row("c", 0, 0.1, barred="wrong on another"),
        row("a", 1, 0.45, final_ms=1),
        row("b", 1, 0.5, final_ms=0.5),
        row("a", 2, "unsupported"),
        row("a", 4, 1),
        row("a", 5, 1),
    ]
    comparison = made_up.compare(before + steady, after + steady)
    assert [row[:3] + row[4:] for row in describe(comparison).sections[1].rows] == [
        ("newly broken", "bf16 rcr 3x8x8", "", "1,000.0", "", "none, was a"),
        ("slower", "bf16 rcr 1x8x8", "+100.0%", "1,000.0", "2,000.0", "b, was a"),
        ("missing", "bf16 rcr 4x8x8", "", "1,000.0", "", "none, was a"),
        ("faster", "bf16 rcr 2x8x8", "-50.0%", "1,000.0", "500.0", "b, was a"),
        ("fixed", "bf16 rcr 6x8x8", "", "", "1,000.0", "a"),
        ("new", "bf16 rcr 5x8x8", "", "", "1,000.0", "a"),
    ]


def test_a_narrowed_selection_need_not_beat_the_kernels_left_out(made_up):
    slow, fast = ([made_up.row(k, p, ms) for p in range(6)] for k, ms in (("s", 2), ("f", 1)))
    assert made_up.compare(slow + fast, slow).regressed
    narrowed = made_up.compare(slow + fast, slow[:3], narrowed=True)
    assert (narrowed.passed, narrowed.left_out) == (True, 1)
    assert verdicts(narrowed.kernels) == ["unchanged"]


def test_problems_match_by_operation_and_sizes_and_twins_by_their_pin(made_up):
    problems = [
        (1, {"options": "split_k=2"}),
        (3, {"options": "split_k=4"}),
        (9, {"operation": "softmax"}),
        (27, {"dtype": "fp16"}),
    ]
    before, after = (
        [made_up.row("k", p, ms, sizes="8x8x8", **cells) for p, (ms, cells) in enumerate(order)]
        for order in (problems, [(81, {"options": "split_k=8"}), *reversed(problems)])
    )
    winners = made_up.compare(before, after).winners
    assert sorted(verdicts(winners)) == ["new", *["unchanged"] * 4]


def test_files_with_nothing_in_common_do_not_pass(made_up):
    changes = describe(made_up.compare([made_up.row("k", 0, 1)], [made_up.row("k", 1, 1)]))
    assert not changes.passed
    assert changes.conclusion.startswith("Nothing to compare")


def test_warnings_of_another_device_or_driver(made_up, capsys):
    before = [made_up.row("k", 0, 1), made_up.row("k", 1, 1, device="H200", group="g")]
    print_changes(describe(made_up.compare(before, [before[0], before[1] | {"latency_ms": 1.01}])))
    assert "Warning" not in capsys.readouterr().out
    changes = describe(
        made_up.compare(before, [r | {"device": "H200", "driver": 9} for r in before])
    )
    print_changes(changes)
    for text in (capsys.readouterr().out, render_markdown(changes, "t").replace("`", "")):
        assert re.findall("Warning: (.*)", text) == [
            "the device differs. It was H100, and is now H200.",
            "the driver differs. It was 580, and is now 9.",
        ]
    assert changes.passed


def test_a_file_set_against_itself_gets_a_warning(made_up):
    rows = [made_up.row("k", 0, 1)]
    assert "only with remeasure=1" in render_markdown(describe(made_up.compare(rows, rows)), "t")


def test_composable_kernels_csv(made_up):
    name = "gemm_bf16_rcr_compv3_cshuffle_intrawave_False_False_False_False_64x64x64_2x2x1_32x32x16"
    theirs = CK + (
        f"{name},0,1,8,8,0,2.0,1,64,0.001,True\n"
        f"{name}_streamk,0,1,8,8,1,0.1,1,64,0.9,False\n"
        f"{name}_batched,0,1,8,8,0,0.1,1,64,0.001,True\n"
        f"{name.replace('bf16', 'fp16')},0,1,8,8,0,0.1,1,64,,\n"
    )
    ours = parse_timings(made_up.csv([made_up.row("k", 0, 1)]), "")
    comparison = compare(parse_timings(theirs.encode("utf-8-sig"), ""), ours, "", 3, narrowed=True)
    assert verdicts(comparison.winners) == ["faster", "missing", "missing"]
    assert (comparison.winners[0].before.kernel, comparison.passed) == (name, True)


def test_results_from_before_operations_and_sizes():
    timings = parse_timings((ROOT / "tests/release/format_1/results.csv").read_bytes(), "")
    assert all(
        re.fullmatch(r"gemm \w+ \w+ \d+x\d+x\d+", " ".join(t.problem.shape)) for t in timings
    )
    assert compare(timings, timings, "", 3).passed


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is not a results.csv"),
        (b"\xff\xfe", "not CSV in UTF-8"),
        (CK.encode(), "it has no rows"),
        ((ROOT / "tests/release/format_1/best.csv").read_bytes(), "no column verified"),
        (f"{CK}k,0,1,1,1,0,1".encode(), "line 2: it has 7 cells, and the header has 11"),
        (f"{CK}k,0,1,1,1,0,fast,,,,True".encode(), "line 2: latency_ms is 'fast'"),
        (f"{CK}k,0,1,1,1,0,nan,,,,True".encode(), "line 2: latency_ms is 'nan'"),
        (f"status,{CK}ok,k,0,1,1,1,0,,,,,True".encode(), "no latency_ms"),
        (f"status,{CK}fine,k,0,1,1,1,0,1,,,,True".encode(), "'fine' is not a status"),
        (f"format,{CK}2,k,0,1,1,1,0,1,,,,True".encode(), "upgrade Gemmery"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(content, cause):
    with pytest.raises(InputError, match=f"^old.csv: .*{cause}"):
        parse_timings(content, "old.csv")


@pytest.mark.parametrize("text", ["a|b", "`a`` <b>x</b>", r"a\|b *c* [d](e) @f", "[red]a\n# b"])
def test_users_text_stays_text_in_markdown_and_the_terminal(made_up, capsys, text):
    before, after = ([made_up.row(text, 0, ms, device=f"{text}{ms}")] for ms in (1, 2))
    changes = describe(made_up.compare(before, after, against=text))
    tokens = MarkdownIt().enable("table").parse(render_markdown(changes, text))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {
        "text",
        "code_inline",
        "strong_open",
        "strong_close",
    }
    spans = [child.content for child in inline if child.type == "code_inline"]
    assert spans.count(" ".join(text.split())) == 4  # the title, against=, the kernel, the winner
    assert sum(token.type == "td_open" for token in tokens) == 6 + 7
    print_changes(changes)
    assert f"Against {text}:" in capsys.readouterr().out


def test_markdown_fits_a_comment_and_starts_with_the_worst(made_up):
    before, after = (
        [made_up.row(f"{'k' * 90}{k}", 0, ms * (1 + (ms - 1) * (k == 777))) for k in range(1000)]
        for ms in (1, 3)
    )
    markdown = render_markdown(describe(made_up.compare(before, after)), "t")
    shown = re.findall(r"\| slower \| `k+(\d+)`", markdown)
    assert (len(markdown) < 65_536, shown[0]) == (True, "777")
    assert f"...and {1000 - len(shown)} more" in markdown
