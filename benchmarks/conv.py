"""A convolution release beside PyTorch, by turns, on channels-last tensors.

On a GPU the peer is cuDNN with its own autotuning, and on the cpu it is oneDNN. Each case is timed
alone, and then with a bias and a ReLU, which the release fuses.
"""

import argparse
import csv
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import gemmery
from gemmery.locations import DATA
from graph_timing import captured, microseconds_by_turns

ROTATED_BYTES = 200 << 20  # four times an H100's L2
FEWEST_SETS, MOST_SETS = 4, 64
CPU_ROUNDS = 5
Convolve = Callable[[Any, Any, Any], Any]


def contenders(library: gemmery.Library, case: Mapping[str, int]) -> dict[str, Convolve]:
    window = case["stride"], case["padding"], case["dilation"], case["groups"]
    return {
        "ours": lambda x, weight, _: library.conv2d(x, weight, None, *window),
        "peer": lambda x, weight, _: F.conv2d(x, weight, None, *window),
        "ours fused": lambda x, weight, bias: library.conv2d(x, weight, bias, *window, "relu"),
        "peer fused": lambda *operands: F.conv2d(*operands, *window).relu_(),
    }


def operands(case: Mapping[str, int], like: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    """A random x, weight and bias, which give outputs of about unit size."""
    inputs, outputs, taps = case["in_channels"], case["out_channels"], case["kernel"]
    x = torch.randn(case["batch"], case["height"], case["width"], inputs, **like)
    weight = torch.randn(outputs, taps, taps, inputs // case["groups"], **like)
    weight /= math.sqrt(weight[0].numel())
    return x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), torch.randn(outputs, **like)


def on_a_gpu(convolves: Sequence[Convolve], sets: Sequence[Sequence[Any]]) -> list[float]:
    """Each call follows a small kernel, whose time it includes, as it would in a network."""
    small = torch.zeros(1, device="cuda")
    graphs = [
        captured(lambda convolve=convolve: [(small.add_(1), convolve(*each)) for each in sets])  # type: ignore[misc]
        for convolve in convolves
    ]
    return [total / len(sets) for total in microseconds_by_turns(graphs)]


def on_the_cpu(convolves: Sequence[Convolve], only: Sequence[Any]) -> list[float]:
    """The least time of each, since a thread that loses its core holds up all the others."""
    samples: list[list[float]] = [[] for _ in convolves]
    for _ in range(CPU_ROUNDS):
        for convolve, own in zip(convolves, samples, strict=True):
            start = time.perf_counter()
            convolve(*only)
            own.append((time.perf_counter() - start) * 1e6)
    return [min(own) for own in samples]


def race(library: gemmery.Library, case: Mapping[str, int], dtype: Any) -> dict[str, float]:
    like = {"device": "cpu" if library.arch == "cpu" else "cuda", "dtype": dtype}
    first, convolves = operands(case, like), contenders(library, case)
    for ours, peer in (("ours", "peer"), ("ours fused", "peer fused")):
        found, expected = convolves[ours](*first), convolves[peer](*first)
        torch.testing.assert_close(found, expected, rtol=2**-6, atol=2**-5)
    if library.arch == "cpu":
        return dict(zip(convolves, on_the_cpu([*convolves.values()], first), strict=True))
    count = math.ceil(ROTATED_BYTES / sum(each.nbytes for each in (*first, found)))
    sets = [operands(case, like) for _ in range(min(max(count, FEWEST_SETS), MOST_SETS))]
    return dict(zip(convolves, on_a_gpu([*convolves.values()], sets), strict=True))


def read_cases(path: Path) -> list[tuple[str, str, dict[str, int]]]:
    with path.open(newline="") as file:
        return [
            (row.pop("group"), row.pop("name"), {key: int(text) for key, text in row.items()})
            for row in csv.DictReader(file)
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path)
    parser.add_argument("--cases", type=Path, default=DATA / "configs/problems/conv_peers.csv")
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    arguments = parser.parse_args()
    library, ratios = gemmery.load(arguments.release), defaultdict(list)
    torch.backends.cudnn.benchmark = True
    on_cpu = library.arch == "cpu"
    device = f"{torch.get_num_threads()} threads" if on_cpu else torch.cuda.get_device_name()
    print(f"{device}, PyTorch {torch.__version__}; times in us")
    for group, name, case in read_cases(arguments.cases):
        times = race(library, case, getattr(torch, arguments.dtype))
        alone, fused = times["peer"] / times["ours"], times["peer fused"] / times["ours fused"]
        spelled = ", ".join(f"{who} {time:.1f}" for who, time in times.items())
        print(f"{name}: {spelled}; {alone:.2f}x and {fused:.2f}x", flush=True)
        ratios[group].append(alone)
        ratios["all, with a bias and a ReLU"].append(fused)
    for group, own in sorted(ratios.items()):
        print(f"{group}: {statistics.geometric_mean(own):.3f}x, lowest {min(own):.3f}x")


if __name__ == "__main__":
    main()
