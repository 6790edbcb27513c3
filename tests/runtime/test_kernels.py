"""The one description of a kernel, and the scalars that share a plan."""

import json
import platform
import tarfile

import numpy as np
import pytest

import gemmery
from gemmery.archs import arch_named
from gemmery.calls.kernels import read_kernels
from gemmery.codegen.headers import traits
from gemmery.families import Families
from gemmery.runtime.plans import Plan
from gemmery.sweep.expansion import expand
from gemmery.sweep.sweeps import read_sweep
from support import ROOT

SWEEPS = ("plain", "batches", "groups", "variants", "pointwise", "recorded", "packed", "heads")


def unpacked(commit, folder):
    if platform.machine() != "x86_64":
        pytest.skip("the stored releases are for x86-64")
    with tarfile.open(ROOT / f"tests/stored/{commit}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpacked("28eeb96", tmp_path_factory.mktemp("stored"))


@pytest.mark.parametrize(("commit", "kinds"), [("337f583", 3), ("28eeb96", 6)])
def test_old_traits_become_the_description_that_a_build_now_writes(commit, kinds, tmp_path):
    folder, arch = unpacked(commit, tmp_path), arch_named("cpu", "x86-64")
    paths = [path for path in folder.glob("configs/own/*.yaml") if path.stem in SWEEPS]
    sweeps = [read_sweep(path, arch, Families([ROOT / "kernels"]), {}) for path in paths]
    built = [kernel for sweep in sweeps for kernel in expand([sweep], arch).kernels.values()]
    new = read_kernels({kernel.name: json.loads(traits(kernel, arch)) for kernel in built})
    old = read_kernels(json.loads((folder / "release/manifest.json").read_text())["kernels"])
    shipped = [kernel for kernel in old if kernel.kind != "axpy"]
    assert len({kernel.kind for kernel in shipped}) == kinds
    for kernel in shipped:
        twin = next(each for each in new if each[1:3] == kernel[1:3] and each.dtype == kernel.dtype)
        assert (twin.kind, twin.variant) == (kernel.kind, kernel.variant)
        assert bool(kernel.tensors) >= (kernel.kind == "attention")


@pytest.mark.parametrize(
    "framework", ["numpy", pytest.param("torch", marks=pytest.mark.needs("torch"))]
)
def test_a_changed_scalar_needs_no_new_plan(stored, framework, monkeypatch):
    library, made, make = gemmery.load(stored / "release"), [], Plan.__init__
    monkeypatch.setattr(Plan, "__init__", lambda *given: made.append(make(*given)))
    x, y = (pytest.importorskip(framework).asarray(np.ones(8, np.float32)) for _ in range(2))
    for a, shift in ((1.0, 0), (-3.5, 7), (-3.5, 7), (2, -1), (1.0, 0)):
        y[:] = 0
        library.run("axpy", y, x, a=a, shift=shift)
        assert y.tolist() == [a + shift] * 8
    assert len(made) == 1
    for a, shift in ((5.0, 0.5), (5.0, 2**31), ("5", 0), ([5], 0)):
        with pytest.raises(gemmery.OperandError, match="scalar: "):
            library.run("axpy", y, x, a=a, shift=shift)
    library.run("axpy", y, x, a=1.0, shift=0)
    assert y.tolist() == [2] * 8


@pytest.mark.slow
@pytest.mark.needs("torch")
def test_compiled_calls_that_share_a_plan_keep_their_own_scalars(stored):
    import torch

    library, q = gemmery.load(stored / "release"), torch.randn(1, 5, 1, 64).bfloat16()

    def both(q):
        return [library.run("attention_h64_causal", q, q, q, scale=x)[0] for x in (0.01, 0.5)]

    expected = [library.attention(q, q, q, causal=True, scale=x) for x in (0.01, 0.5)]
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    assert not torch.equal(*expected)
    for call in (compiled, both, compiled):
        assert all(map(torch.equal, call(q), expected))
