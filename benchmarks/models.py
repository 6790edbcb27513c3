"""transformers' own `generate`, on full-size models with random weights, stock and accelerated.

    python benchmarks/models.py record models.yaml
    scons sweep=models.yaml,quantized package -j64
    python benchmarks/models.py race build/sm_90a/models+quantized/release --model llama3_8b

`eager` is generate's default. `compiled` has the static cache, with which generate compiles its
step into a CUDA graph. Each side has a process of its own, so all compile at once, and they then
take turns. All the models together need about 65 GB. Without a GPU, `--layers` makes a run
bearable, and there is no GPU's time.
"""

import argparse
import copy
import cProfile
import itertools
import multiprocessing
import os
import pstats
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch
import transformers

import gemmery

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT, NEW_TOKENS = 512, 128
SETTLING_TOKENS, TIMED_TOKENS = 2, 4  # A turn ends after these.
SIDES = ("stock", "bf16", "int4_g128")
MODES: dict[str, dict[str, Any]] = {"eager": {}, "compiled": {"cache_implementation": "static"}}
_SIZES = (
    "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "head_dim",
    "vocab_size", "tie_word_embeddings",
)  # fmt: skip
MODELS = {
    "llama3.2_1b": ("llama", 16, 2048, 8192, 32, 64, 128256, True),
    "qwen3_0.6b": ("qwen3", 28, 1024, 3072, 16, 128, 151936, True),
    "llama3_8b": ("llama", 32, 4096, 14336, 32, 128, 128256, False),
}


def model_named(name: str, layers: int | None, change: Callable[[Any], object] = id) -> Any:
    """The model, whose layers are copies of one. `change` gets that one, which packs sooner."""
    kind, *sizes = MODELS[name]
    given = dict(zip(_SIZES, sizes, strict=True), num_key_value_heads=8)
    given["num_hidden_layers"] = count = layers or given["num_hidden_layers"]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **given)
    config.num_hidden_layers = 1
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.config.num_hidden_layers = count
    change(model)
    for index in range(1, count):
        layer = copy.deepcopy(model.model.layers[0], {id(model.config): model.config})
        layer.self_attn.layer_idx = index
        model.model.layers.append(layer)
    return model


def generate(
    model: Any, batch: int, mode: str, at_token: Callable[[int], object], **more: Any
) -> None:
    """Generates a turn's tokens. `at_token` gets the number of each, from -SETTLING_TOKENS + 1."""
    ids = torch.randint(1000, (batch, PROMPT), generator=torch.manual_seed(0)).to(DEVICE)
    go_on, stop = (torch.full((batch,), each, device=DEVICE) for each in (False, True))

    def is_done(made: Any, *_: Any, **__: Any) -> Any:
        at_token(number := made.shape[1] - PROMPT - SETTLING_TOKENS)
        return stop if number == TIMED_TOKENS else go_on

    model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0,
        min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS,
        stopping_criteria=transformers.StoppingCriteriaList([is_done]), **MODES[mode], **more,
    )  # fmt: skip


class Side:
    """One side's model. Its methods are called in that side's process."""

    model: Any

    @classmethod
    def prepare(
        cls,
        name: str,
        layers: int | None,
        side: str,
        release: str,
        batches: Sequence[int],
        modes: Sequence[str],
    ) -> str:
        # Each batch size is then compiled as it would be if it were the only one.
        torch._dynamo.config.automatic_dynamic_shapes = False
        library = None if side == "stock" else gemmery.load(release)
        if library and side != "bf16":
            cls.model = model_named(
                name, layers, lambda m: gemmery.accelerate(m, library, quantize=side)
            )
        else:
            cls.model = model_named(name, layers)
        summary = library and gemmery.accelerate(cls.model, library)
        for batch, mode in itertools.product(batches, [*modes] * 2):
            generate(cls.model, batch, mode, id)
        torch.cuda.empty_cache()
        return str(summary or "")

    @classmethod
    def wall_times(cls, batch: int, mode: str) -> list[float]:
        """The seconds from each timed token to the next."""
        stamps: list[float] = []
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # Cores differ in their load.
        generate(cls.model, batch, mode, lambda _: stamps.append(time.perf_counter()))
        return [b - a for a, b in itertools.pairwise(stamps[-TIMED_TOKENS - 1 :])]

    @classmethod
    def host_times(cls, batch: int, mode: str) -> list[float]:
        """The same with the step's CUDA graph left out, which leaves all the host's other work."""
        with mock.patch.object(torch.cuda.CUDAGraph, "replay", staticmethod(lambda: None)):
            return cls.wall_times(batch, mode)

    @classmethod
    def logits(cls, batch: int, mode: str) -> Any:
        """The last step's logits for some words, after tokens that every side shares."""
        seen = []

        def forced(made: Any, scores: Any) -> Any:
            seen.append(scores[:, 1000:2000].float().cpu().numpy())
            return torch.zeros_like(scores).index_fill_(1, made.new_tensor(made.shape[1]), 1)

        processors = transformers.LogitsProcessorList([forced])
        generate(cls.model, batch, mode, id, logits_processor=processors)
        return seen[-1]

    @classmethod
    def _profile(
        cls, batch: int, mode: str, start: Callable[[], object], stop: Callable[[], object]
    ) -> None:
        def at_token(number: int) -> None:
            if number in (0, TIMED_TOKENS):
                torch.get_device_module(DEVICE).synchronize()
                (stop if number else start)()

        generate(cls.model, batch, mode, at_token)

    @classmethod
    def gpu_times(cls, batch: int, mode: str) -> dict[str, float]:
        """Each kernel's seconds in a step. Where two overlap, the time is the first one's."""
        profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        cls._profile(batch, mode, profile.start, profile.stop)
        events = profile.profiler.kineto_results.events()
        on_gpu = (each for each in events if each.device_type() == torch.autograd.DeviceType.CUDA)
        times, covered = Counter[str](), 0
        for start, length, name in sorted(
            (x.start_ns(), x.duration_ns(), x.name()) for x in on_gpu
        ):
            times[name] += max(start + length - max(start, covered), 0)
            covered = max(covered, start + length)
        return {name: total / 1e9 / TIMED_TOKENS for name, total in times.most_common()}

    @classmethod
    def host_shares(cls, batch: int, mode: str) -> dict[str, float]:
        """Each package's share of the host's time in a step. A builtin's is its caller's."""
        profile, times = cProfile.Profile(builtins=False), Counter[str]()
        cls._profile(batch, mode, profile.enable, profile.disable)
        for (path, _, _), (_, _, own, *_) in vars(pstats.Stats(profile))["stats"].items():
            names = (x for x in ("transformers", "torch") if f"/{x}/" in path)
            times[next(names, "gemmery" if "gemmery" in path else "other")] += own
        return {name: times[name] / times.total() for name in ("transformers", "torch", "gemmery")}


