"""Reads transformers' attention masks as the kernels' bounds. Dynamo traces the wrappers.

The masks stay what transformers would make, so PyTorch can take over any call. A mask's values are
read once for all the layers. These attributes of the mask carry what is known about it:

- `_gemmery_origin` says that transformers made it, in "eager" or in "traced" code.
- `_gemmery_read` has its version, and what `read_mask` found at that version.
- `_gemmery_bounds` has a reading that compiled code, which sees no values, may rely on.
"""

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch

from .bytecode import name_of

MAKERS = "transformers.masking_utils"
HAS_NO_HOLES = True  # what compiled code is told of a mask for one query, in place of its bounds
_FOREIGN = "the mask is not one that transformers made"
_CAPTURED = "a graph was being captured, so the mask could not be checked"
_HOLES = "the mask has holes"
_NO_BAND = "the mask is neither causal nor a window, as with chunks, a prefix or packed positions"
_BIASED = "the mask adds a bias"
# This is true while an accelerated model's `generate` makes masks from padding that is known to be
# all on the left. A causal or windowed mask for one query then has no holes.
padded_on_the_left = ContextVar("padded_on_the_left", default=False)


class Bounds(NamedTuple):
    """A mask, as the arguments of `Library.attention` that have these names."""

    causal: bool
    window_left: int = -1
    starts: Any = None
    lengths: Any = None
    q_offsets: Any = None
    is_uneven: bool = False  # whether the sequences of a prefill differ in length


def is_capturing(tensor: Any) -> bool:
    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _on_device(values: Any, mask: Any) -> Any:
    return torch.tensor(values.astype(np.int32), device=mask.device)


def _spans(seen: Any) -> tuple[Any, Any] | None:
    """The start and the end of each row's one run of keys, or None if a row has several."""
    starts = seen.argmax(axis=1)
    runs = np.count_nonzero(seen[:, 1:] > seen[:, :-1]) + np.count_nonzero(seen[:, 0])
    counts = np.bitwise_count(np.packbits(seen, axis=1)).sum(axis=1, dtype=np.int64)
    return (starts, starts + counts) if runs == np.count_nonzero(counts) else None


def read_mask(mask: Any) -> Bounds | str:
    """The bounds that equal a mask of (batch, 1, queries, keys), or else why there are none.

    This waits for the device.
    """
    if is_capturing(mask) or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
        return _CAPTURED
    seen = mask[:, 0]
    if seen.dtype != torch.bool:
        seen, is_hidden = seen == 0, seen <= torch.finfo(seen.dtype).min
        if not (seen | is_hidden).all():
            return _BIASED
    if seen.shape[1] > 1:
        return _read_band(seen)
    if not (spans := _spans(seen.cpu().numpy()[:, 0])):
        return _HOLES
    return Bounds(False, -1, *(_on_device(each, mask) for each in spans))


def _read_band(seen: Any) -> Bounds | str:
    """Finds the narrowest band and spans that hold the mask, and checks that it fills them."""
    _, queries, keys = seen.shape
    (is_key_seen, first_query), (sees_any, first_key) = seen.max(dim=1), seen.max(dim=2)
    found = torch.cat([is_key_seen, first_query, sees_any, first_key], dim=1).cpu().numpy()
    is_seen, first_query, sees_any, first_key = np.split(found, np.cumsum([keys, keys, queries]), 1)
    if not (spans := _spans(is_seen > 0)):
        return _HOLES
    # The band's edges are the largest and the least difference of a key's index and a query's.
    upper = int((np.arange(keys) - first_query).max(where=is_seen > 0, initial=-queries))
    lower = int((first_key - np.arange(queries)).min(where=sees_any > 0, initial=keys))
    starts, lengths = spans
    has_window = lower + queries - 1 > starts.min(where=lengths > starts, initial=keys)
    is_banded = bool(has_window or upper < lengths.max() - 1)
    filled = is_key_seen[:, None]
    if is_banded:
        filled = filled & seen.new_ones((queries, keys)).tril_(upper).triu_(lower)
    if not torch.equal(seen, filled.expand_as(seen)):
        return _NO_BAND
    is_placed = is_banded and (lengths - queries != upper).any()
    return Bounds(
        is_banded,
        upper - lower if has_window and upper >= lower else -1,
        _on_device(starts, seen) if starts.any() else None,
        _on_device(lengths, seen) if (lengths < keys).any() else None,
        _on_device(np.full_like(starts, upper), seen) if is_placed else None,
        bool(np.ptp(lengths - starts)),
    )


