"""A wheel carries the parts of Gemmery that its release needs, under names that last."""

import io
import json
import platform
import sys
import tarfile
import zipfile

import pytest

from gemmery.archs import arch_named
from gemmery.release.archives import make_wheel
from gemmery.release.identity import Identity
from gemmery.release.manylinux import wheel_platform
from support import ROOT, output_of

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the release is for x86-64")


@pytest.fixture
def install(tmp_path):
    """Installs a wheel of a stored release, whose manifest lists only the operations asked for."""
    with tarfile.open(ROOT / "tests/stored/28eeb96.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    release = tmp_path / "release"
    paths = filter(lambda path: path.is_file(), release.rglob("*"))
    files = {str(path.relative_to(release)): path.read_bytes() for path in paths}

    def install(name, prefix=""):
        manifest = json.loads(files["manifest.json"])
        if prefix:
            kernels = manifest["kernels"].items()
            manifest["kernels"] = {k: x for k, x in kernels if x["operation"].startswith(prefix)}
        content = {
            "LICENSE": b"",
            "NOTICE": b"",
            **files,
            "manifest.json": json.dumps(manifest).encode(),
        }
        identity = Identity.of(name, "1.0", arch_named("cpu", "x86-64"))
        tags = wheel_platform(files[manifest["library"]], "g++")
        zipfile.ZipFile(io.BytesIO(make_wheel(identity, content, tags))).extractall(tmp_path)
        return {path.name for path in (tmp_path / name / "_gemmery").iterdir() if path.is_dir()}

    return install


def python(folder, program):
    return output_of(sys.executable, "-c", program, cwd=folder)


def test_a_wheel_has_only_what_its_kernels_need(install, tmp_path):
    core = {"runtime", "calls", "pytorch"}
    assert install("own", "axpy") == core
    assert install("dense", "gemm") == {*core, "models"}
    assert install("packed", "quantized") == {*core, "models", "quantization"}
    program = """
import sys, numpy, own, dense, packed
x = numpy.ones((2, 128), "float32")
assert own.run("axpy", x[0].copy(), x[0])[0] == 4.5
assert not [name for name in sys.modules if name.startswith("gemmery")]
assert not [name for name in sys.modules if name.endswith((".models", ".quantization", ".pytorch"))]
assert packed.pack_weight(x, "int8").shape == (2, 128)
for wheel, call in ((own, lambda: own.accelerate(None)), (dense, lambda: dense.pack_weight(x))):
    try:
        call()
    except wheel.UnsupportedError as error:
        print(error)
"""
    first, second = python(tmp_path, program).splitlines()
    assert "no kernels for a model's layers" in first
    assert "no kernels for quantised weights" in second


@pytest.mark.slow
@pytest.mark.needs("torch")
def test_models_that_an_older_wheel_saved_open_with_a_new_one(install, tmp_path):
    """The stored files get the names that a wheel called `samples` would have written."""
    install("samples")
    install("dense", "gemm")
    for name in ("accelerated.pt", "packed.pt", "weight.pt", "packed.pt2"):
        with zipfile.ZipFile(path := tmp_path / "models" / name) as archive:
            members = {each: archive.read(each) for each in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for each, data in members.items():
                data = data.replace(b"cgemmery.runtime", b"csamples._runtime")
                archive.writestr(each, data.replace(b"gemmery_runtime", b"samples__runtime"))
    program = """
import sys, torch
expected = torch.load("models/expected.pt")
weight = torch.load("models/weight.pt", weights_only=False)
import samples, dense
with torch.serialization.safe_globals([samples.PackedWeight]):
    assert torch.equal(torch.load("models/weight.pt").array, weight.array)
models = {n: torch.load(f"models/{n}.pt", weights_only=False) for n in ("accelerated", "packed")}
for name, model in [*models.items(), ("packed", torch.export.load("models/packed.pt2").module())]:
    found = model(expected["x"])
    torch.testing.assert_close(found, expected["outputs"][name], rtol=0.02, atol=0.02)
layer = torch.nn.Linear(128, 128).bfloat16()
assert dense.accelerate(layer, everywhere=True).accelerated
assert layer(torch.ones(128).bfloat16()).any()
print("gemmery" in sys.modules)
"""
    assert python(tmp_path, program) == "False\n"
