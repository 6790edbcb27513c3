"""A sweep of y = 2 x, whose source and arguments each test chooses."""

import json

import numpy as np

import gemmery
from workbench import Workbench

X, Y = {"name": "x", "shape": ["n"]}, {"name": "y", "shape": ["n"], "role": "out"}
LOOP = "for (int i = 0; i < n; ++i) y[i] = 2 * x[i];"
ARCH_OF = {"c": "cpu", "cpp": "cpu", "cu": "sm_90a", "hip": "gfx942"}


def write_sweep(folder, language, source, arguments=(X, Y, "n"), kernel=(), **keys):
    (folder / f"k.{language}").write_text(source)
    (folder / "k.py").write_text("def reference(x):\n    return 2 * x\n")
    block = {"source": f"k.{language}", "entry": "scale", "reference": "k.py"}
    block |= {"arguments": list(arguments), **dict(kernel)}
    (folder / "s.json").write_text(json.dumps({"kernel": block, "problems": [{"n": 256}], **keys}))


class Scaling(Workbench):
    def __init__(self, folder, language, *description, **keys):
        super().__init__(folder, ARCH_OF[language])
        write_sweep(folder, language, *description, **keys)

    def build(self, **variables):
        outcome = super().build(**variables)
        self.steps.check_parameters()
        return outcome

    def library(self):
        assert self.build() == "compiled"
        return gemmery.load(self.paths[0])

    def views(self):
        return self.steps.libraries.views(self.steps.selection.kernels[0])


def ones(count=8):
    return np.ones(count, np.float32)
