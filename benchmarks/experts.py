"""Races `lib.experts` against vLLM's Triton kernel, `matmul_ogs` and PyTorch, on a GPU, in bf16.

The cases are the models' of configs/problems/mixtures.csv. Each contender's graph holds calls
back to back, on different routes, so that the weights come from memory. If the release has 4-bit
variants, those are timed too. A ratio below 0.98, or a wrong result, is marked.
"""

import argparse
import csv
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import gemmery
from experts_peers import Layer, Route, peers_of
from gemmery.calls.quantized import PackedWeight
from gemmery.operations.experts import inputs
from gemmery.operations.experts.reference import reference
from gemmery.quantization.formats import FORMATS
from graph_timing import captured, microseconds_by_turns

PROBLEMS = Path(__file__).parents[1] / "configs/problems/mixtures.csv"
FOUR_BITS = ("int4_g128", "mxfp4")
CHECKED_TOKENS, LARGEST_ERROR = 16, 0.01
Contender = Callable[[torch.Tensor, Route], torch.Tensor]


class Case(NamedTuple):
    name: str
    tokens: int
    sizes: tuple[int, ...]  # hidden, intermediate, experts and top_k
    skew: int


def cases_in(path: Path) -> Iterator[Case]:
    with path.open() as file:
        for row in csv.DictReader(file):
            if row.get("weights") == "":
                continue  # The rows that tune every variant are no model's.
            sizes = tuple(int(row[name]) for name in ("hidden", "intermediate", "experts", "top_k"))
            yield Case(row["name"], int(row["tokens"]), sizes, int(row.get("skew", 0)))


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@functools.lru_cache(maxsize=1)
def layer_of(hidden: int, intermediate: int, experts: int, top_k: int) -> Layer:
    gate_up, down = random(experts, 2 * intermediate, hidden), random(experts, hidden, intermediate)
    return Layer(gate_up.div_(hidden**0.5), down.div_(intermediate**0.5), top_k)


@functools.cache
def packed_weights(format: str, hidden: int, intermediate: int, experts: int) -> list[PackedWeight]:
    """Random packed weights. Rounding the 16-bit ones would take the host minutes."""
    weights, generator = [], np.random.default_rng(0)
    for n, k in ((2 * intermediate, hidden), (hidden, intermediate)):
        one = inputs.packed_down(format, generator, (1, *FORMATS[format].packed_shape(n, k)), k)
        stack = torch.from_numpy(one).cuda()[0]
        stack = torch.stack([stack.roll(expert, 0) for expert in range(experts)])
        weights.append(PackedWeight(stack, format, (experts, n, k)))
    return weights


def routes_of(case: Case) -> list[Route]:
    """Enough routes that a replay reads far more than L2 holds, and takes a millisecond or so."""
    experts, top_k = case.sizes[2:]
    popularity = -case.skew / 100 * torch.arange(1, experts + 1, device="cuda").log()
    routes = []
    for _ in range(16 if case.tokens == 1 else 4 if case.tokens <= 128 else 2):
        logits = (random(case.tokens, experts) + popularity).bfloat16()
        chosen = logits.topk(top_k)
        routes.append(Route(chosen.indices.int(), chosen.values.float().softmax(-1), logits))
    return routes


def ours(library: Any, weights: Any, **keywords: Any) -> Contender:
    return lambda x, route: library.experts(x, *weights[:2], route.ids, route.weights, **keywords)


class Widened:
    """Gives one expert's weight at a time in fp64."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._weight = weight

    def __getitem__(self, expert: int) -> torch.Tensor:
        return self._weight[expert].double()


def error_of(found: torch.Tensor, x: torch.Tensor, weights: Any, route: Route) -> float:
    """The relative error of the last few tokens, against fp64."""
    x, ids, shares = (each[-CHECKED_TOKENS:] for each in (x, route.ids, route.weights))
    format = getattr(weights[0], "format", "dense")
    gate_up, down = (Widened(each) if format == "dense" else each.array for each in weights[:2])
    right = reference(
        x.double(), gate_up, down, ids, shares.double(), None, None, weights[1].shape[2],
        activation=2, interleaved=0, alpha=1, limit=0, up_offset=0, format=format,
        transposed=False,
    )  # fmt: skip
    return float((found[-CHECKED_TOKENS:] - right).norm() / right.norm())


def race(
    contenders: Mapping[str, Contender], x: torch.Tensor, routes: list[Route]
) -> dict[str, float]:
    """Each contender's microseconds for a call."""

    def on_every_route(contender: Contender) -> None:
        for route in routes:
            contender(x, route)

    graphs = [captured(functools.partial(on_every_route, each)) for each in contenders.values()]
    times = microseconds_by_turns(graphs)
    return {name: time / len(routes) for name, time in zip(contenders, times, strict=True)}


def measure(library: Any, case: Case, vllm: Path | None) -> float:
    """Prints one case's times, and returns the speed-up over the best peer."""
    layer, x, routes = layer_of(*case.sizes), random(case.tokens, case.sizes[0]), routes_of(case)
    variants: dict[str, Any] = {"gemmery": layer}
    for format in FOUR_BITS if case.tokens <= 16 else ():
        if any(name.startswith(f"experts_{format}_bf16") for name in library.kernels):
            variants[format] = packed_weights(format, *case.sizes[:3])
    own = {name: ours(library, weights) for name, weights in variants.items()}
    error = max(error_of(own[n](x, routes[0]), x, w, routes[0]) for n, w in variants.items())
    peers = peers_of(layer, case.tokens, vllm)
    times = race(peers | own, x, routes)
    ratio = min(times[name] for name in peers) / times["gemmery"]
    cells = [f"{name} {time:.1f}" for name, time in times.items()]
    cells += [f"{n} x{times['gemmery'] / times[n]:.2f}" for n in own if n != "gemmery"]
    marks = " SLOW" * (ratio < 0.98) + " WRONG" * (not error < LARGEST_ERROR)
    print(f"{case.name:18} x{ratio:.3f}  {', '.join(cells)}, error {error:.4f}{marks}", flush=True)
    return ratio


def report(library: Any, cases: list[Case], vllm: Path | None) -> None:
    ratios = [measure(library, case, vllm) for case in cases]
    print(f"The mean is {statistics.geometric_mean(ratios):.3f}, the lowest {min(ratios):.3f}.")
    for tokens in sorted({case.tokens for case in cases}):
        own = [ratio for ratio, case in zip(ratios, cases, strict=True) if case.tokens == tokens]
        print(f"With {tokens} tokens: {statistics.geometric_mean(own):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("--vllm", type=Path, help="the folder `vllm` of its unpacked wheel")
    parser.add_argument("--problems", type=Path, default=PROBLEMS)
    parser.add_argument("--skewed", action="store_true", help="time the skewed cases instead")
    arguments = parser.parse_args()
    cases = [case for case in cases_in(arguments.problems) if bool(case.skew) == arguments.skewed]
    report(gemmery.load(arguments.release), cases, arguments.vllm)


if __name__ == "__main__":
    main()
