"""Wraps the attention functions of Hugging Face's modules. Dynamo traces the wrappers.

The modules look their function up by name, so no `forward` is rewritten. A wrapper passes on the
calls of every module that has no runner.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .bytecode import forward_code, name_of
from .masks import mark_masks
from .sharing import attribute

_SDPA = "transformers.integrations.sdpa_attention.sdpa_attention_forward"
_EAGER = "eager_attention_forward"
# These models' eager attention has what sdpa lacks, and other models copy it. Each is listed with
# the attribute that a module of its kind has.
_CAPPED, _WITH_SINKS = ("gemma2", "attn_logit_softcapping"), ("gpt_oss", "sinks")
_IGNORED_TENSORS = ("position_ids", "cache_position")  # Models pass these on, to no effect.


class LayerCall(NamedTuple):
    """A call of an attention function. The tensors are (batch, heads, tokens, head_dim)."""

    q: Any
    k: Any
    v: Any
    mask: Any
    causal: bool  # whether it is causal if it has no mask
    scale: float | None
    softcap: float | None
    sinks: Any


observers: list[Callable[[Any, LayerCall], None]] = []  # Each is told of every module's calls.


def is_attention(module: Any) -> bool:
    code = forward_code(module)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def _is_plain(named: dict[str, Any], sinks: Any) -> bool:
    """Whether the call asks for nothing that the kernels lack, such as a bias or the weights."""
    if named.get("dropout") or named.get("output_attentions"):
        return False
    for key, value in named.items():
        if isinstance(value, torch.Tensor) and key not in _IGNORED_TENSORS and value is not sinks:
            return False
    return True


def _wrapped(function: Callable[..., Any], kind: str) -> Callable[..., Any]:
    """`kind` is "sdpa", or else the model whose eager attention the function equals."""

    def attend(
        module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *rest: Any, **named: Any
    ) -> Any:
        runner = attribute(module, "_gemmery")
        if (runner is not None or observers) and not rest:
            sinks = module.sinks if kind == "gpt_oss" else None
            causal: Any = False  # Eager attention follows its mask alone.
            if kind == "sdpa":
                causal = named.get("is_causal")
                causal = getattr(module, "is_causal", True) if causal is None else causal
            wants_weights = kind != "sdpa" and module.config.output_attentions
            if _is_plain(named, sinks) and not wants_weights:
                softcap = None if kind == "gpt_oss" else named.get("softcap")
                scale = named.get("scaling")
                call = LayerCall(query, key, value, attention_mask, causal, scale, softcap, sinks)
                for observe in observers:
                    observe(module, call)
                if hasattr(runner, "attend") and (out := runner.attend(call)) is not None:
                    return out, None
        return function(module, query, key, value, attention_mask, *rest, **named)

    return attend


def _is_wrapper(function: Any) -> bool:
    return name_of(function) == f"{__name__}._wrapped.<locals>.attend"


def wrap_sdpa() -> bool:
    """Wraps transformers' own sdpa, and no other. Returns whether the wrapper is in use."""
    from transformers import AttentionInterface
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    mark_masks()
    if name_of(sdpa := AttentionInterface()["sdpa"]) == _SDPA:
        AttentionInterface.register("sdpa", _wrapped(sdpa, "sdpa"))
    return _is_wrapper(ALL_ATTENTION_FUNCTIONS["sdpa"])


def _essence(function: Any) -> Any:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


@functools.cache
def _eager_essence(model: str) -> Any:
    modeling = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    function = getattr(modeling, _EAGER)
    if _is_wrapper(function):
        function = inspect.getclosurevars(function).nonlocals["function"]
    return _essence(function) if name_of(function).startswith("transformers.") else None


def eager_home(module: Any) -> str:
    """The Python module with this layer's eager attention, if that has a cap or sinks."""
    if all(getattr(module, name, None) is None for _, name in (_CAPPED, _WITH_SINKS)):
        return ""
    forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
    return str(forward.__globals__["__name__"])


def wrap_eager(home: str) -> bool:
    """Wraps that module's eager attention, if it is a known one. Returns whether it is wrapped."""
    mark_masks()
    names = vars(importlib.import_module(home))
    if (function := names.get(_EAGER)) and not _is_wrapper(function):
        for model, _ in (_CAPPED, _WITH_SINKS):
            if _essence(function) == _eager_essence(model):
                names[_EAGER] = _wrapped(function, model)
                break
    return _is_wrapper(names.get(_EAGER))
