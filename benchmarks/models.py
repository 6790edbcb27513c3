"""Whole models with random weights, accelerated and not, in the same mode and by turns.

    python benchmarks/models.py record models.yaml
    scons sweep=models.yaml package
    python benchmarks/models.py race build/sm_90a/models/release

For 4-bit weights against PyTorch's bf16, race the release of `scons sweep=quantized package` with
`--only llama3_8b_decode_1x1 --layers 32 --quantize int4_g128`.

It runs on the cpu where there is no GPU, without CUDA graphs. `--layers` makes that bearable.
"""

import argparse
import copy
import fnmatch
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

import gemmery
from graph_timing import ROUNDS, Work, captured, microseconds_by_turns

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CACHED_TOKENS = 1024
ERROR_SAMPLES = 8
CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama3_8b": ("llama", {
        "num_hidden_layers": 8, "hidden_size": 4096, "intermediate_size": 14336,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
    }),
    "qwen2.5_0.5b": ("qwen2", {
        "num_hidden_layers": 24, "hidden_size": 896, "intermediate_size": 4864,
        "num_attention_heads": 14, "num_key_value_heads": 2, "vocab_size": 151936,
        "tie_word_embeddings": True,
    }),
    "bert_base": ("bert", {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}),
}  # fmt: skip


@dataclass(frozen=True)
class Case:
    model: str
    kind: str  # decode, prefill, encode or train
    batch: int
    tokens: int = 1

    def __str__(self) -> str:
        return f"{self.model}_{self.kind}_{self.batch}x{self.tokens}"


CASES = (
    *(Case(model, "decode", batch) for model in ("llama3_8b", "qwen2.5_0.5b") for batch in (1, 16)),
    Case("llama3_8b", "prefill", 1, 2048),
    *(Case("bert_base", "encode", batch, 128) for batch in (1, 32)),
    Case("bert_base", "train", 32, 128),
    Case("llama3_8b", "train", 1, 2048),
)


# Under torch.compile, transformers builds a mask even where nothing is masked, which slows
# PyTorch's attention. It builds none for a name that it does not know.
transformers.AttentionInterface.register("unmasked", transformers.AttentionInterface()["sdpa"])


class SteadyCache(transformers.DynamicCache):  # type: ignore[misc]
    """Each step overwrites the last token, so that every replay does the same work."""

    def __init__(self, config: Any, batch: int, dtype: Any) -> None:
        super().__init__()
        head_dim = config.hidden_size // config.num_attention_heads
        shape = (batch, config.num_key_value_heads, CACHED_TOKENS, head_dim)
        self.held = []
        for layer in range(config.num_hidden_layers):
            keys, values = (torch.randn(shape, device=DEVICE).bfloat16().to(dtype) for _ in "kv")
            super().update(keys[:, :, :-1], values[:, :, :-1], layer)
            self.held.append((keys, values))

    def update(self, keys: Any, values: Any, layer: int, *_: Any, **__: Any) -> Any:
        self.held[layer][0][:, :, -1:] = keys
        self.held[layer][1][:, :, -1:] = values
        return self.held[layer]


def model_for(case: Case, layers: int | None) -> Any:
    """A model that trains keeps fp32 weights, under autocast, and has no output layer."""
    kind, sizes = CONFIGS[case.model]
    if kind == "llama" and case.kind == "train":
        sizes = sizes | {"num_hidden_layers": 2, "vocab_size": 1000, "use_cache": False}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    if layers:
        config = transformers.AutoConfig.for_model(kind, **sizes | {"num_hidden_layers": layers})
    maker = (
        transformers.AutoModel
        if kind == "bert" or case.kind == "train"
        else transformers.AutoModelForCausalLM
    )
    with torch.device(DEVICE):
        dtype = torch.float32 if case.kind == "train" else torch.bfloat16
        return maker.from_config(config, dtype=dtype, attn_implementation="unmasked").train(
            case.kind == "train"
        )


