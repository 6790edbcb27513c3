"""The host's time for one eager call on a GPU, beside PyTorch's.

Its argument is a release of sweep=linear, or of sweep=benchmarks/layer_norm.yaml.
"""

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F

import gemmery

CALLS = 200  # few enough that the GPU's queue never fills and blocks the host
Call = Callable[[], object]


def microseconds(call: Call) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - began) / CALLS * 1e6


def race(name: str, *calls: Call) -> None:
    rounds = [[microseconds(call) for call in calls] for _ in range(9)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name}: {ours:.1f} us, and PyTorch {theirs:.1f} us: {ours / theirs:.2f}x")


def race_layer_norm(library: gemmery.Library, operator: Callable[..., object]) -> None:
    """Time a user's kernel on a tiny problem. Each call allocates three outputs, like PyTorch."""
    x, w, b = (torch.randn(shape, device="cuda") for shape in ((4, 64), (64,), (64,)))
    calls: dict[str, Call] = {
        "in order": lambda: library.run("layer_norm", x, w, b),
        "with a scalar": lambda: library.run("layer_norm", x, w, b, eps=1e-6),
        "by name": lambda: library.run("layer_norm", x=x, weight=w, bias=b, eps=1e-6),
        "through torch.ops": lambda: operator(x, w, b, 1e-6),
    }
    for name, call in calls.items():
        race(f"layer norm, {name}", call, lambda: F.layer_norm(x, (64,), w, b, 1e-6))


def main(release: str) -> None:
    library = gemmery.load(release)
    if library.kernels[0].startswith("layer_norm"):
        name = json.loads(Path(release, "manifest.json").read_text())["name"]
        race_layer_norm(library, getattr(torch.ops, name).layer_norm)
        return
    for m, n, k in ((1024, 1024, 1024), (16, 4096, 4096), (256, 256, 65536), (4096, 4096, 4096)):
        x, w, bias = (
            torch.randn(shape, device="cuda").bfloat16() for shape in ((m, k), (n, k), (n,))
        )
        for name, operands in (("linear", (x, w)), ("linear with a bias", (x, w, bias))):
            calls = (functools.partial(f, *operands) for f in (library.linear, F.linear))
            race(f"{m}x{n}x{k} {name}", *calls)


if __name__ == "__main__":
    main(sys.argv[1])
