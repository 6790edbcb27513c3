"""The layers on each kind of Hopper tile. All the kernels are tried at once, a process to each."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemmery
from gemmery.runtime.dtypes import numpy_type
from gemmery.toolchains.trailer import read_intact
from layer_sweeps import (
    ACTIVATIONS,
    HOPPER_LAYERS,
    assert_rounded_once,
    library_of,
    normal,
    wide,
    write_layer_sweeps,
)
from support import ROOT, Project

pytestmark = pytest.mark.gpu
MOST_SECONDS = 30 * max(16 // len(os.sched_getaffinity(0)), 1)


class Built:
    def __init__(self, folder):
        self.project = project = Project(folder, "sm_90a")
        project.scons(f"sweep={write_layer_sweeps(project)}", "kernels", "-j16")
        self.paths = {name: library_of(project, name) for name in HOPPER_LAYERS}
        with ThreadPoolExecutor(len(HOPPER_LAYERS) + 1) as pool:
            baselines = pool.submit(self._output, "layer_baselines.py")
            self.logs = dict(zip(HOPPER_LAYERS, pool.map(self._check, HOPPER_LAYERS), strict=True))
            self.logs["baselines"] = baselines.result()

    def _check(self, name):
        return self._output("layer_checks.py", self.paths[name], json.dumps(HOPPER_LAYERS[name][0]))

    def _output(self, program, *arguments):
        command = ["timeout", "-s", "KILL", str(MOST_SECONDS), sys.executable]
        command += [ROOT / "tests/kernels" / program, "sm_90a", self.project.path("verifier.so")]
        return subprocess.run(
            [*command, *arguments],
            env=self.project.variables() | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        ).stdout

    def load(self, name):
        """A kernel that hung or crashed would take this process with it."""
        assert "the edge cases" in self.logs[name], f"{name} did not get through its own checks"
        return gemmery.load(self.paths[name])


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return Built(tmp_path_factory.mktemp("layers"))


@pytest.mark.parametrize("name", [*HOPPER_LAYERS, "baselines"])
def test_right_on_every_trial(built, name):
    log = built.logs[name]
    if "WRONG" in log or not log.endswith("finished\n"):
        pytest.fail(f"{name}:\n{log}", pytrace=False)


def test_no_kernel_has_its_wgmmas_serialised(built):
    notes = {name: read_intact(path).resources.compiler_note for name, path in built.paths.items()}
    assert not any(notes.values()), notes


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_tile_gives_a_row_the_same_bits_at_every_m(built, activation):
    x, weight, up = (
        normal((300, 1024), 1),
        normal((264, 1024), 2, 0.06),
        normal((264, 1024), 3, 0.06),
    )
    bias, residual = normal(264, 4), normal((300, 264), 5)
    calls = {
        "linear": lambda lib, m: lib.linear(x[:m], weight, bias, activation, residual[:m]),
        "gated": lambda lib, m: lib.gated_linear(
            x[:m], np.concatenate([weight, up]), None, activation
        ),
    }
    sums, activate = wide(x) @ wide(weight).T, ACTIVATIONS[activation]
    expected = {
        "linear": activate(sums + wide(bias)) + wide(residual),
        "gated": activate(sums) * (wide(x) @ wide(up).T),
    }
    differing = {}
    for layer, call in calls.items():
        first, *_ = names = [
            name for name, kind in HOPPER_LAYERS.items() if layer in name and kind[1] == "bf16"
        ]
        whole = call(built.load(first), 300)
        assert_rounded_once(whole, expected[layer], of_sums=1e-3)
        for name in names:
            for m in (1, 17, 300):
                differing[name, m] = int((call(built.load(name), m) != whole[:m]).sum())
    assert not any(differing.values()), differing


@pytest.mark.parametrize("name", ["fp8_by_line", "fp8_swapped", "fp8_by_block"])
def test_fp8_takes_the_scales_as_a_checkpoint_has_them(built, name):
    random = np.random.default_rng(0)
    x, weight = (
        random.integers(-2, 3, s).astype(numpy_type("e4m3")) for s in ((2, 9, 256), (384, 256))
    )
    shapes = ((2, 9, 2), (3, 2)) if "block" in name else ((2, 9, 1), (384, 1))
    scale_x, scale_weight = (2 ** random.integers(-2, 1, s).astype(np.float32) for s in shapes)
    bias = normal(384, 1, dtype="fp16" if "block" in name else "bf16")
    found = built.load(name).linear(
        x, weight, bias, "relu", scale_x=scale_x, scale_weight=scale_weight
    )
    scaled_x = wide(x) * np.repeat(scale_x, 256 // shapes[0][-1], axis=-1)
    scaled_weight = wide(weight) * np.kron(
        scale_weight, np.ones((384 // shapes[1][0], 256 // shapes[1][1]))
    )
    assert_rounded_once(found, np.maximum(scaled_x @ scaled_weight.T + wide(bias), 0))
