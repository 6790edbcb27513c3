"""A declared operation, from its sweep to its release."""

import ctypes
import json
import re

import numpy as np
import pytest

import gemmery
from gemmery.authoring import declare_operation
from gemmery.bench.method import Candidate
from gemmery.plugins import load_module
from gemmery.runtime.dtypes import numpy_type
from support import ROOT, Project, output_of
from trial_projects import EITHER_ARCH, first_failure, project_with, supervisor_for

GATHER = load_module(ROOT / "tests/gather/family.py")[0]
OPERATION = GATHER.FAMILY.operation
CASE = OPERATION.signature.case("fp64", "r", 5, 9, 3, 8)


@pytest.fixture(scope="module", params=EITHER_ARCH)
def built(request, tmp_path_factory):
    project = project_with("gather", tmp_path_factory.mktemp("gather"), request.param)
    (project.folder / "sizes.csv").write_text("Width;batch;heads;entries;name\n8;5;3;9;small\n")
    sweep = {"dtype": ["fp64", "fp16"], "spaces": {"family": "gather"}, "problems": "../sizes.csv"}
    (project.folder / "configs/s.json").write_text(json.dumps(sweep))
    project.scons("package", "release_name=own")
    [project.library] = project.libraries("gather_fp64_*")
    project.release = gemmery.load(project.path("s/release"))
    with supervisor_for(project) as project.supervisor:
        yield project


def operands(batch=4, entries=7, heads=2, width=6):
    random = np.random.default_rng(0)
    return [
        random.normal(size=(entries, heads, width)),
        random.integers(entries, size=(batch, 2), dtype=np.int32),
        random.integers(-9, 9, width, dtype=np.int8),
        random.normal(size=(batch, 2, heads, width)),
    ]


def test_the_sizes_are_the_columns(built):
    for row in (*built.rows(), *built.rows("s/best.csv")):
        assert (row["sizes"], row["name"], row["M"]) == ("5x9x3x8", "small", "")
        assert [row[size] for size in OPERATION.signature.sizes] == ["5", "9", "3", "8"]
    best = built.rows("s/best.csv")[0]
    assert best["flops"] == "480"
    assert best["baseline"].startswith("NumPy") == (built.arch == "cpu")
    run = built.scons("problems=5x9x3x7", succeeds=False)
    assert "5x9x3x7: gather needs width % 2 == 0" in run.stderr


def test_a_release_takes_new_sizes_strides_and_scalars_and_allocates_the_outputs(built):
    table, picks, levels, total = operands()
    around = np.zeros((4, 3, 4, 9))
    (view := around[:, 1:, ::2, 1:7])[...] = total
    found = built.release.run("gather", table, picks, levels, view, scale=0.5, shift=2**40)
    expected = GATHER.by_numpy(table, picks, levels, total, 0.5, 2**40)
    assert found[0] is view
    assert all(np.array_equal(*pair) for pair in zip(found, expected, strict=True))
    assert np.count_nonzero(around) == total.size
    assert built.release.run("gather", *operands(batch=0, width=0))[0].size == 0


@pytest.mark.exhaustive
@pytest.mark.needs("torch")
def test_pytorch_compiles_a_call_that_both_writes_and_allocates(built):
    import torch

    def gather(*tensors):
        return built.release.run("gather", *tensors, scale=0.5, shift=3)

    compiled = torch.compile(gather, fullgraph=True, backend="aot_eager")
    for batch in (4, 6, 9):
        arrays = operands(batch)
        tensors = [torch.tensor(a, device="cpu" if built.arch == "cpu" else "cuda") for a in arrays]
        found, expected = compiled(*tensors), gather(*arrays)
        assert all(map(np.array_equal, (t.cpu() for t in found), expected))
        assert np.array_equal(tensors[3].cpu(), expected[0])


@pytest.mark.parametrize(
    ("change", "scalars", "words"),
    [
        (lambda t: t[:3], {}, "operands: gather also needs total"),
        (
            lambda t: [*t[:3], t[3][:3]],
            {},
            "shape: axis 0 of total has the extent 3, and must have 4",
        ),
        (lambda t: [*t[:3], t[3][0]], {}, "rank: total has rank 3, not 4"),
        (lambda t: [t[0].astype("f4"), *t[1:]], {}, "dtype: the tensors are fp32, int32"),
        (lambda t: [t[0][..., ::-1], *t[1:]], {}, "strides: axis 2 of table has the stride -1"),
        (lambda t: [t[3][:, 0], *t[1:]], {}, "overlap: the output total overlaps table"),
        (lambda t: [*t, t[2][:3]], {}, "overlap: the output codes overlaps levels"),
        (lambda t: operands(width=5), {}, "shape: the sizes must have width % 2 == 0"),
        (lambda t: t, {"shift": 0.5}, "scalar: shift is 0.5, and must be int64"),
        (lambda t: t, {"scael": 1}, "scalar: gather has no scael"),
    ],
)
def test_the_declaration_checks_each_call(built, change, scalars, words):
    with pytest.raises(gemmery.GemmeryError, match=re.escape(words)):
        built.release.run("gather", *change(operands()), **scalars)


