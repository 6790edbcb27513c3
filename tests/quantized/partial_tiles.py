"""Runs libraries for int4 in groups of 32 on partial tiles, under compute-sanitizer."""

import sys

import numpy as np

import gemmery
from checkpoint_layouts import gptq, random_layer
from layer_sweeps import normal, wide

OPTIONS = ("pdl=1", *(f"split_k=2 reduction={way}" for way in ("two_stage", "stream_k", "cluster")))

for path in sys.argv[1:]:
    library = gemmery.load(path)
    is_gemv = "gemv" in library.kernels[0]
    for m, n, k in ((3, 72, 160), (8, 72, 4384) if is_gemv else (131, 328, 288)):
        *parts, weight = random_layer(n, k, 32)
        x, packed = normal((m, k), 0), library.pack_weight(gptq(*parts), "gptq")
        sums, bias = wide(x) @ weight.T, normal((n,), 1)
        for options in OPTIONS[:1] if is_gemv else OPTIONS:
            if "gated" in library.kernels[0]:
                found = library.gated_linear(x, packed, packed, None, options=options)
                expected = sums * sums
            else:
                found, expected = (
                    library.linear(x, packed, bias, options=options),
                    sums + wide(bias),
                )
            assert np.abs(wide(found) - expected).max() < 2**-6 * np.abs(expected).max()
print(len(sys.argv) - 1, "libraries ran")
