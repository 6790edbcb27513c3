"""Attention's variants, each with its tensors, its check and its baseline."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from gemmery.calls.attention import HEAD_DIMS
from gemmery.contracts.cases import Case, Shape
from gemmery.contracts.operands import Array
from gemmery.contracts.operation import Baseline, Operation
from gemmery.contracts.parameters import Parameter
from gemmery.contracts.signature import Scalar
from gemmery.operations.attention import hard_inputs
from gemmery.operations.attention.baseline import BACKENDS, plan_cudnn, through_backend, unfused
from gemmery.operations.attention.checker import AttentionChecker
from gemmery.operations.attention.features import Features
from gemmery.operations.attention.reference import reference, tolerance
from gemmery.operations.attention.signature import AttentionSignature
from gemmery.operations.declared.functions import PyTorch
from gemmery.operations.declared.operation import SOURCE_FILES, Declared
from gemmery.operations.declared.tensors import Free, Tensor, Uniform
from gemmery.operations.declared.variants import declare_variants
from gemmery.operations.pytorch import pytorch_name

_SIZES = ("batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim", "page_size")


@dataclass(eq=False)
class _Variant(Declared):
    """Counts only the keys that the mask lets queries see."""

    _checker: AttentionChecker

    def flops(self, case: Case) -> int:
        sequences = self._checker.signature.sequences(case)
        pairs = sum(int((each.ends - each.firsts).sum()) for each in sequences)
        return 4 * case.heads * pairs * case.head_dim

    def bytes_moved(self, case: Case) -> int:
        signature = self._checker.signature
        keys = sum(len(each.keys) for each in signature.sequences(case))
        others = (each.bytes for each in signature.operands(case) if each.name not in ("k", "v"))
        return 4 * keys * case.kv_heads * case.head_dim + sum(others)

    least_bytes_moved = bytes_moved

    @property
    def baselines(self) -> Mapping[str, Baseline]:
        found = super().baselines
        return {**found, "nvidia": replace(found["nvidia"], warm_up=self._warm_up)}

    def _warm_up(self, case: Case) -> Callable[[], object]:
        return functools.partial(plan_cudnn, case, self._checker.arguments(case, ())["causal"])


def _shuffled_pages(random: np.random.Generator, shape: Shape) -> Array:
    return random.permutation(shape[0] * shape[1]).reshape(shape)


def _tensors(cache: str) -> tuple[Tensor, ...]:
    """The operands. Packed tokens come as a batch of 1, so the sequences' number is free."""

    def integers(name: str, extent: str = "batch", optional: bool = True) -> Tensor:
        return Tensor(name, (Free(extent),), dtype="int32", optional=optional)

    queries = ("batch", "q_len", "heads", "head_dim")
    keys: tuple[str, ...] = (Free("batch"), "kv_len", "kv_heads", "head_dim")
    of_the_cache, last = [], [integers("cu_seqlens_k", "batch + 1")]
    if cache != "none":
        of_the_cache = [integers("lengths", optional=cache != "paged")]
        last = [integers("starts"), integers("q_offsets")]
    if cache == "paged":
        pages = "ceil_div(kv_len, page_size)"
        keys = (Free(f"batch * {pages}"), "page_size", "kv_heads", "head_dim")
        table = (Free("batch"), Free(pages))
        of_the_cache.append(Tensor("page_table", table, dtype="int32", fill=_shuffled_pages))
    return (
        Tensor("q", queries),
        Tensor("k", keys),
        # A masked weight is zero, and zero times a NaN within the length is still NaN.
        Tensor("v", keys, extremes=("large", "small")),
        *of_the_cache,
        Tensor("out", queries, role="out"),
        Tensor("lse", ("batch", "heads", "q_len"), role="out", dtype="fp32", optional=True),
        Tensor("sinks", ("heads",), dtype="fp32", fill=Uniform(-2, 4), optional=True),
        integers("cu_seqlens_q", "batch + 1"),
        *last,
    )


def _scalars(head_dim: int, is_cached: bool) -> tuple[Scalar, ...]:
    """A span counts the keys seen on one side, with the query's own. A zero turns each one off."""
    return (
        Scalar("scale", head_dim**-0.5),
        *[Scalar("causal", True, "int32")] * is_cached,
        Scalar("left_span", 0, "int32", others=()),
        Scalar("right_span", 0, "int32", others=()),
        Scalar("softcap", 0.0, others=()),
    )


def _declare(head_dim: int, causal: bool, cache: str) -> Operation:
    """Declares one variant. With a cache the mask is a scalar, and so is not in the name."""
    suffixes = {"none": "_causal" if causal else "", "contiguous": "_cached", "paged": "_paged"}
    signature = AttentionSignature(
        name=f"attention_h{head_dim}{suffixes[cache]}",
        sizes=_SIZES if cache == "paged" else _SIZES[:-1],
        tensors=_tensors(cache),
        scalars=_scalars(head_dim, cache != "none"),
        restrictions=(
            f"0 < head_dim and head_dim <= {head_dim} and head_dim % 8 == 0",
            "kv_heads > 0 and heads % kv_heads == 0",
        ),
        extremes=("large", "small", "nan"),
        head_dim=head_dim,
        causal=causal,
        cache=cache,
    )
    hardeners = tuple(hard_inputs.of_a_case(True, Features(packed=True, sinks=True)))
    checker = AttentionChecker(
        signature, PyTorch(reference) if pytorch_name() else reference, tolerance, hardeners, ()
    )
    fused = (PyTorch(functools.partial(through_backend, name)) for name in BACKENDS)
    peers = (*fused, PyTorch(unfused))
    files = (*SOURCE_FILES, "operations/attention/*.py")
    return _Variant(signature.name, ("bf16", "fp16"), checker, None, peers, files)


ATTENTION = declare_variants(
    name="attention",
    parameters=(
        Parameter("head_dim", choices=HEAD_DIMS),
        Parameter("causal", default=False, choices=(False, True)),
        Parameter("cache", default="none", choices=("none", "contiguous", "paged")),
    ),
    declare=_declare,
    size_defaults={"page_size": 16},
)
ATTENTION.source_digest = "attention"  # so that an edit to a family.py does not verify again
