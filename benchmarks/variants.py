"""The variants' winners beside their peers, by turns. It needs PyTorch and a Hopper."""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import gelu

import gemmery
from gemmery.contracts.method import METHODS
from gemmery.results.files import BEST_COLUMNS, Row, read_rows

METHOD = METHODS["nvidia"]
HEAD_START = 4_000_000  # cycles in which the host queues the work, so that its time is left out
Call = Callable[..., Any]
Line = tuple[str, str, float, float]  # the variant, its peer, and their microseconds


def normal(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(shape, device="cuda").to(dtype)


def elapsed(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(HEAD_START)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def by_turns(works: Sequence[Callable[[], object]]) -> list[float]:
    """As a sweep's final round: the same pause before each, and each round starts with another."""
    samples: list[list[float]] = [[] for _ in works]
    for first in range(METHOD.final_rounds):
        for turn in range(len(works)):
            index = (first + turn) % len(works)
            time.sleep(METHOD.final_pause)
            samples[index].append(elapsed(works[index]))
    return [statistics.median(each) for each in samples]


def contest(operands: Sequence[Any], ours: Call, peer: Call, agree: bool = True) -> list[float]:
    """Graph replays, through copies of the operands that span the sweep's number of L2s."""
    if agree:
        found, expected = (call(*operands).float() for call in (ours, peer))
        if not (found - expected).norm() < 0.01 * expected.norm():
            raise SystemExit("the two sides' results differ")
    rotation = METHOD.rotations * torch.cuda.get_device_properties(0).L2_cache_size
    copies = math.ceil(rotation / sum(each.nbytes for each in operands))
    sets = [operands, *([each.clone() for each in operands] for _ in range(copies - 1))]
    once = min(elapsed(lambda: peer(*operands)) for _ in range(3))
    launches = math.ceil(METHOD.final_replay * 1e6 / once / copies) * copies
    graphs = [torch.cuda.CUDAGraph() for _ in range(2)]
    for graph, call in zip(graphs, (ours, peer), strict=True):
        with torch.cuda.graph(graph):
            outputs = [call(*sets[index % copies]) for index in range(launches)]
        del outputs
        graph.replay()
    return [each / launches for each in by_turns([graph.replay for graph in graphs])]


class Winners:
    def __init__(self, folder: Path) -> None:
        self._kernels = folder.parent / "kernels"
        self._rows = read_rows(folder / "best.csv", BEST_COLUMNS)

    def row(self, operation: str, sizes: str = "", dtype: str = "") -> Row:
        rows = (
            r for r in self._rows if r["operation"] == operation and r["dtype"].startswith(dtype)
        )
        return next(row for row in rows if row["sizes"].startswith(sizes))

    def load(self, name: str) -> gemmery.Library:
        return gemmery.load(self._kernels / f"{name}.so")

    def call(self, method: str, operation: str, sizes: str = "") -> Call:
        row = self.row(operation, sizes)
        function = getattr(self.load(row["kernel"]), method)
        return lambda *operands: function(*operands, options=row["options"])


def streamed(winners: Winners) -> Iterator[Line]:
    """The producer copies A from pinned host memory, and N makes the GEMM take as long as that."""
    m, k, chunk = 8192, 4096, 1024
    row = winners.row("gemm_streamed", f"{m}x4096x{k}")
    library, plain = (
        winners.load(name) for name in (row["kernel"], row["kernel"].removesuffix("_streamed"))
    )
    signals, status = (torch.zeros(n, dtype=torch.int32, device="cuda") for n in (m // chunk, 1))

    def ours(a: Any, w: Any, options: str = row["options"], free: int = 0) -> Any:
        return library.streamed_gemm(
            a,
            w.T,
            signals,
            status,
            rows_per_chunk=chunk,
            free_multiprocessors=free,
            options=options,
        )

    def multiply(a: Any, w: Any) -> Any:
        return plain.gemm(a, w.T, options=row["options"])

    signals.fill_(1)
    a = normal(m, k)
    waiting, alone = contest([a, normal(4096, k)], ours, multiply)
    yield f"streamed, signals set, {m}x4096x{k}", "our plain kernel", waiting, alone

    source, one = a.cpu().pin_memory(), torch.ones(1, dtype=torch.int32).pin_memory()
    side = torch.cuda.Stream()

    def produce() -> None:
        for index in range(m // chunk):
            rows = slice(index * chunk, (index + 1) * chunk)
            a[rows].copy_(source[rows], non_blocking=True)
            signals[index : index + 1].copy_(one, non_blocking=True)

    def overlapped() -> Any:
        signals.zero_()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            produce()
        return ours(a, w, f"{row['options']} order={chunk // 128}", free=2)

    def one_then_the_other() -> Any:
        produce()
        return multiply(a, w)

    [producing] = by_turns([produce])
    w = normal(round(4096 * producing / alone / 256) * 256, k)
    expected = multiply(a, w)
    a.fill_(torch.nan)
    if not torch.equal(overlapped(), expected) or status.item():
        raise SystemExit("the streamed result differs")
    both, in_turn, gemm = by_turns([overlapped, one_then_the_other, lambda: multiply(a, w)])
    name = f"streamed, {m}x{len(w)}x{k} (producer {producing:.0f} us, GEMM {gemm:.0f} us)"
    yield name, "produce, then multiply", both, in_turn


def fused(winners: Winners) -> Iterator[Line]:
    call = winners.call("fused_gemm", "gemm_multid_AddMultiply_d2", "4096x4096x1024")
    operands = normal(4096, 1024), normal(4096, 1024).T, normal(4096, 4096), normal(4096, 4096)
    ours, peer = contest(operands, call, lambda a, b, d0, d1: torch.addmm(d0, a, b).mul_(d1))
    yield "(AB + D0) * D1, 4096x4096x1024", "`torch.addmm`, then `mul_`", ours, peer


def activated(winners: Winners) -> Iterator[Line]:
    """The second peer is cuBLASLt's fused epilogue, whose GELU is the tanh approximation."""
    call = winners.call("fused_gemm", "gemm_multid_BiasGelu_d1", "4096x4096x1024")
    operands = normal(4096, 1024), normal(4096, 1024).T, normal(4096)
    peers: dict[str, Call] = {
        "`torch.addmm`, then `gelu`": lambda a, b, bias: gelu(torch.addmm(bias, a, b)),
        "`torch._addmm_activation`": lambda a, b, bias: torch._addmm_activation(
            bias, a, b, use_gelu=True
        ),
    }
    for name, peer in peers.items():
        ours, theirs = contest(operands, call, peer)
        yield "GELU(AB + bias), 4096x4096x1024", name, ours, theirs


def batched(winners: Winners) -> Iterator[Line]:
    call = winners.call("batched_gemm", "gemm_batched", "1024x1024x1024@32")
    ours, peer = contest((normal(32, 1024, 1024), normal(32, 1024, 1024).mT), call, torch.bmm)
    yield "32 batches of 1024 cubed", "`torch.bmm`", ours, peer


def grouped(winners: Winners) -> Iterator[Line]:
    rows = [
        int(group.partition("x")[0]) for group in winners.row("gemm_grouped")["sizes"].split("+")
    ]
    ends = torch.tensor(rows, device="cuda").cumsum(0).int()
    operands = normal(sum(rows), 4096), normal(len(rows), 14336, 4096).mT, ends
    ours, peer = contest(operands, winners.call("grouped_gemm", "gemm_grouped"), torch._grouped_mm)
    yield f"{len(rows)} uneven groups, {sum(rows)}x14336x4096", "`torch._grouped_mm`", ours, peer


def fp8(winners: Winners) -> Iterator[Line]:
    for kind in ("tensor_fast", "tensor", "block"):
        for side in (4096, 8192):
            shapes = (
                [(side // 128, side), (side // 128, side // 128)]
                if kind == "block"
                else [(1, 1)] * 2
            )
            scales = [(torch.rand(shape, device="cuda") + 0.5).T for shape in shapes]
            a, w = (normal(side, side, dtype=torch.float8_e4m3fn) for _ in range(2))

            def peer(*operands: Any, fast: bool = kind.endswith("fast")) -> Any:
                return torch._scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=fast)

            call = winners.call("scaled_gemm", f"gemm_scales_{kind}_to_bf16", f"{side}x")
            ours, theirs = contest([a, w.T, *scales], call, peer)
            mode = kind.replace("_fast", ", fast accumulation")
            yield f"fp8 by {mode}, {side} cubed", "`torch._scaled_mm`", ours, theirs


def convert(winners: Winners) -> Iterator[Line]:
    """The copy moves as many bytes as the conversion reads and writes."""
    library = winners.load(winners.row("elementwise_convert_to_bf16", dtype="fp32")["kernel"])
    x = normal(16384, 16384, dtype=torch.float32)
    if not torch.equal(library.elementwise("convert", x, out_dtype="bf16"), x.bfloat16()):
        raise SystemExit("the conversion differs from PyTorch's")
    ours, peer = contest(
        [x], lambda x: library.elementwise("convert", x, out_dtype="bf16"),
        lambda x: x[: len(x) * 3 // 4].clone(), agree=False,
    )  # fmt: skip
    yield "convert 1 GiB of fp32 to bf16", "a device copy of as many bytes", ours, peer


BENCHMARKS = {
    each.__name__: each for each in (streamed, fused, activated, batched, grouped, fp8, convert)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="that of the joined sweeps, with their best.csv")
    parser.add_argument("names", nargs="*", default=list(BENCHMARKS), metavar="|".join(BENCHMARKS))
    arguments = parser.parse_args()
    winners = Winners(arguments.folder)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| Variant | Peer | us | Peer us | Ratio |\n| --- | --- | ---: | ---: | ---: |")
    for name in arguments.names:
        for variant, peer, ours, theirs in BENCHMARKS[name](winners):
            print(
                f"| {variant} | {peer} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
