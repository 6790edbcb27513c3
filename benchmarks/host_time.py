"""The host's time for one eager call on PyTorch tensors with out=, beside torch.mm."""

import statistics
import sys
import time
from collections.abc import Callable

import torch

import gemmery

CALLS = 200  # few enough that the GPU's queue never fills and blocks the host


def microseconds(multiply: Callable[..., object], a: object, b: object, out: object) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(CALLS):
        multiply(a, b, out=out)
    return (time.perf_counter() - began) / CALLS * 1e6


def main(release: str) -> None:
    library = gemmery.load(release)
    for m, n, k in ((1024, 1024, 1024), (16, 4096, 4096), (256, 256, 65536), (4096, 4096, 4096)):
        x, w, out = (
            torch.randn(shape, device="cuda").bfloat16() for shape in ((m, k), (n, k), (m, n))
        )
        rounds = [
            [microseconds(f, x, w.T, out) for f in (library.gemm, torch.mm)] for _ in range(9)
        ]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        workspace = library.select(x, w.T).workspace_bytes
        print(
            f"{m}x{n}x{k} (workspace {workspace} bytes): {ours:.1f} us, "
            f"torch.mm {theirs:.1f} us: {ours / theirs:.2f}x"
        )


if __name__ == "__main__":
    main(sys.argv[1])
