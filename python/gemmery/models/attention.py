"""Runs Hugging Face's attention modules on the release. Dynamo traces this."""

import sys
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F

from ..calls.kernels import find_kernels
from ..pickles import PickledByName
from ..pytorch.repeats import repeat
from ..pytorch.tracing import is_exporting
from ..runtime.errors import UnsupportedError
from .attention_hooks import LayerCall, eager_home, is_attention, wrap_eager, wrap_sdpa
from .attention_routes import attend, group_of, kind_of, route
from .deferred_masks import attend_later, bounds_in_graph, edits_of
from .masks import HAS_NO_HOLES, Bounds, bounds_of
from .products import Router, computed_in, is_intercepted, is_served
from .summary import LayerUse

__all__ = ["AttentionRunner", "has_attention", "head_dim_of", "is_attention"]

_HEAD_DIM_NAMES = ("head_dim", "attention_head_size", "head_size")
_scaled_dot_product_attention = torch._C._nn.scaled_dot_product_attention
_is_compiling = torch.compiler.is_compiling
_ELSEWHERE = (
    "it has dropout, a gradient, a bias, or a mask that is not padding, causal or a window, "
    "such as one with holes or a custom 4-D one"
)
_CAUSAL, _FULL = Bounds(True), Bounds(False)


def head_dim_of(module: Any) -> int:
    """The module's head size, or 0 if it has none or several."""
    return next((getattr(module, name) for name in _HEAD_DIM_NAMES if hasattr(module, name)), 0)


def has_attention(library: Any) -> bool:
    return any(find_kernels(part.binary, "attention") for part in library._release.parts.values())


def is_well_formed(q: Any, k: Any, v: Any, sinks: Any, scale: float | None) -> bool:
    """Whether the kernels could compute the call, which must also need no gradient."""
    if not (is_served(q) and is_served(k) and is_served(v)) or q.dim() != 4 or k.dim() != 4:
        return False
    if torch.is_grad_enabled():
        if q.requires_grad or k.requires_grad or v.requires_grad:
            return False
        if sinks is not None and sinks.requires_grad:
            return False
    dtype, (batch, heads, _, head_dim) = computed_in(q), q.shape
    if computed_in(k) != dtype or computed_in(v) != dtype or k.shape != v.shape:
        return False
    if not (q.numel() and k.numel()) or k.shape[0] != batch or k.shape[3] != head_dim:
        return False
    return heads % k.shape[1] == 0 and (scale is None or scale > 0)


def fits(mask: Any, q: Any, k: Any) -> bool:
    """Whether the mask has one row for each query, which all the heads share."""
    return bool(mask.shape == (q.shape[0], 1, q.shape[2], k.shape[2]))


def without_a_mask(call: LayerCall) -> tuple[Any, Any, Bounds | None]:
    """The keys, the values and the bounds. PyTorch aligns its causal mask to the first key."""
    q, k, v, _, causal = call[:5]
    if not causal or (queries := q.shape[2]) == 1:
        return k, v, _FULL
    if k.shape[2] > queries:
        return k[:, :, :queries], v[:, :, :queries], _CAUSAL
    return k, v, _CAUSAL if k.shape[2] == queries else None


