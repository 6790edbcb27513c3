"""int4 in groups of 128 beside Humming, PyTorch's int4 kernel and bf16 cuBLAS, by turns, on a GPU.

Humming is the `humming-kernels` package, at its defaults.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F
from humming.layer import HummingLayer

import gemmery
from graph_timing import captured, microseconds_by_turns

# N and K: Llama-3-8B's four weights, one of Qwen2-7B's and one of Llama-3.2-1B's.
SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (3584, 18944), (2048, 2048))
GROUP = 128
PEERS = ("Humming", "PyTorch int4")
SCHEME = {"format": "pack-quantized", "type": "int", "num_bits": 4, "strategy": "group"}
ROTATED_BYTES = 500 << 20  # ten times an H100's L2
Multiply = Callable[[Any], Any]


def contenders(library: gemmery.Library, n: int, k: int) -> dict[str, list[Multiply]]:
    """For each, enough copies of one weight to overflow the cache."""
    codes = torch.randint(16, (n, k), dtype=torch.uint8, device="cuda")
    scales = ((torch.rand(n, k // GROUP, device="cuda") + 1) / (8 * k**0.5)).bfloat16()
    dense = (codes.bfloat16() - 8) * scales.repeat_interleave(GROUP, 1)
    low, high = codes[:, ::2], codes[:, 1::2]
    tensors = {"weight_packed": (low | high << 4).view(torch.int32), "weight_scale": scales}
    packed = library.pack_weight(tensors, "compressed-tensors", num_bits=4, group_size=GROUP)
    tiled = torch.ops.aten._convert_weight_to_int4pack(low << 4 | high, 8)
    pairs = torch.stack([scales.T, torch.zeros_like(scales.T)], dim=-1).contiguous()

    def ours(weight: gemmery.PackedWeight) -> Multiply:
        return lambda x: library.linear(x, weight)

    def humming() -> Any:
        config = {"quant_method": "compressed-tensors", "group_size": GROUP, **SCHEME}
        layer = HummingLayer(n, k, config, torch_dtype=torch.bfloat16).cuda()
        layer.load_from_tensors({**tensors, "weight_shape": torch.tensor([n, k])})
        layer.transform()
        return layer

    def int4(weight: Any, of_groups: Any) -> Multiply:
        return lambda x: torch.ops.aten._weight_int4pack_mm(x, weight, GROUP, of_groups)

    def cublas(weight: Any) -> Multiply:
        return lambda x: F.linear(x, weight)

    copies = range(math.ceil(ROTATED_BYTES / (n * k / 2)))
    return {
        "ours": [ours(packed._replace(array=packed.array.clone())) for _ in copies],
        "Humming": [humming() for _ in copies],
        "PyTorch int4": [int4(tiled.clone(), pairs.clone()) for _ in copies],
        "bf16 cuBLAS": [cublas(dense.clone()) for _ in copies],
    }


def race(multiplies: dict[str, list[Multiply]], x: Any, is_behind: bool) -> dict[str, float]:
    expected, small = multiplies["bf16 cuBLAS"][0](x), torch.zeros(1, device="cuda")

    def graph_of(copies: list[Multiply]) -> Any:
        torch.testing.assert_close(copies[0](x), expected, rtol=2**-6, atol=2**-5)
        return captured(lambda: [(small.add_(1) if is_behind else None, f(x)) for f in copies])

    times = microseconds_by_turns([graph_of(copies) for copies in multiplies.values()])
    return {name: t / len(multiplies[name]) for name, t in zip(multiplies, times, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("--timing", choices=("behind", "chained"), default="behind")
    arguments = parser.parse_args()
    library, ratios = gemmery.load(arguments.release), defaultdict(list)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; times in us")
    for n, k in SHAPES:
        multiplies = contenders(library, n, k)
        for m in (1, 16, 64, 256, 2048):
            x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
            # PyTorch's int4 kernel is meant for few tokens, and takes seconds with many.
            racing = {name: f for name, f in multiplies.items() if m <= 64 or "int4" not in name}
            times = race(racing, x, arguments.timing == "behind")
            print(f"{m}x{n}x{k}", *(f"{name} {t:.1f}" for name, t in times.items()), flush=True)
            times["the better peer"] = min(times[name] for name in PEERS if name in times)
            for name in times.keys() - {"ours"}:
                ratios[m, name].append(times[name] / times["ours"])
    for (m, name), own in sorted(ratios.items()):
        print(f"M = {m}: {name}'s time over ours is {geometric_mean(own):.3f}")


if __name__ == "__main__":
    main()