def step_of(
    case: Case, model: Any, forward: Any = None, exact: bool = False, seed: int = 0
) -> Callable[[], Any]:
    """It gives the outputs, or the first MLP's gradient. Each model gets the same inputs."""
    torch.manual_seed(seed)
    forward = model if forward is None else forward
    ids = torch.randint(1000, (case.batch, case.tokens), device=DEVICE)
    named: dict[str, Any] = {}
    if case.kind == "decode":
        named = {"past_key_values": SteadyCache(model.config, case.batch, model.dtype)}
    elif case.kind == "prefill":
        named = {"use_cache": False, "logits_to_keep": 1}
    if case.kind != "train":
        return torch.no_grad()(lambda: forward(ids, **named)[0])  # type: ignore[no-any-return]
    first = next(p for p in model.parameters() if len(p) == model.config.intermediate_size)
    direction = torch.randn(model.config.hidden_size, device=DEVICE)

    def train() -> Any:
        model.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=not exact):
            loss = (forward(ids)[0] * direction).mean()
        loss.backward()
        return first.grad

    return train


def _microseconds_on_the_cpu(works: Sequence[Work]) -> list[float]:
    def once(work: Work) -> float:
        began = time.perf_counter()
        work()
        return (time.perf_counter() - began) * 1e6

    rounds = [[once(work) for work in works] for _ in range(ROUNDS)]
    return [statistics.median(own) for own in zip(*rounds, strict=True)]


def _take_rounded_weights(theirs: Any, ours: Any, library: gemmery.Library) -> None:
    """Both sides then compute the same function, so that their errors can be compared."""
    for name, layer in ours.named_modules():
        if hasattr(layer, "packed_weight"):
            identity = torch.eye(layer.in_features, dtype=theirs.dtype, device=DEVICE)
            theirs.get_submodule(name).weight.data.copy_(library.linear(identity, layer.weight).T)


def _errors_against_fp32(case: Case, *models: Any) -> list[float]:
    """One token's error varies by a tenth, so each is a mean over several inputs."""
    exact, errors = copy.deepcopy(models[-1]).float(), []
    for seed in range(ERROR_SAMPLES):
        truth = step_of(case, exact, exact=True, seed=seed)()
        found = (step_of(case, model, seed=seed)() for model in models)
        errors.append([float((each - truth).norm() / truth.norm()) for each in found])
    return [statistics.mean(own) for own in zip(*errors, strict=True)]


def race(
    case: Case, theirs: Any, library: gemmery.Library, modes: Sequence[str], quantize: str | None
) -> None:
    ours = copy.deepcopy(theirs)
    summary = gemmery.accelerate(ours, library, quantize=quantize)
    _take_rounded_weights(theirs, ours, library)
    errors = _errors_against_fp32(case, ours, theirs)
    print(
        f"{case}: {len(summary.accelerated)} layers are the release's. "
        "The error against fp32 is {:.5f}, and PyTorch's {:.5f}.".format(*errors)
    )
    by_turns = microseconds_by_turns if DEVICE == "cuda" else _microseconds_on_the_cpu
    torch.compiler.reset()
    compiled = functools.partial(torch.compile, fullgraph=True, dynamic=False)
    for mode in modes[:1] if case.kind == "train" else modes:
        steps = [step_of(case, m, m if mode == "eager" else compiled(m)) for m in (ours, theirs)]
        for step in steps:
            step()
        time, their_time = by_turns([*map(captured, steps)] if mode == "graph" else steps)
        print(f"  {mode}: {time:.0f} us, and PyTorch {their_time:.0f}: {their_time / time:.3f}x")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=("record", "race"))
    parser.add_argument("path", help="the sweep to write, or the release to race")
    parser.add_argument("--only", default="*", help=f"a glob on names such as {CASES[0]}")
    parser.add_argument("--layers", type=int, help="in place of each model's own number")
    parser.add_argument("--quantize", help="a format to which our side's weights are rounded")
    arguments = parser.parse_args()
    cases = [case for case in CASES if fnmatch.fnmatch(str(case), arguments.only)]
    if arguments.action == "record":
        with gemmery.record(arguments.path):
            for case in cases:
                step_of(case, model_for(case, arguments.layers))()
        return
    library = gemmery.load(arguments.path)
    modes = ("eager", "compiled", "graph") if DEVICE == "cuda" else ("eager", "compiled")
    print(f"On {DEVICE}, with PyTorch {torch.__version__}, transformers {transformers.__version__}")
    for case in cases:
        race(case, model_for(case, arguments.layers), library, modes, arguments.quantize)


if __name__ == "__main__":
    main()
