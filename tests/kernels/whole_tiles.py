"""Runs tile kernels under compute-sanitizer, a persistent one with one block for all its tiles."""

import sys

import numpy as np

import gemmery
from support import integers, product

for path in sys.argv[1:]:
    library = gemmery.load(path)
    _, dtype, layout, _ = library.kernels[0].split("_", 3)
    m, n, k = (131, 77, 203) if "True_True_True" in library.kernels[0] else (128, 64, 320)
    a = np.asarray(integers((m, k), dtype), order="C" if layout[0] == "r" else "F")
    b = np.asarray(integers((k, n), dtype, 1), order="C" if layout[1] == "r" else "F")
    for options in ("blocks=1" if "True_64x" in library.kernels[0] else "", "split_k=2"):
        assert np.array_equal(library.gemm(a, b, options=options), product(a, b))
print(len(sys.argv) - 1, "libraries ran")
