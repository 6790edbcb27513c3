"""Tells compiled code about the masks that `generate` makes for a static cache.

Reading a mask waits for the GPU, which then idles, so a step of decoding reads nothing. Its mask is
a band that the padding cuts, and padding that is all on the left stays so as `generate` adds its
tokens. Such a mask has no holes, and the compiled graph finds its bounds.

The attribute `_gemmery_padding` of a 2-D mask that `generate` extended has its version, and whether
its padding is all on the left, or None until that is read.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..pickles import PickledByName
from .bytecode import name_of
from .classes import original_class
from .masks import HAS_NO_HOLES, MAKERS, Bounds, bounds_of, is_capturing, padded_on_the_left

_HOOK = "create_masks_for_generate"
_EXTEND = "_update_model_kwargs_for_generation"


def _is_hooked(model: Any) -> bool:
    return isinstance(vars(model).get(_HOOK), GenerationMasks)


def _finding(padding: Any) -> tuple[int, bool | None] | None:
    """The attribute `_gemmery_padding`, unless the mask has changed since it was set."""
    found = getattr(padding, "_gemmery_padding", None)
    return found if found and not padding.is_inference() and found[0] == padding._version else None


def _is_padded_on_the_left(padding: Any) -> bool:
    """Whether that is known of a 2-D mask. Only the first step of a generation reads it."""
    if padding is None:
        return True
    if not (found := _finding(padding)):
        return False
    if found[1] is None and not is_capturing(padding):
        is_token = padding.bool()
        is_left = bool((is_token[:, 1:] >= is_token[:, :-1]).all())
        found = padding._gemmery_padding = found[0], is_left
    return bool(found[1])


def _passing_on_findings(extend: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(extend)
    def extend_and_mark(
        model: Any, outputs: Any, model_kwargs: Any, *rest: Any, **named: Any
    ) -> Any:
        if not _is_hooked(model) or torch.compiler.is_compiling():
            return extend(model, outputs, model_kwargs, *rest, **named)
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # An inference tensor has no version to check.
                return extend_and_mark(model, outputs, model_kwargs, *rest, **named)
        before = model_kwargs.get("attention_mask")
        model_kwargs = extend(model, outputs, model_kwargs, *rest, **named)
        if (after := model_kwargs.get("attention_mask")) is not before:
            found = _finding(before)
            after._gemmery_padding = after._version, found and found[1]
        return model_kwargs

    return extend_and_mark


@functools.cache
def _follow_padding() -> None:
    """Wraps transformers' own function that adds a token to the 2-D mask, and no other."""
    from transformers import GenerationMixin

    extend: Any = getattr(GenerationMixin, _EXTEND, None)
    if name_of(extend).startswith("transformers."):
        setattr(GenerationMixin, _EXTEND, _passing_on_findings(extend))


class GenerationMasks(PickledByName):
    """Makes the masks as the model would, and gives each its `_gemmery_bounds`."""

    def __init__(self, model_class: type) -> None:
        self.model_class = model_class

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        own = getattr(self.model_class, _HOOK, None)
        make = own or getattr(sys.modules[MAKERS], _HOOK)
        if torch.compiler.is_compiling():
            return make(*arguments, **named)
        _follow_padding()
        # A model's own maker may use another padding than the one that it was given.
        is_left = not (own or arguments) and _is_padded_on_the_left(named.get("attention_mask"))
        token = padded_on_the_left.set(is_left)
        try:
            masks = make(*arguments, **named)
        finally:
            padded_on_the_left.reset(token)
        if isinstance(masks, dict):
            return {kind: _with_bounds(mask) for kind, mask in masks.items()}
        return _with_bounds(masks)


def _with_bounds(mask: Any) -> Any:
    if type(mask) is not torch.Tensor or "_gemmery_origin" not in (known := vars(mask)):
        return mask
    if not mask.is_contiguous():  # Otherwise `generate` would pass on a copy.
        with torch.inference_mode(False):
            mask = mask.contiguous()
        vars(mask).update(known)
    if known.get("_gemmery_bounds") is not HAS_NO_HOLES:
        bounds = bounds_of(mask)
        # Every step of decoding is told the same, so that it is compiled once.
        is_step = mask.shape[2] == 1 and isinstance(bounds, Bounds)
        mask._gemmery_bounds = HAS_NO_HOLES if is_step else bounds
    return mask


def hook_generation(model: Any) -> bool:
    """Gives a model that can generate the hook through which `generate` makes its masks."""
    if MAKERS not in sys.modules or not hasattr(type(model), "prepare_inputs_for_generation"):
        return False
    if isinstance(inspect.getattr_static(model, _HOOK, None), staticmethod | None):
        vars(model)[_HOOK] = GenerationMasks(original_class(model))
    return _HOOK in vars(model)


def unhook_generation(model: Any) -> None:
    if _is_hooked(model):
        del vars(model)[_HOOK]
