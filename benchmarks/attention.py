"""An attention release beside FlashAttention-3, cuDNN and FlexAttention, by turns, on a GPU.

Each case's ratio is the fastest peer's time over Gemmery's. Every result is checked against the
first peer's. FlashAttention-3 comes in two builds, each of which lacks some kernels: the `fa3-fwd`
package, and vLLM's. A build that is absent is left out.
"""

import argparse
import csv
import importlib.util
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

import gemmery
from attention_peers import Attend, Case, cudnn, flash, flash_of_vllm, flex, ours, paged
from gemmery.locations import DATA
from graph_timing import Work, captured, microseconds_by_turns

PEERS = {"FA3": flash, "FA3-vLLM": flash_of_vllm, "cuDNN": cudnn, "Flex": flex}
# The mean and the lowest ratio that each group of cases should reach.
TARGETS = {"prefill": (1, 0.95), "short": (1, 0.9), "masked": (1, 0.9), "decode": (1.03, 0.97)}
ROTATED_BYTES = 500 << 20  # ten times an H100's L2
MOST_SETS = 64


def read_cases(path: Path) -> Iterator[tuple[str, Case]]:
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            group = row.pop("group")
            yield group, Case(**{key: int(text) for key, text in row.items() if text})


def contenders(case: Case, library: gemmery.Library, peers: Sequence[str]) -> dict[str, Attend]:
    found = {name: attend for name in peers if (attend := PEERS[name](case))}
    found["ours"] = ours(case, library)
    return found | ({"paged": paged(case, library)} if case.q_len < case.kv_len else {})


def input_sets(case: Case) -> list[list[Any]]:
    """Enough sets of q, k and v that none is still in L2 when its turn comes again."""
    queries, keys, _ = map(math.prod, case.shapes)
    count = min(math.ceil(ROTATED_BYTES / (4 * queries + 4 * keys)), MOST_SETS)
    return [
        [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in case.shapes]
        for _ in range(count)
    ]


def graphs_of(attends: Mapping[str, Attend], sets: Sequence[Any]) -> dict[str, Work]:
    """Each call comes behind a small kernel, as in a model."""
    expected, small = next(iter(attends.values()))(*sets[0]), torch.zeros(1, device="cuda")

    def graph_of(attend: Attend) -> Work:
        torch.testing.assert_close(attend(*sets[0]), expected, rtol=2**-6, atol=2**-6)
        return captured(lambda: [(small.add_(1), attend(*qkv)) for qkv in sets])

    return {name: graph_of(attend) for name, attend in attends.items()}


def race(graphs: Mapping[str, Work], calls: int) -> dict[str, float]:
    times = microseconds_by_turns(list(graphs.values()))
    return {name: time / calls for name, time in zip(graphs, times, strict=True)}


def report(races: Iterable[tuple[str, Case, Mapping[str, float]]]) -> None:
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; times in us")
    ratios = defaultdict(list)
    for group, case, times in races:
        listed = " ".join(f"{name} {time:.1f}" for name, time in times.items())
        if not (of_peers := [times[name] for name in PEERS if name in times]):
            print(f"{case} {listed}: no peer runs it", flush=True)
            continue
        ratios[group].append(min(of_peers) / times["ours"])
        if "paged" in times:
            ratios["paged, against contiguous"].append(times["ours"] / times["paged"])
        print(f"{case} {listed}: {ratios[group][-1]:.3f}", flush=True)
    for group, own in ratios.items():
        target = " (targets: {:.2f} and {:.2f})".format(*TARGETS[group]) if group in TARGETS else ""
        print(f"{group}: mean {geometric_mean(own):.3f}, lowest {min(own):.3f}{target}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path)
    parser.add_argument("--cases", type=Path, default=DATA / "configs/problems/attention_peers.csv")
    parser.add_argument("--vllm", type=Path, help="_vllm_fa3_C.abi3.so, from vLLM 0.26's wheel")
    parser.add_argument("--no-flex", action="store_true", help="it compiles for every case")
    arguments = parser.parse_args()
    library = gemmery.load(arguments.release)
    if arguments.vllm:
        torch.ops.load_library(arguments.vllm)
    absent = {
        "FA3": not importlib.util.find_spec("fa3_fwd_interface"),
        "FA3-vLLM": not arguments.vllm,
        "Flex": arguments.no_flex,
    }
    peers = [name for name in PEERS if not absent.get(name)]

    def times_of(case: Case) -> dict[str, float]:
        attends, sets = contenders(case, library, peers), input_sets(case)
        return race(graphs_of(attends, sets), len(sets))

    report((group, case, times_of(case)) for group, case in read_cases(arguments.cases))


if __name__ == "__main__":
    main()
