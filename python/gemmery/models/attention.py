"""Runs Hugging Face's attention modules on the release. Dynamo traces this.

The modules look their function up by name, so the one for `sdpa` is wrapped. The wrapper passes on
the calls of every module that has no runner, and the model builds its masks as it always did.
"""

import functools
import math
import sys
from typing import Any

import torch
import torch.nn.functional as F

from ..calls.kernels import find_kernels
from ..pickles import PickledByName, library_from
from ..pytorch.custom_op import constant_when_compiling
from ..pytorch.gradients import DTYPE_NAMES
from ..runtime.errors import DeviceError
from .bytecode import forward_code, name_of
from .products import Router, computed_in, is_intercepted, is_served, part_on
from .summary import LayerUse

_IGNORED_TENSORS = (
    "position_ids",
    "cache_position",
)  # Models pass these on, and sdpa ignores them.
_HEAD_DIM_NAMES = ("head_dim", "attention_head_size", "head_size")
_SDPA = "transformers.integrations.sdpa_attention.sdpa_attention_forward"
_scaled_dot_product_attention = torch._C._nn.scaled_dot_product_attention
_ELSEWHERE = "it has a mask, as for padding or a static cache, or dropout or a gradient"


def is_attention(module: Any) -> bool:
    code = forward_code(module)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def head_dim_of(module: Any) -> int:
    """The module's head size, or 0 if it has none or several."""
    return next((getattr(module, name) for name in _HEAD_DIM_NAMES if hasattr(module, name)), 0)


def has_attention(library: Any) -> bool:
    return any(find_kernels(part.binary, "attention") for part in library._release.parts.values())


@functools.lru_cache(maxsize=256)
def _routed(
    path: str, checksum: str, everywhere: bool, device: Any, dtype: Any, head_dim: int, kind: str
) -> tuple[str, str]:
    """The operation for a decode, causal or full call, or else "" and the reason."""
    try:
        part = part_on(library_from(path, checksum), device)
    except DeviceError:
        return "", f"the release does not run on {device}"
    if head_dim not in (64, 128):
        return "", f"its heads are {head_dim} wide, and not 64 or 128"
    name = DTYPE_NAMES.get(dtype, "")
    cache = "contiguous" if kind == "decode" else "none"
    causal = None if kind == "decode" else kind == "causal"
    kernels = find_kernels(part.binary, "attention", head_dim=head_dim, causal=causal, cache=cache)
    if not (operation := next((each.operation for each in kernels if each.dtype == name), "")):
        return "", f"the release has no {kind} attention of that width for {name or dtype}"
    logs = [
        math.log(choice["speedup"])
        for choice in part.choices
        if (choice.get("operation"), choice["dtype"]) == (operation, name) and choice.get("speedup")
    ]
    if not logs and not everywhere:
        return "", f"no baseline ran for {operation}"
    if sum(logs) < 0 and not everywhere:
        return "", f"{operation} was slower ({math.exp(sum(logs) / len(logs)):.2f}x)"
    return operation, ""


@constant_when_compiling
def _routed_once(*arguments: Any) -> tuple[str, str]:
    return _routed(*arguments)


def _changes_the_scores(named: dict[str, Any]) -> bool:
    if named.get("softcap") is not None or named.get("dropout") or named.get("output_attentions"):
        return True
    return any([isinstance(x, torch.Tensor) for k, x in named.items() if k not in _IGNORED_TENSORS])  # noqa: C419


class AttentionRunner(PickledByName):
    def __init__(self, router: Router) -> None:
        self.router = router
        _wrap_sdpa()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a pickled runner, and wraps sdpa in the process that loads it."""
        vars(self).update(state)
        _wrap_sdpa()

    def _route(self, device: Any, dtype: Any, head_dim: int, kind: str) -> tuple[str, str]:
        routed = _routed_once if torch.compiler.is_dynamo_compiling() else _routed
        path, checksum = self.router.library._origin
        return routed(path, checksum, self.router.everywhere, device, dtype, head_dim, kind)

    def use(self, name: str, module: Any, like: Any) -> LayerUse:
        """The module's entry in the summary, for its weights' device and dtype, or `like`'s."""
        if not (head_dim := head_dim_of(module)):
            return LayerUse(name, "attention", (), "it does not say how wide its heads are")
        weight = next((p for p in module.parameters() if p.is_floating_point()), like)
        kind = "causal" if getattr(module, "is_causal", True) else "full"
        product = f"{kind} attention with heads of {head_dim}"
        chosen = getattr(getattr(module, "config", None), "_attn_implementation", "sdpa")
        if chosen != "sdpa":
            return LayerUse(name, product, (), f"the model's attention is {chosen}, and not sdpa")
        if not _wrap_sdpa():
            return LayerUse(name, product, (), "the program has registered an sdpa of its own")
        decode, prefill = (
            self._route(weight.device, weight.dtype, head_dim, each) for each in ("decode", kind)
        )
        first, last = 1 if decode[0] else 2, sys.maxsize if prefill[0] else 1
        rows = ((first, last),) if first <= last else ()
        reasons = dict.fromkeys(filter(None, (decode[1], prefill[1], rows and _ELSEWHERE)))
        return LayerUse(name, product, rows, "; or ".join(map(str, reasons)))

    def run(self, q: Any, k: Any, v: Any, causal: bool, scale: float | None) -> Any:
        """Attends over (batch, heads, tokens, head_dim), or returns None if PyTorch must."""
        if not (is_served(q) and is_served(k) and is_served(v)) or is_intercepted():
            return None
        if F.scaled_dot_product_attention is not _scaled_dot_product_attention:
            return None
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            return None
        dtype, (batch, heads, q_len, head_dim) = computed_in(q), q.shape
        if computed_in(k) != dtype or computed_in(v) != dtype or k.shape != v.shape:
            return None
        if k.dim() != 4 or not (q.numel() and k.numel()):
            return None
        if k.shape[0] != batch or heads % k.shape[1] or not (scale is None or scale > 0):
            return None
        kind = "decode" if q_len == 1 else "causal" if causal else "full"
        # PyTorch aligns its causal mask to the start, so the two agree only on a square.
        if kind == "causal" and k.shape[2] != q_len:
            return None
        if not self._route(q.device, dtype, int(head_dim), kind)[0]:
            return None
        lengths = q.new_full((batch,), k.shape[2], dtype=torch.int32) if kind == "decode" else None
        q, k, v = [x.to(dtype).transpose(1, 2) for x in (q, k, v)]
        return self.router.library.attention(q, k, v, kind == "causal", scale, lengths=lengths)


def _wrap_sdpa() -> bool:
    """Wraps transformers' own sdpa, and no other. Returns whether the wrapper is in use."""
    from transformers import AttentionInterface
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    sdpa = AttentionInterface()["sdpa"]

    def attend(
        module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *rest: Any, **named: Any
    ) -> Any:
        runner = getattr(module, "_gemmery", None)
        is_bare = attention_mask is None and not rest and not _changes_the_scores(named)
        if is_bare and isinstance(runner, AttentionRunner):
            causal = named.get("is_causal")
            causal = getattr(module, "is_causal", True) if causal is None else causal
            out = runner.run(query, key, value, causal, named.get("scaling"))
            if out is not None:
                return out, None
        return sdpa(module, query, key, value, attention_mask, *rest, **named)

    if name_of(sdpa) == _SDPA:
        AttentionInterface.register("sdpa", attend)
    return name_of(ALL_ATTENTION_FUNCTIONS["sdpa"]) == name_of(attend)
