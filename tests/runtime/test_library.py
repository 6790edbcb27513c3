import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemmery
from gemmery.runtime import loader, processor
from support import ROOT, integers, output_of, product


@pytest.fixture(scope="module")
def library(cpu_release):
    return gemmery.load(cpu_release.path("s+t/release"))


@pytest.fixture
def release(cpu_release, tmp_path):
    return shutil.copytree(cpu_release.path("s+t/release"), tmp_path / "release")


def test_activations_scalars_and_empty_dimensions(library):
    x, w, old = integers((2, 3, 103)), integers((9, 103), seed=1), integers((2, 3, 9))
    assert np.array_equal(library.gemm(x, w.T), product(x, w.T))
    assert np.array_equal(library.gemm(x[0, 0], w.T), product(x[0, 0], w.T))
    out = old.copy()
    assert library.gemm(x, w.T, out, alpha=2, beta=-1) is out
    assert np.array_equal(out, 2 * product(x, w.T) - old)
    assert library.gemm(x[:0], w.T).shape == (0, 3, 9)
    assert library.gemm(x, w[:0].T).shape == (2, 3, 0)
    assert np.array_equal(library.gemm(x[..., :0], w[:, :0].T), np.zeros((2, 3, 9)))


def test_a_dimension_of_one_matches_either_layout(library):
    x, column = integers((5, 7)), integers((7, 1))
    assert np.array_equal(library.gemm(x, column), product(x, column))
    assert np.array_equal(library.gemm(column.T, x.T), product(column.T, x.T))


def test_column_ranges_of_one_buffer_do_not_overlap(library):
    both, w = integers((6, 20)), integers((12, 8))
    library.gemm(both[:, :8], w.T, out=both[:, 8:])
    assert np.array_equal(both[:, 8:], product(both[:, :8], w.T))
    with pytest.raises(gemmery.OperandError, match="overlaps A"):
        library.gemm(both[:, 1:9], w.T, out=both[:, 8:])


A, W = integers((8, 8)), integers((8, 8), seed=1)


@pytest.mark.parametrize(
    ("arguments", "keywords", "words"),
    [
        ((A.astype(np.float32), W.T), {}, "dtype: a is float32"),
        ((A, W.T.astype(np.float16)), {}, "dtype: B is fp16"),
        ((A.astype(">f2"), W.T), {}, "dtype: a is byte-swapped"),
        (
            (A, W),
            {},
            "layout: A is bf16 and row-major, and B is row-major; "
            "this release has bf16 rcr, fp16 rrr",
        ),
        ((A, W[:, :7].T), {}, r"shape: a is \(8, 8\) and b is \(7, 8\)"),
        ((A, W.T, integers((8, 9))), {}, r"shape: out is \(8, 9\)"),
        ((A[::2, ::2], W[:4, :4].T), {}, "strides: A"),
        ((A[::-1], W.T), {}, "strides: A"),
        ((integers((4, 4, 8))[:, :3], W.T), {}, "leading dimensions of a"),
        ((A, W.T, integers((8, 8)).T), {}, "row-major C"),
        ((A, W.T, np.broadcast_to(A[0], (8, 8))), {}, "read-only: out"),
        ((A, W.T, A), {}, "overlaps A"),
        ((A, W.T, W), {}, "overlaps B"),
        ((A.tolist(), W.T), {}, "type: a is a list"),
        ((A, None), {}, "type: b"),
        ((A, W.T), {"beta": 1}, "no out was given"),
        ((A, W.T), {"alpha": "2"}, "alpha is a str"),
        ((A, W.T), {"kernel": "nope"}, "no kernel named 'nope'"),
        ((A, W.T), {"kernel": 3}, "kernel is a int"),
        ((A, W.T), {"options": "split_k=2"}, "no option 'split_k'"),
    ],
)
def test_a_bad_call_names_its_cause(library, arguments, keywords, words):
    with pytest.raises(gemmery.GemmeryError, match=words):
        library.gemm(*arguments, **keywords)


def test_threads_and_several_libraries_at_once(library, cpu_build):
    others = [gemmery.load(path) for path in cpu_build.libraries("gemm_*_rcr_*")]

    def work(seed):
        chosen, dtype = [(library, "bf16"), (others[0], "bf16"), (others[1], "fp16")][seed % 3]
        x, w = integers((90, 300), dtype, seed), integers((110, 300), dtype, seed + 1)
        return np.array_equal(chosen.gemm(x, w.T), product(x, w.T))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(60)))


def test_a_rebuilt_library_is_loaded_afresh(cpu_build, tmp_path):
    for built in cpu_build.libraries()[2:4]:
        shutil.copy(built, tmp_path / "k.so")
        assert gemmery.load(tmp_path / "k.so").kernels == (built.stem,)


def test_damage(release):
    library = release / "lib/libdemo.so"
    os.truncate(library, library.stat().st_size // 2)
    for path, words in (
        (release, "does not match the manifest"),
        (library, "is truncated"),
        (release / "manifest.json", "not a shared library"),
        (release / "lib", "is not a release"),
        (release / "nothing.so", "No such file"),
    ):
        with pytest.raises(gemmery.LoadError, match=words):
            gemmery.load(path)
    (release / "manifest.json").write_text("[")
    with pytest.raises(gemmery.LoadError, match=r"manifest\.json is damaged"):
        gemmery.load(release)


@pytest.mark.parametrize("key", ["format", "abi"])
def test_a_newer_release(release, key):
    manifest = json.loads((release / "manifest.json").read_text())
    (release / "manifest.json").write_text(json.dumps(manifest | {key: 9}))
    with pytest.raises(gemmery.LoadError, match=r"has version 9.*upgrade"):
        gemmery.load(release)


def test_a_processor_that_cannot_run_it(release, monkeypatch):
    monkeypatch.setattr(processor, "supported_instruction_sets", lambda: ["an older one"])
    monkeypatch.setattr(loader, "_by_checksum", {})
    with pytest.raises(gemmery.DeviceError, match="this processor stops at an older one"):
        gemmery.load(release)


def test_importing_is_light():
    program = "import sys, gemmery; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = output_of(sys.executable, "-c", program, cwd=ROOT / "python").split()
    assert "gemmery" in loaded
    assert not {"SCons", "jinja2", "matplotlib", "torch", "yaml", "rich", "cuda"} & set(loaded)
