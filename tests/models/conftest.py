import json

import pytest

import gemmery
from layer_sweeps import GATED, LINEAR
from support import Project


@pytest.fixture(scope="session")
def layers_release(tmp_path_factory):
    """The problems are those of the tests' blocks, which are 24 wide and 40 inside."""
    project = Project(tmp_path_factory.mktemp("models"))
    project.devices = "stand_ins:untried_device"
    layers = [
        {"M": m, "N": n, "K": k, "layout": "rcr", "variant": "linear", "bias": True, **fusion}
        for m, n, k, fusion in (
            (8, 40, 24, {}), (64, 40, 24, {}), (8, 24, 40, {}), (8, 40, 24, {"activation": "gelu"}),
        )
    ]  # fmt: skip
    layers.append(layers[0] | {"N": 72, "parts": "40+16+16"})
    others = [
        {"M": 8, "N": 40, "K": 24, "layout": "rcr", "variant": "gated", "activation": "silu"},
        {"M": 8, "N": 40, "K": 24, "layout": "rrr", "variant": "linear", "bias": True},
        {"M": 8, "N": 24, "K": 40, "layout": "rrr", "variant": "none"},
        {"M": 40, "N": 24, "K": 8, "layout": "crr", "variant": "none"},
    ]
    project.write_sweep(
        {"family": "cpu"},
        layout=["rcr", "rrr", "crr"],
        variant=[{}, LINEAR, GATED],
        problems=layers + others,
    )
    project.scons("package")
    release = project.path("s/release")
    # The times on this machine are replaced, so that the tests know who is to run what.
    manifest = json.loads((release / "manifest.json").read_text())
    for choice in manifest["choices"]:
        choice["speedup"] = 0.9 if choice["M"] == 64 else 1.1
    (release / "manifest.json").write_text(json.dumps(manifest))
    return release


@pytest.fixture
def library(layers_release):
    return gemmery.load(layers_release)
