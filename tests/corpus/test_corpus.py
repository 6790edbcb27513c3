"""Every right kernel of the corpus ships, and no wrong one gives a user a wrong result."""

import csv
import platform
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from corpus import elementwise, indexing, integers, reductions
from corpus.calls import REFUSED, RIGHT, WRONG, outcome
from corpus.cases import Case
from support import Project, finish

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="some mistakes are x86-64's"),
]
RIGHT_CASES = [
    each
    for module in (elementwise, integers, reductions, indexing)
    for each in vars(module).values()
    if isinstance(each, Case)
]
PAIRS = [(right, wrong) for right in RIGHT_CASES for wrong in right.mistakes]
CASES = RIGHT_CASES + [wrong for _, wrong in PAIRS]
# Joined sweeps share a folder that is named for them all, so they are few and have short names.
SWEEPS = {case.name: str(index) for index, case in enumerate(CASES)}
MOST_JOINED = 60


@dataclass
class Built:
    libraries: dict[str, Path]  # each case's own
    rejections: dict[str, str]  # why each case that did not ship was rejected
    release: Path  # of all the other cases


def run_joined(project, cases, target):
    """Runs the cases' sweeps as one, and gives the run and its folder."""
    before = set(project.path("").glob("*/results.csv"))
    sweeps = ",".join(SWEEPS[case.name] for case in cases)
    arguments = (f"sweep={sweeps}", "isa=x86-64-v3", "release_name=corpus", "-j2", target)
    run = finish(project.start(*arguments))
    assert "Traceback" not in run.output, run.output
    made = set(project.path("").glob("*/results.csv")) - before
    assert len(made) == 1, run.output
    return run, made.pop().parent


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("corpus"))
    project.environment["OMP_NUM_THREADS"] = "1"
    for case in CASES:
        case.write(project.folder / f"configs/{SWEEPS[case.name]}.yaml")

    libraries, rejections = {}, {}
    for start in range(0, len(CASES), MOST_JOINED):
        _, folder = run_joined(project, CASES[start : start + MOST_JOINED], "bench")
        for row in csv.DictReader((folder / "results.csv").read_text().splitlines()):
            assert row["status"] in ("ok", "wrong", "crashed"), row
            libraries[row["operation"]] = project.path(f"kernels/{row['kernel']}.so")
            if row["status"] != "ok" or row["barred"]:
                rejections[row["operation"]] = f"{row['status']}: {row['detail']} {row['barred']}"
        shutil.rmtree(folder)
    assert len(libraries) == len(CASES)

    # The checks of `package` stop at the first kernel that fails them.
    while True:
        run, folder = run_joined(project, [c for c in CASES if c.name not in rejections], "package")
        if run.status == 0:
            return Built(libraries, rejections, folder / "release")
        blamed = [n for n, path in libraries.items() if f" {path.stem}" in run.stderr]
        assert blamed, run.output
        rejections |= dict.fromkeys(blamed, run.stderr)


def test_the_corpus_has_enough_kernels():
    assert len(RIGHT_CASES) >= 20
    assert len(PAIRS) >= 40


@pytest.mark.parametrize("case", RIGHT_CASES, ids=lambda case: case.name)
def test_a_right_kernel_ships(built, case):
    assert case.name not in built.rejections, built.rejections[case.name]
    assert outcome(built.release, case, {}) == RIGHT


@pytest.mark.parametrize(("right", "wrong"), PAIRS, ids=[wrong.name for _, wrong in PAIRS])
def test_a_wrong_kernel_is_caught(built, right, wrong):
    assert outcome(built.release, right, wrong.witness) == RIGHT
    assert outcome(built.libraries[wrong.name], wrong, wrong.witness) == WRONG
    if wrong.name not in built.rejections:
        assert outcome(built.release, wrong, {}) != REFUSED
        assert outcome(built.release, wrong, wrong.witness) == REFUSED, "it shipped"
