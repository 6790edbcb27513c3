"""Runs attention libraries on lengths that are off a tile, under compute-sanitizer."""

import sys

import numpy as np

import gemmery
from layer_sweeps import normal, wide

for path in sys.argv[1:]:
    library = gemmery.load(path)
    _, head, kind, *_ = library.kernels[0].split("_")
    is_cached = kind in ("cached", "paged")
    q, k = (
        normal((2, *shape, int(head[1:])), 0) for shape in ((3 if is_cached else 131, 4), (400, 2))
    )
    named = {"lengths": np.array([385, 17], np.int32)} if is_cached else {}
    if kind == "paged":
        k = k.reshape(50, 16, *k.shape[2:])
        named["page_table"] = np.arange(50, dtype=np.int32).reshape(2, 25)
    k = k if is_cached else k[:, :385].copy()
    for options in (None, "splits=3")[: 1 + is_cached]:
        causal = is_cached or kind == "causal"
        out = library.attention(q, k, np.ones_like(k), causal, options=options, **named)
        np.testing.assert_allclose(wide(out), 1, rtol=2**-6)
print(len(sys.argv) - 1, "libraries ran")
