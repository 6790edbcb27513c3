"""Whether the release or PyTorch runs a layer's attention, and the call itself."""

import functools
import math
from typing import Any, NamedTuple

import torch

from ..calls.attention import HEAD_DIMS, choose_variant, takes_masks
from ..pickles import library_from
from ..pytorch.gradients import DTYPE_NAMES
from ..pytorch.tracing import constant_when_compiling
from ..runtime.errors import DeviceError, UnsupportedError
from .masks import Bounds
from .products import computed_in, part_on

_MASK_WORDS = (":left", ":right", ":softcap", ":sinks", ":starts", ":uneven")


class Route(NamedTuple):
    cache: str  # the variant's, or "" if PyTorch runs the call
    reason: str = ""
    needs_lengths: bool = False  # as an older release's cache does


def _speedup(choices: list[Any], is_decode: bool, is_masked: bool) -> float | None:
    """The geometric mean over the tuned problems that are most like the call."""
    timed = [each for each in choices if each.get("speedup")]
    near = [each for each in timed if (each["q_len"] == 1) == is_decode] or timed
    alike = [x for x in near if any(w in x.get("sizes", "") for w in _MASK_WORDS) == is_masked]
    logs = [math.log(each["speedup"]) for each in alike or near]
    return math.exp(sum(logs) / len(logs)) if logs else None


@functools.lru_cache(maxsize=256)
def _routed(
    path: str,
    checksum: str,
    everywhere: bool,
    device: Any,
    dtype: Any,
    head_dim: int,
    kind: str,
    is_masked: bool,
    has_offsets: bool,
    group: int,
) -> Route:
    """`group` is the number of query heads for each head of keys."""
    try:
        part = part_on(library_from(path, checksum), device)
    except DeviceError:
        return Route("", f"the release does not run on {device}")
    if head_dim % 8 or head_dim > HEAD_DIMS[-1]:
        return Route("", f"its heads are {head_dim} wide, and not a multiple of 8 up to 256")
    name, is_decode = DTYPE_NAMES.get(dtype, ""), kind == "decode"
    caches = ("contiguous", "none") if is_decode else ("none", "contiguous")
    for cache in ("contiguous",) if has_offsets else caches:
        try:
            causal = None if is_decode else kind == "causal"
            kernel = choose_variant(part.binary, name, head_dim, causal, cache, None)
            break
        except UnsupportedError:
            continue
    else:
        what = (
            "attention with a cache, which padding needs," if has_offsets else f"{kind} attention"
        )
        return Route("", f"the release has no {what} of that width for {name or dtype}")
    if is_masked and not takes_masks(kernel):
        return Route("", "the release is older than masks; package it again")
    own = [x for x in part.choices if (x.get("operation"), x["dtype"]) == (kernel.operation, name)]
    speedup = 1 if everywhere else _speedup(own, is_decode, is_masked)
    if speedup is None:
        return Route("", f"no baseline ran for {kernel.operation}")
    # Given a mask, transformers copies the keys and values for each query head. The sweep's
    # baseline reads them once, and decoding takes as long as that reading does.
    if speedup * (group if is_decode and has_offsets else 1) < 1:
        return Route("", f"{kernel.operation} was slower ({speedup:.2f}x)")
    return Route(cache, "", cache == "contiguous" and not takes_masks(kernel))


@constant_when_compiling
def _routed_once(*arguments: Any) -> tuple[Any, ...]:
    return tuple(_routed(*arguments))


def route(library: Any, everywhere: bool, *call: Any) -> Route:
    """`call` has the arguments of `_routed` from the device on."""
    path, checksum = library._origin
    if torch.compiler.is_dynamo_compiling():
        return Route(*_routed_once(path, checksum, everywhere, *call))
    return _routed(path, checksum, everywhere, *call)


def kind_of(q: Any, causal: bool) -> str:
    return "decode" if q.shape[2] == 1 else "causal" if causal else "full"


def group_of(q: Any, k: Any) -> int:
    return int(q.shape[1]) // int(k.shape[1])


def attend(
    library: Any,
    everywhere: bool,
    tensors: tuple[Any, Any, Any, Any],
    bounds: Bounds,
    scale: float | None,
    softcap: float | None,
) -> Any:
    """Attends over q, k, v and the sinks, or returns why PyTorch must.

    The inputs are (batch, heads, tokens, head_dim), and the output has its tokens before its heads.
    """
    q, k, v, sinks = tensors
    causal, window_left, starts, lengths, q_offsets, _ = bounds
    has_offsets = not (starts is None and lengths is None and q_offsets is None)
    is_masked = has_offsets or sinks is not None
    if window_left >= 0 or softcap:  # Dynamo must decide this, even if the numbers are symbolic.
        is_masked = True
    dtype = computed_in(q)
    call = q.device, dtype, int(q.shape[3]), kind_of(q, causal), is_masked, has_offsets
    cache, reason, needs_lengths = route(library, everywhere, *call, group_of(q, k))
    if not cache:
        return reason
    if needs_lengths:
        lengths = q.new_full((q.shape[0],), k.shape[2], dtype=torch.int32)
    arrays = (q.to(dtype), k.to(dtype), v.to(dtype), sinks, starts, lengths, q_offsets, None)
    settings = (causal, scale, window_left, softcap, cache)
    return library._call("layer_attention", arrays, (7,), settings)[0]
