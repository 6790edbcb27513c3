"""`gemmery merge`, and the choice of a library by the operands' device."""

import json
import shutil
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

import gemmery
from gemmery.commands import merge as command
from gemmery.errors import InputError
from gemmery.runtime.merged import MergedRelease, Part
from gemmery.runtime.processor import supported_instruction_sets
from gemmery.runtime.release import Origin
from support import ROOT, Project, faulty, integers, output_of, product
from wheels import assert_auditwheel_agrees

BEST = supported_instruction_sets()[-1]
needs_two_isas = pytest.mark.skipif(not BEST.startswith("x86-64-"), reason="needs AVX2")
USE_WHEEL = """
import sys, ml_dtypes, numpy as np, demo
a = np.ones((8, 32), ml_dtypes.bfloat16)
assert (demo.gemm(a, a.T) == 32).all() and "gemmery" not in sys.modules
print(*demo.parts)
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory, cpu_release):
    """The shared release, for this processor, and one for the oldest with another kernel."""
    project = Project(tmp_path_factory.mktemp("oldest"))
    project.write_sweep(faulty(), release_name="demo", release_version="1.2")
    project.scons("isa=x86-64", "package")
    return project.path("s/release"), cpu_release.path("s+t/release")


def merge(sources, output, name="", version=""):
    command.main(sources, output, name, version)
    return {path.name: path.read_bytes() for path in (output / "dist").iterdir()}


@needs_two_isas
def test_the_best_instruction_set_runs_from_the_folder_and_the_wheel(built, tmp_path):
    output_of(
        sys.executable, "-m", "gemmery", "merge", *built, "--output", tmp_path, cwd=ROOT / "python"
    )
    library, a, b = gemmery.load(tmp_path / "release"), integers((9, 32)), integers((7, 32)).T
    assert np.array_equal(library.gemm(a, b), product(a, b))
    assert "_cpu_" in library.select(a, b).kernel
    assert "_faulty_" in library.parts["x86-64"].select(a, b).kernel
    assert library.arch == f"{BEST}+x86-64"
    for release, target in zip(built, ("x86-64", BEST), strict=True):
        output_of("diff", "-r", release, tmp_path / "release" / target)

    [wheel] = tmp_path.glob("dist/*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    assert output_of(sys.executable, "-c", USE_WHEEL, cwd=tmp_path / "site").split() == [
        BEST,
        "x86-64",
    ]


@needs_two_isas
def test_archives_wheels_and_merged_releases_give_the_same_bytes(built, tmp_path):
    first = merge(built, tmp_path / "a")
    packed = [next(built[1].parent.glob("dist/*.whl")), next(built[0].parent.glob("dist/*.gz"))]
    assert merge(packed, tmp_path / "b") == first
    assert merge([tmp_path / "a"], tmp_path / "a") == first
    renamed = merge(built, tmp_path / "a", "other", "2")
    assert sorted(name[:7] for name in renamed) == ["demo-1."] * 2 + ["other-2"] * 2


@needs_two_isas
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"name": "another"}, "is another; pass --name"),
        ({"version": "3"}, "is 3; pass --version"),
        ({"isa": "armv8-a"}, "its library is not for armv8-a"),
        ({"format": 9}, "upgrade"),
        ({"checksums": {"../x": ""}}, "outside the release"),
        ({"checksums": {"LICENSE": "0"}}, "LICENSE is damaged"),
        ({"checksums": {"gone": "0"}}, "not a whole release"),
        ({"kernels": None}, "manifest.json is damaged"),
    ],
)
def test_clashes_and_damage_are_refused_by_name(built, tmp_path, change, words):
    manifest = shutil.copytree(built[0], tmp_path / "odd") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(InputError, match=words) as refusal:
        merge([built[1], tmp_path / "odd"], tmp_path / "out")
    assert str(tmp_path / "odd") in str(refusal.value)
    assert not (tmp_path / "out").exists()


@needs_two_isas
def test_twins_are_refused_and_nothing_else_is_replaced(built, tmp_path):
    with pytest.raises(InputError, match="are both for x86-64;"):
        merge([built[0], built[0]], tmp_path)
    with pytest.raises(InputError, match="no merge made it"):
        merge(built, built[0].parent)
    merge(built, tmp_path)
    (tmp_path / "release/x86-64/lib/libdemo.so").write_bytes(b"")
    with pytest.raises(gemmery.LoadError, match=r"x86-64/lib/libdemo.so is damaged"):
        gemmery.load(tmp_path)


def test_each_gpu_gets_the_best_library_that_loaded():
    hopper, ampere = (SimpleNamespace(name=name) for name in ("hopper", "ampere"))
    library = MergedRelease(
        [
            Part("sm_120", range(120, 1000), (), None, "driver: too old"),
            Part("sm_90a", range(90, 91), (), hopper),
            Part("sm_80", range(80, 1000), (), ampere),
            Part("gfx942", ("gfx942",), (), None, "library: no libamdhip64"),
        ],
        Origin(),
    )
    assert [library._best(gpu) for gpu in (86, 90, 120)] == [ampere, hopper, ampere]
    for device, words in ((75, "on sm_75"), ("cpu", "on cpu"), ("gfx942", "no libamdhip64")):
        with pytest.raises(gemmery.DeviceError, match=words):
            library._best(device)


@pytest.mark.exhaustive
@needs_two_isas
@pytest.mark.needs("torch", "auditwheel")
def test_torch_compiles_it_whole_and_auditwheel_agrees(built, tmp_path):
    import torch

    merge(built, tmp_path)
    library, a = gemmery.load(tmp_path), torch.ones(8, 32, dtype=torch.bfloat16)
    compiled = torch.compile(lambda x: library.gemm(x, x.T), fullgraph=True, backend="aot_eager")
    assert (compiled(a) == 32).all()
    assert (library.gemm(a, a.T) == 32).all()
    assert_auditwheel_agrees(next(tmp_path.glob("dist/*.whl")))


@pytest.mark.gpu
def test_one_library_serves_the_cpu_and_the_gpu(cpu_release, hopper_release, tmp_path):
    import torch

    merge([cpu_release.path("s+t/release"), hopper_release], tmp_path, "both", "1")
    library, a = gemmery.load(tmp_path), torch.ones(64, 64, dtype=torch.bfloat16)
    compiled = torch.compile(lambda x: library.gemm(x, x.T), fullgraph=True, backend="aot_eager")
    for x, family in ((a, "_cpu_"), (a.cuda(), "_hopper_")):
        assert family in library.select(x, x.T).kernel
        assert (library.gemm(x, x.T) == 64).all()
        assert (compiled(x) == 64).all()

    merge([hopper_release], tmp_path)
    x = integers((64, 64))
    assert np.array_equal(gemmery.load(tmp_path).gemm(x, x.T), product(x, x.T))
