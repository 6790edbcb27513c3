"""The manual's links, its tutorial, and its lists of keys and columns."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from gemmery.operations.gemm.operation import GEMM
from gemmery.results.files import BEST_COLUMNS, RESULT_COLUMNS
from gemmery.sweep import sweeps
from gemmery.sweep.existing import arguments, block
from gemmery.sweep.records import RecordReader
from shown_output import assert_shows
from support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SOURCES = ("python", "site_scons", "kernels", "configs", "examples", "benchmarks", ".ci")


@functools.cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    parsed = tokens(page)
    headings = (parsed[i + 1].content for i, t in enumerate(parsed) if t.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    targets = (child.attrs.get("href") or child.attrs.get("src") for child in inline)
    return [target for target in targets if target and "://" not in target]


def resolves(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def section(page, heading):
    text = (ROOT / "docs" / page).read_text()
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", text, re.MULTILINE | re.DOTALL)[1]


def test_every_link_and_anchor_resolves():
    assert not [(p.name, link) for p in PAGES for link in links(p) if not resolves(link, p)]


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) <= linked


def test_pages_that_source_files_and_messages_name_exist():
    files = (f for folder in SOURCES for f in (ROOT / folder).rglob("*") if f.is_file())
    named = {
        (str(file), link)
        for file in files
        if "__pycache__" not in file.parts
        for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text(errors="replace"))
    }
    assert named
    assert not [each for each in named if not resolves(each[1], ROOT / "README.md")]


def argument_keys():
    of_tensors = (key for keys in arguments._KEYS_BY_ROLE.values() for key in keys)
    return {"name", "role", "value", "others", "text", *of_tensors}


def problem_keys():
    """`groups` and `B` are read apart from the other keys."""
    return {*RecordReader(GEMM.signature)._known, "groups", "B"}


@pytest.mark.parametrize(
    ("heading", "keys"),
    [
        ("Top-level keys", sweeps._KEYS),
        ("The kernel block", block._KEYS),
        ("Arguments", argument_keys()),
        ("Problems", problem_keys()),
    ],
)
def test_the_reference_lists_exactly_the_keys_that_are_read(heading, keys):
    terms = re.findall(r"^- (`.*?`):", section("sweep-file.md", heading), re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(terms))) == set(keys)


def test_every_column_is_explained():
    explained = re.findall(r"`(\w+)`", section("measuring.md", "Columns"))
    assert {*RESULT_COLUMNS, *BEST_COLUMNS} <= set(explained)


@pytest.mark.slow
def test_the_tutorial_runs_as_written(tmp_path):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT / 'python'}{os.pathsep}{ROOT / 'tests'}",
        "GEMMERY_LOCKS": str(tmp_path / "locks"),
        "GEMMERY_DEVICES": "stand_ins:quick_device",
    }
    folder, prose, statuses = tmp_path, "", []

    def run(command):
        result = subprocess.run(
            command, shell=True, cwd=folder, env=environment, text=True, check=False,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip
        statuses.append(result.returncode)
        return result.stdout

    for token in tokens(ROOT / "docs/tutorial.md"):
        if token.type == "inline":
            prose = token.content
        elif token.info == "sh":
            folder = Path(run(f"set -e\n{token.content}pwd").splitlines()[-1])
        elif token.info == "console":
            for step in re.split(r"^\$ ", token.content, flags=re.MULTILINE)[1:]:
                command, _, shown = step.partition("\n")
                assert_shows(shown, run(command))
        elif token.type == "fence":
            (folder / re.search(r" as `(\S+)`", prose)[1]).write_text(token.content)
    assert statuses == [0, 2, 0, 0, 0, 0]  # Only the sweep of the faulty kernel fails.


def test_the_example_sweep_lists_what_the_page_shows(project):
    fences = (token.content for token in tokens(ROOT / "docs/sweeps.md") if token.type == "fence")
    (project.folder / "small.yaml").write_text(next(fences))
    command, _, shown = next(fences).partition("\n")
    assert_shows(shown, project.scons(*command.split()[2:]).output)