def by_turns(processes: dict[str, Any], rounds: int, *call: Any) -> dict[str, str]:
    """Each side's median time and speed-up over the first. Each round starts with another side."""
    sides, samples = list(processes), {side: list[float]() for side in processes}
    for first, offset in itertools.product(range(rounds), range(len(sides))):
        side = sides[(first + offset) % len(sides)]
        samples[side].append(statistics.median(processes[side].submit(*call).result()))
    found = {}
    for side, own in samples.items():
        ratios = sorted(a / b for a, b in zip(samples[sides[0]], own, strict=True))
        found[side] = (
            f"{statistics.median(own) * 1e3:.2f} ms, "
            f"{statistics.median(ratios):.3f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )
    return found


def race(
    name: str, processes: dict[str, Any], batch: int, mode: str, rounds: int, details: bool
) -> None:
    """Prints each side's times for a token."""
    has_graph = mode == "compiled" and DEVICE == "cuda"
    wall = by_turns(processes, rounds, Side.wall_times, batch, mode)
    host = by_turns(processes, rounds, Side.host_times, batch, mode) if has_graph else {}
    gpu = {}
    stock = processes[SIDES[0]].submit(Side.logits, batch, mode).result()
    for side, process in processes.items():
        line = f"{name} batch {batch} {mode} {side}: wall {wall[side]}"
        kernels: dict[str, float] = {}
        if has_graph:
            kernels = process.submit(Side.gpu_times, batch, mode).result()
            gpu[side] = sum(kernels.values())
            line += f"; GPU {gpu[side] * 1e3:.3f} ms, {gpu[SIDES[0]] / gpu[side]:.3f}x"
            line += f"; host {host[side]}"
        if side == "bf16":  # Packed weights are other weights.
            logits = process.submit(Side.logits, batch, mode).result()
            line += f"; logits differ by {(logits - stock).std() / stock.std():.1%}"
        print(line, flush=True)
        if details:
            shares = process.submit(Side.host_shares, batch, mode).result()
            print("    host:", ", ".join(f"{who} {share:.1%}" for who, share in shares.items()))
            for kernel, seconds in itertools.islice(kernels.items(), 14):
                print(f"    {seconds * 1e6:6.0f} us {kernel:.120}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=("record", "race"))
    parser.add_argument("path", help="the sweep to write, or the release to race")
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--mode", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--side", nargs="+", default=SIDES[1:], help="bf16, or a packed format")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--layers", type=int, help="in place of each model's own number")
    parser.add_argument("--details", action="store_true", help="say where the time goes")
    arguments = parser.parse_args()
    if arguments.action == "record":
        models = [model_named(name, arguments.layers or 1) for name in arguments.model]
        with gemmery.record(arguments.path):
            for model, batch, mode in itertools.product(models, arguments.batch, arguments.mode):
                generate(model, batch, mode, id)
        return
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else DEVICE
    print(f"{device}, PyTorch {torch.__version__}, transformers {transformers.__version__}")
    context, sides = multiprocessing.get_context("spawn"), (SIDES[0], *arguments.side)
    processes = {
        x: {side: ProcessPoolExecutor(1, context) for side in sides} for x in arguments.model
    }
    settings = arguments.path, arguments.batch, arguments.mode
    prepared = [
        process.submit(Side.prepare, name, arguments.layers, side, *settings)
        for name, own in processes.items()
        for side, process in own.items()
    ]
    summaries = [each.result() for each in prepared]
    if arguments.details:
        print(*filter(None, summaries), sep="\n")
    for mode, batch, name in itertools.product(arguments.mode, arguments.batch, arguments.model):
        race(name, processes[name], batch, mode, arguments.rounds, arguments.details)


if __name__ == "__main__":
    main()