def test_the_release_has_a_c_header_with_the_struct(built, tmp_path):
    source = tmp_path / "layout.c"
    source.write_text(
        '#include <stddef.h>\n#include "gemmery_gather.h"\n'
        "int place(void) { return offsetof(gemmery_gather_args, shift); }\n"
    )
    include = built.path("s/release/include")
    output_of(
        "gcc",
        "-std=c99",
        "-Wall",
        "-Werror",
        "-pedantic",
        "-shared",
        f"-I{include}",
        source,
        "-o",
        tmp_path / "l.so",
    )
    assert ctypes.CDLL(tmp_path / "l.so").place() == 16


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("ignores_a_stride", "leading dimensions padded"),
        ("ignores_the_shift", "shift=1.15292e+18"),
        ("counts_in_32_bits", "elements of places differ in the exact check"),
        ("overwrites_the_total", "elements of total"),
        ("skips_the_codes", "elements of codes differ in the exact check"),
        ("rounds_to_fp32", "elements of total are out of tolerance"),
    ],
)
def test_a_fault_in_any_output_is_caught(built, fault, words):
    _, result = first_failure(built.supervisor, OPERATION, CASE, built.library, fault)
    assert result.status == "wrong"
    assert words in result.detail


@pytest.mark.needs("torch")
def test_pytorch_as_the_reference_and_the_baseline(built):
    operation = declare_operation(**GATHER.DECLARATION | GATHER.BY_PYTORCH)
    with supervisor_for(built) as supervisor:
        assert first_failure(supervisor, operation, CASE, built.library, "none") is None
        _, result = first_failure(supervisor, operation, CASE, built.library, "rounds_to_fp32")
        assert result.status == "wrong"
        times = supervisor.final_round([Candidate(built.library)], with_baseline=True)
    assert [time.latency_ms > 0 for time in times] == [True, True]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"reference": lambda table: 1 / 0}, r"in <lambda>, line \d+: ZeroDivisionError"),
        (
            {"reference": lambda total: total},
            r"returns 1 values, for \['total', 'codes', 'places'\]",
        ),
        ({"reference": lambda total: (total,) * 3}, r"gives codes as \(5, 2, 3, 8\), not \(4,\)"),
        ({"flops": lambda width: width / 0}, "ZeroDivisionError"),
        ({"tolerance": lambda dtype: 0.1}, "its tolerance for total is 0.1"),
        ({"hard_inputs": [lambda table: table]}, "must return a dict"),
    ],
)
def test_an_operations_own_mistake_is_not_the_kernels(built, change, words):
    operation = declare_operation(**GATHER.DECLARATION | change)
    with (
        supervisor_for(built) as supervisor,
        pytest.raises(gemmery.GemmeryError, match=f"the operation gather, on .*{words}"),
    ):
        first_failure(supervisor, operation, CASE, built.library, "none")


@pytest.mark.needs("torch")
@pytest.mark.parametrize("arch", EITHER_ARCH)
@pytest.mark.exhaustive
def test_the_rms_norm_example_races_pytorch(tmp_path, arch):
    project = Project(tmp_path, arch)
    project.gemmery("new", "norm", "--like", "rms_norm")
    project.scons("sweep=norm", "only=*w64", "problems=8x96", "report", "package")
    [best] = project.rows("norm/best.csv")
    assert (best["baseline"][:7], float(best["speedup"]) > 0) == ("PyTorch", True)
    assert best["baseline"] in project.path("norm/report.html").read_text()

    x, residual, weight = (np.full(n, 1.5, numpy_type("bf16")) for n in ((3, 50), (3, 50), 50))
    library = gemmery.load(project.path("norm/release"))
    y, summed = library.run("norm", x, residual, weight, epsilon=7)
    assert (set(y.flat), set(summed.flat)) == ({1.125}, {3})