class AttentionRunner(PickledByName):
    """Serves one module. `declined` collects why PyTorch ran eager calls that had a mask."""

    def __init__(
        self, router: Router, module: Any = None, declined: dict[str, None] | None = None
    ) -> None:
        self.router, self.eager_home = router, eager_home(module)
        self.declined = {} if declined is None else declined
        self._wrap()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a pickled runner, and wraps attention in the process that loads it."""
        vars(self).update({"declined": {}, "eager_home": ""} | state)
        self._wrap()

    def identity(self) -> Hashable:
        return self.router.identity()

    def _wrap(self) -> tuple[bool, bool]:
        return wrap_sdpa(), bool(self.eager_home) and wrap_eager(self.eager_home)

    def use(self, name: str, module: Any, like: Any) -> LayerUse:
        """The module's entry in the summary, for its weights' device and dtype, or `like`'s."""
        if not (head_dim := head_dim_of(module)):
            return LayerUse(name, "attention", (), "it does not say how wide its heads are")
        weight = next((p for p in module.parameters() if p.is_floating_point()), like)
        kind = "causal" if getattr(module, "is_causal", True) else "full"
        product = f"{kind} attention with heads of {head_dim}"
        chosen = getattr(getattr(module, "config", None), "_attn_implementation", "sdpa")
        has_sdpa, has_eager = self._wrap()
        if chosen != "sdpa" and not (chosen == "eager" and has_eager):
            return LayerUse(name, product, (), f"the model's attention is {chosen}, and not sdpa")
        if chosen == "sdpa" and not has_sdpa:
            return LayerUse(name, product, (), "the program has registered an sdpa of its own")
        call = self.router.library, self.router.everywhere, weight.device, weight.dtype, head_dim
        group = getattr(module, "num_key_value_groups", 1)
        decode, prefill = (route(*call, x, has_eager, False, group) for x in ("decode", kind))
        masked = [route(*call, each, True, True, group) for each in ("decode", kind)]
        first, last = (
            1 if decode.cache or masked[0].cache else 2,
            sys.maxsize if prefill.cache else 1,
        )
        rows = ((first, last),) if first <= last else ()
        unmasked = "it decodes without a mask, and " * bool(decode.reason and masked[0].cache)
        reasons = dict.fromkeys((unmasked + decode.reason, prefill.reason))
        for _, reason, _ in masked if rows else ():
            if reason and reason not in reasons:
                reasons[f"it is padded or has a static cache, and {reason}"] = None
        reasons[_ELSEWHERE * bool(rows)] = None
        return LayerUse(name, product, rows, "; or ".join(filter(None, reasons)))

    def attend(self, call: LayerCall) -> Any:
        """The output, with its tokens before its heads, or None if PyTorch must run the call."""
        if F.scaled_dot_product_attention is not _scaled_dot_product_attention:
            return None
        q, k, v, mask, _, scale, softcap, sinks = call
        if sinks is not None:
            sinks = sinks.float()
        if _is_compiling():
            return self._trace(call, sinks)
        if mask is None:
            k, v, bounds = without_a_mask(call) if is_served(q) else (k, v, None)
        else:
            bounds = self._bounds_of(call)
        if bounds is None:
            return None
        causal, window_left, starts, lengths, q_offsets, _ = bounds
        tensors = [x for x in (q, k, v, sinks, starts, lengths, q_offsets) if x is not None]
        absent = sinks is None, starts is None, lengths is None
        site = self.router, causal, window_left, scale, softcap, absent
        try:
            return repeat(site, tensors, self._run, (q, k, v, sinks), bounds, scale, softcap)
        except UnsupportedError as error:  # A family of the user's may decline any call.
            self.declined[str(error)] = None
            return None

    def _run(self, tensors: Any, bounds: Bounds, scale: Any, softcap: Any) -> Any:
        q, k, v, sinks = tensors
        if is_intercepted() or not is_well_formed(q, k, v, sinks, scale):
            return None
        out = attend(self.router.library, self.router.everywhere, tensors, bounds, scale, softcap)
        return None if isinstance(out, str) else out

    def _could_run(self, call: LayerCall) -> bool:
        """Whether the call is worth the reading of its mask."""
        q, k, v, _, _, scale, _, sinks = call
        if is_intercepted() or not is_well_formed(q, k, v, sinks, scale):
            return False
        library, everywhere = self.router.library, self.router.everywhere
        start = library, everywhere, q.device, computed_in(q), int(q.shape[3]), kind_of(q, True)
        group = group_of(q, k)
        return bool(
            route(*start, True, True, group).cache or route(*start, True, False, group).cache
        )

    def _bounds_of(self, call: LayerCall) -> Bounds | None:
        q, k, _, mask = call[:4]
        if not hasattr(mask, "_gemmery_read") and not self._could_run(call):
            return None
        if isinstance(bounds := bounds_of(mask), str):
            self.declined[bounds] = None
            return None
        return bounds if fits(mask, q, k) else None

    def _trace(self, call: LayerCall, sinks: Any) -> Any:
        q, k, v, mask, _, scale, softcap, _ = call
        if mask is None:
            k, v, bounds = without_a_mask(call)
        elif (
            getattr(mask, "_gemmery_origin", None) is None or not fits(mask, q, k) or edits_of(mask)
        ):
            return None
        elif (bounds := getattr(mask, "_gemmery_bounds", None)) is None:
            if is_exporting() or not self._could_run(call):
                return None
            dtype, router = computed_in(q), self.router
            tensors = q.to(dtype), k.to(dtype), v.to(dtype), sinks
            return attend_later(router.library, router.everywhere, tensors, mask, scale, softcap)
        elif bounds is HAS_NO_HOLES:
            bounds = bounds_in_graph(mask)
        if not isinstance(bounds, Bounds):
            return None
        return self._run((q, k, v, sinks), bounds, scale, softcap)
