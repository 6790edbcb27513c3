"""Runs libraries on partial tiles, under compute-sanitizer.

Host operands get device allocations of their exact size, so a stray access cannot hide.
"""

import sys

import numpy as np

import gemmery
from support import integers, product

OPTIONS = ("pdl=1", "split_k=2", "split_k=2 reduction=atomic", "split_k=2 reduction=stream_k")

for path in sys.argv[1:]:
    library = gemmery.load(path)
    _, dtype, layout, _ = library.kernels[0].split("_", 3)
    for m, n, k in ((136, 264, 200), (131, 77, 203)):
        a = np.asarray(integers((m, k), dtype), order="C" if layout[0] == "r" else "F")
        b = np.asarray(integers((k, n), dtype, 1), order="C" if layout[1] == "r" else "F")
        for options in (*OPTIONS, *["split_k=2 reduction=cluster"] * ("c1x1" in path)):
            out = library.gemm(a, b, np.zeros((m, n), a.dtype), beta=1, options=options)
            assert np.array_equal(out, product(a, b))
print(len(sys.argv) - 1, "libraries ran")