def bounds_of(mask: Any) -> Bounds | str:
    """What `read_mask` gives, from an earlier layer's reading if the mask has not changed since."""
    if type(mask) is not torch.Tensor or "_gemmery_origin" not in vars(mask) or mask.is_inference():
        return _FOREIGN
    stamp, read = (mask._version, mask.data_ptr()), vars(mask).get("_gemmery_read")
    if read is None or read[0] != stamp:
        read = mask._gemmery_read = stamp, read_mask(mask)
    return read[1]  # type: ignore[no-any-return]


def _stated_bounds(mask: Any, named: dict[str, Any], causal: Any, full: Any) -> Bounds | None:
    """The bounds of a mask that its arguments decide: an unpadded, causal or full one."""
    function = named.get("mask_function")
    if named.get("attention_mask") is not None or not (function is causal or function is full):
        return None
    if function is full:
        return Bounds(False)
    offset = named.get("q_offset", 0) - named.get("kv_offset", 0)
    if not isinstance(offset, torch.Tensor) and offset == mask.shape[3] - mask.shape[2]:
        return Bounds(True)
    return Bounds(True, q_offsets=(mask.new_zeros(mask.shape[0], dtype=torch.int32) + offset).int())


def _codes_of(function: Any) -> list[Any]:
    """The code of a mask function, and of those that transformers combined to make it."""
    held = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    parts = [part for each in held if type(each) is tuple for part in each]
    return [getattr(each, "__code__", None) for each in (function, *parts)]


def _causal_step(named: dict[str, Any]) -> Any:
    """What transformers' `sdpa_mask` gives for one causal query, in a third of the operations."""
    seen = torch.arange(keys := named["kv_length"], device=named["device"]) <= named["q_offset"]
    if (padding := named["attention_mask"]) is None:
        return seen.expand(named["batch_size"], 1, 1, keys)
    padding = torch.constant_pad_nd(padding, (0, keys - padding.shape[1]))
    return (padding & seen).view(-1, 1, 1, keys)


def _marking(make: Callable[..., Any], is_sdpa: bool) -> Callable[..., Any]:
    makers = sys.modules[MAKERS]
    causal, full = makers.causal_mask_function, makers.bidirectional_mask_function
    window = _codes_of(makers.sliding_window_causal_mask_function(1))

    def make_for_a_step(named: dict[str, Any]) -> Any:
        function = named.get("mask_function")
        is_usual = is_sdpa and function is causal and named.get("allow_is_causal_skip") is False
        mask = _causal_step(named) if is_usual and not named["kv_offset"] else make(**named)
        if mask is not None and (function is causal or _codes_of(function) == window):
            mask._gemmery_bounds = HAS_NO_HOLES
        return mask

    def make_and_mark(*arguments: Any, **named: Any) -> Any:
        is_traced = torch.compiler.is_compiling()
        if not is_traced and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # An inference tensor has no version to check.
                return make_and_mark(*arguments, **named)
        if not (is_traced or arguments) and padded_on_the_left.get() and named.get("q_length") == 1:
            mask = make_for_a_step(named)
        else:
            mask = make(*arguments, **named)
        if mask is None or arguments:
            return mask
        mask._gemmery_origin = "traced" if is_traced else "eager"
        if is_traced:
            mask._gemmery_bounds = _stated_bounds(mask, named, causal, full)
        elif is_capturing(mask) and (stated := _stated_bounds(mask, named, causal, full)):
            mask._gemmery_read = (mask._version, mask.data_ptr()), stated
        return mask

    return make_and_mark


def mark_masks() -> None:
    """Wraps transformers' own makers of masks for sdpa and for eager attention, and no others."""
    from transformers import AttentionMaskInterface

    for name in ("sdpa", "eager"):
        if name_of(inspect.unwrap(make := AttentionMaskInterface()[name])).startswith(MAKERS):
            AttentionMaskInterface.register(name, _marking(make, name == "sdpa"))
