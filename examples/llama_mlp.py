"""Runs a Llama-3-8B MLP through a bf16 rcr release, beside PyTorch.

python examples/llama_mlp.py build/sm_90a/bf16_rcr/release
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch

import gemmery

HIDDEN, INTERMEDIATE = 4096, 14336
Multiply = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def mlp(
    multiply: Multiply, x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor
) -> torch.Tensor:
    gate, up = multiply(x, gate_up.T).chunk(2, dim=-1)
    return multiply(torch.nn.functional.silu(gate) * up, down.T)


def replay_microseconds(graph: torch.cuda.CUDAGraph, replays: int = 5) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    time.sleep(0.01)  # the same rest for both, since the chip is power-limited
    graph.replay()
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / replays


def main(release: str) -> None:
    library = gemmery.load(release)
    gate_up = (torch.randn(2 * INTERMEDIATE, HIDDEN, device="cuda") / HIDDEN**0.5).bfloat16()
    down = (torch.randn(HIDDEN, INTERMEDIATE, device="cuda") / INTERMEDIATE**0.5).bfloat16()
    for tokens in (16, 128, 2048):
        x = torch.randn(1, tokens, HIDDEN, device="cuda").bfloat16()
        graphs, outputs = [], []
        for multiply in (library.gemm, torch.matmul):
            mlp(multiply, x, gate_up, down)
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[-1]):
                outputs.append(mlp(multiply, x, gate_up, down))
        rounds = [[replay_microseconds(graph) for graph in graphs] for _ in range(9)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        torch.testing.assert_close(*outputs, rtol=2**-6, atol=2**-6)
        print(f"{tokens:5} tokens: Gemmery {ours:7.1f} us, PyTorch {theirs:7.1f} us; they match")


if __name__ == "__main__":
    main(sys.argv[1])
