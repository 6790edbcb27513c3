"""Attention's variants, each with its tensors, its check and its baseline."""

import functools

import numpy as np

from gemmery.calls.attention import HEAD_DIMS
from gemmery.contracts.cases import Shape
from gemmery.contracts.checker import Checker
from gemmery.contracts.operands import Array
from gemmery.contracts.operation import Operation
from gemmery.contracts.parameters import Parameter
from gemmery.contracts.signature import Scalar
from gemmery.operations.attention import hard_inputs
from gemmery.operations.attention.baseline import BACKENDS, through_backend
from gemmery.operations.attention.reference import reference, tolerance
from gemmery.operations.declared.functions import PyTorch
from gemmery.operations.declared.operation import declare_operation
from gemmery.operations.declared.tensors import Free, Tensor
from gemmery.operations.declared.variants import declare_variants
from gemmery.operations.pytorch import pytorch_name

_SIZES = ("batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim", "page_size")
# Every size but head_dim. The first case is round and the second odd. Then come lengths of 1,
# lengths on both sides of a tile, rows with no key, groups that do not divide a tile, and keys to
# split.
_EDGE_CASES = (
    (1, 4, 2, 128, 256, 64),
    (2, 3, 1, 37, 203, 16),
    (1, 1, 1, 1, 1, 8),
    (3, 2, 2, 129, 129, 128),
    (1, 2, 1, 127, 127, 256),
    (1, 1, 1, 193, 385, 48),
    (2, 2, 1, 200, 65, 32),
    (4, 7, 1, 10, 177, 16),
    (1, 66, 1, 2, 63, 8),
    (5, 4, 1, 1, 1025, 16),
)


def _flops(batch: int, heads: int, q_len: int, kv_len: int, head_dim: int, causal: bool) -> int:
    rows = min(q_len, kv_len)
    pairs = rows * kv_len - rows * (rows - 1) // 2 if causal else q_len * kv_len
    return 4 * batch * heads * pairs * head_dim


def _full_lengths(shape: Shape, kv_len: int) -> Array:
    """Kernels are timed on full caches. A hard input has other lengths."""
    return np.full(shape, kv_len)


def _shuffled_pages(random: np.random.Generator, shape: Shape) -> Array:
    return random.permutation(shape[0] * shape[1]).reshape(shape)


def _tensors(cache: str) -> list[Tensor]:
    queries = ("batch", "q_len", "heads", "head_dim")
    keys: tuple[str, ...] = ("batch", "kv_len", "kv_heads", "head_dim")
    of_the_cache = []
    if cache != "none":
        of_the_cache.append(Tensor("lengths", ("batch",), dtype="int32", fill=_full_lengths))
    if cache == "paged":
        pages = "ceil_div(kv_len, page_size)"
        keys = (Free(f"batch * {pages}"), "page_size", "kv_heads", "head_dim")
        table = ("batch", Free(pages))
        of_the_cache.append(Tensor("page_table", table, dtype="int32", fill=_shuffled_pages))
    return [
        Tensor("q", queries),
        Tensor("k", keys),
        # A masked weight is zero, and zero times a NaN within the length is still NaN.
        Tensor("v", keys, extremes=("large", "small")),
        *of_the_cache,
        Tensor("out", queries, role="out"),
        Tensor("lse", ("batch", "heads", "q_len"), role="out", dtype="fp32", optional=True),
    ]


def _name(head_dim: int, causal: bool, cache: str) -> str:
    """A variant's name. With a cache, the mask is an argument of the call and not in the name."""
    suffixes = {"none": "_causal" if causal else "", "contiguous": "_cached", "paged": "_paged"}
    return f"attention_h{head_dim}{suffixes[cache]}"


def _declare(head_dim: int, causal: bool, cache: str) -> Operation:
    """Declares one variant. With a cache the mask is a scalar, as it does not change the winner."""
    is_cached = cache != "none"
    sizes = _SIZES if cache == "paged" else _SIZES[:-1]
    with_mask = functools.partial(functools.partial, causal=causal)  # A scalar overrides this.
    operation = declare_operation(
        name=_name(head_dim, causal, cache),
        dtypes=("bf16", "fp16"),
        sizes=sizes,
        tensors=_tensors(cache),
        scalars=[Scalar("scale", head_dim**-0.5), *[Scalar("causal", True, "int32")] * is_cached],
        restrictions=(f"head_dim == {head_dim}", "kv_heads > 0 and heads % kv_heads == 0"),
        reference=PyTorch(with_mask(reference)) if pytorch_name() else with_mask(reference),
        tolerance=tolerance,
        hard_inputs=(*hard_inputs.OF_ANY_CALL, *hard_inputs.OF_A_CACHE * is_cached),
        extremes=("large", "small", "nan"),
        edge_cases=[
            dict(zip(sizes, (*case[:-1], head_dim, case[-1]), strict=False)) for case in _EDGE_CASES
        ],
        flops=with_mask(_flops),
        baseline=tuple(PyTorch(with_mask(through_backend, name)) for name in BACKENDS),
    )
    # Its tolerance is a proven bound, and its hard inputs are those that lie far from zero.
    operation.checker.is_users, operation.checker.distributions = False, Checker.distributions
    return operation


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
