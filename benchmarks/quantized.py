"""Packed weights beside bf16 cuBLAS, by turns, on a GPU.

int4_g128 also races PyTorch's int4 kernel and Humming, which is the `humming-kernels` package at
its defaults.
"""

import argparse
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F

import gemmery
from graph_timing import captured, microseconds_by_turns

# N and K: Llama-3-8B's four weights, one of Qwen2-7B's and one of Llama-3.2-1B's.
SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (3584, 18944), (2048, 2048))
GROUP = 128
PEERS = ("Humming", "PyTorch int4")
SCHEME = {"format": "pack-quantized", "type": "int", "num_bits": 4, "strategy": "group"}
ROTATED_BYTES = 500 << 20  # ten times an H100's L2
Multiply = Callable[[Any], Any]


def copies_of(make: Callable[[], Multiply], size: int) -> list[Multiply]:
    """Products with enough copies of a weight of that many bytes to overflow the cache."""
    return [make() for _ in range(math.ceil(ROTATED_BYTES / size))]


def ours(library: gemmery.Library, weight: gemmery.PackedWeight) -> list[Multiply]:
    def make() -> Multiply:
        copy = weight._replace(array=weight.array.clone())
        return lambda x: library.linear(x, copy)

    return copies_of(make, weight.array.numel())


def cublas(weight: Any) -> list[Multiply]:
    return copies_of(lambda: functools.partial(F.linear, weight=weight.clone()), weight.nbytes)


def rounded(library: gemmery.Library, format: str, n: int, k: int) -> dict[str, list[Multiply]]:
    """The contenders for a random weight, whose rows repeat so that it packs sooner."""
    rows = torch.randn(GROUP, k, dtype=torch.bfloat16, device="cuda") / k**0.5
    part = library.pack_weight(rows, format)
    dense = library.linear(torch.eye(k, dtype=rows.dtype, device="cuda"), part).T
    packed = gemmery.PackedWeight(part.array.repeat(n // GROUP, 1), format, (n, k))
    return {"ours": ours(library, packed), "bf16 cuBLAS": cublas(dense.repeat(n // GROUP, 1))}


def with_peers(library: gemmery.Library, n: int, k: int) -> dict[str, list[Multiply]]:
    """The contenders for a random int4_g128 weight."""
    from humming.layer import HummingLayer

    codes = torch.randint(16, (n, k), dtype=torch.uint8, device="cuda")
    scales = ((torch.rand(n, k // GROUP, device="cuda") + 1) / (8 * k**0.5)).bfloat16()
    dense = (codes.bfloat16() - 8) * scales.repeat_interleave(GROUP, 1)
    low, high = codes[:, ::2], codes[:, 1::2]
    tensors = {"weight_packed": (low | high << 4).view(torch.int32), "weight_scale": scales}
    packed = library.pack_weight(tensors, "compressed-tensors", num_bits=4, group_size=GROUP)
    tiled = torch.ops.aten._convert_weight_to_int4pack(low << 4 | high, 8)
    pairs = torch.stack([scales.T, torch.zeros_like(scales.T)], dim=-1).contiguous()

    def humming() -> Any:
        config = {"quant_method": "compressed-tensors", "group_size": GROUP, **SCHEME}
        layer = HummingLayer(n, k, config, torch_dtype=torch.bfloat16).cuda()
        layer.load_from_tensors({**tensors, "weight_shape": torch.tensor([n, k])})
        layer.transform()
        return layer

    def int4() -> Multiply:
        weight, of_groups = tiled.clone(), pairs.clone()
        return lambda x: torch.ops.aten._weight_int4pack_mm(x, weight, GROUP, of_groups)

    return {
        "ours": ours(library, packed),
        "Humming": copies_of(humming, n * k // 2),
        "PyTorch int4": copies_of(int4, n * k // 2),
        "bf16 cuBLAS": cublas(dense),
    }


def race(multiplies: dict[str, list[Multiply]], x: Any, is_behind: bool) -> dict[str, float]:
    expected, small = multiplies["bf16 cuBLAS"][0](x), torch.zeros(1, device="cuda")
    count = max(map(len, multiplies.values()))

    def graph_of(copies: list[Multiply]) -> Any:
        torch.testing.assert_close(copies[0](x), expected, rtol=2**-6, atol=2**-5)
        calls = list(itertools.islice(itertools.cycle(copies), count))
        return captured(lambda: [(small.add_(1) if is_behind else None, f(x)) for f in calls])

    times = microseconds_by_turns([graph_of(copies) for copies in multiplies.values()])
    return {name: time / count for name, time in zip(multiplies, times, strict=True)}


def compare(library: gemmery.Library, format: str, tokens: Sequence[int], is_behind: bool) -> None:
    ratios = defaultdict(list)
    for n, k in SHAPES:
        has_peers = format == "int4_g128"
        multiplies = with_peers(library, n, k) if has_peers else rounded(library, format, n, k)
        for m in tokens:
            x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
            # PyTorch's int4 kernel is meant for few tokens, and takes seconds with many.
            racing = {name: f for name, f in multiplies.items() if m <= 64 or "int4" not in name}
            times = race(racing, x, is_behind)
            spelled = (f"{name} {time:.2f}" for name, time in times.items())
            print(f"{format} {m}x{n}x{k}", *spelled, flush=True)
            if has_peers:
                times["the better peer"] = min(times[name] for name in PEERS if name in times)
            for name in times.keys() - {"ours"}:
                ratios[m, name].append(times[name] / times["ours"])
    for (m, name), own in sorted(ratios.items()):
        print(
            f"{format} at M = {m}: {name}'s time over ours is {geometric_mean(own):.3f}, and "
            f"{min(own):.3f} at worst"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("--timing", choices=("behind", "chained"), default="behind")
    parser.add_argument("--format", nargs="+", default=["int4_g128"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 64, 256, 2048])
    arguments = parser.parse_args()
    library = gemmery.load(arguments.release)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; times in us")
    for format in arguments.format:
        compare(library, format, arguments.tokens, arguments.timing == "behind")


if __name__ == "__main__":
    main()
