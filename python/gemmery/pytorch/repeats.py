"""Repeats a call at the least cost to the host, for layers, `run` and compiled code.

Routing a layer's call and finding its plan take longer than launching it. Both depend only on the
tensors' metadata, so the outcome is cached, and one guard in C++ tells whether it still holds.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ..runtime.plans import ALIGNMENT_BITS, plans
from .replays import Replay, write_replay
from .rules import autocast_dtype
from .tensors import PLAIN_TYPES

# Layers of one shape may differ in their strides, as Llama's query and output layers do.
_MOST_GUARDS_PER_KEY = 8
_UNKNOWN: Any = object()
# Dynamo's check of the tensors' types, dispatch keys, dtypes, devices, shapes and strides, and of
# whether they require grad.
_Guards = torch._C._dynamo.guards.TensorGuards
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_is_grad_enabled = torch.is_grad_enabled
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_function_mode_enabled = torch._C._is_torch_function_mode_enabled
_is_key_included = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_is_jit_tracing = torch._C._is_tracing
_is_functorch_active = torch._C._are_functorch_transforms_active


def has_active_mode() -> Any:
    """Whether a mode, a tracer or a transform in this thread expects to see each operator."""
    return (
        _count_dispatch_modes()
        or _is_function_mode_enabled()
        or _is_key_included(_PRE_DISPATCH)  # Its modes are on neither of those stacks.
        or _is_jit_tracing()
        or _is_functorch_active()
        or forward_ad._current_level >= 0
    )


def repeat(
    site: object,
    tensors: Sequence[Any],
    call: Callable[..., Any],
    *arguments: Any,
    scalars: tuple[Any, ...] = (),
) -> Any:
    """Returns `call(*arguments)`: a tensor, a list or tuple of them, or None. Dynamo traces this.

    What `call` does may depend only on `site`, the metadata of `tensors`, grad mode and autocast,
    though it may pass on `scalars`. If it returns None, or returns what one launch on `tensors` in
    their order wrote, later calls skip it.
    """
    if _is_dynamo_compiling() or type(first := tensors[0]) not in PLAIN_TYPES or has_active_mode():
        return call(*arguments)
    count = len(tensors)
    try:
        cast = _is_any_autocast_enabled() and autocast_dtype(first)
        key = (site, count, first.shape, tensors[count > 1].shape, _is_grad_enabled(), cast)
        for matches, replay in plans.by_key.get(key, ()):  # noqa: B007 (it is used below)
            if matches(*tensors):
                break
        else:
            replay = _UNKNOWN
    except (AttributeError, RuntimeError, TypeError):  # One is not a dense tensor.
        return call(*arguments)
    if replay is _UNKNOWN:
        return _call_and_remember(key, tensors, call, arguments)
    if replay is None:
        return None
    result = replay(tensors, scalars)
    return call(*arguments) if result is None else result


def _call_and_remember(
    key: Hashable, tensors: Sequence[Any], call: Callable[..., Any], arguments: Sequence[Any]
) -> Any:
    plans.last_launch = None
    result, replay = call(*arguments), None
    if not all(type(t) in PLAIN_TYPES and t.layout is torch.strided for t in tensors):
        return result
    if result is None or (replay := _replay_of(result, tensors)):
        guards = _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        plans.add(key, [(guards.check, replay), *plans.by_key.get(key, ())][:_MOST_GUARDS_PER_KEY])
    return result


def _replay_of(result: Any, tensors: Sequence[Any]) -> Replay | None:
    """How to repeat the last launch, if it used exactly these tensors and wrote this result."""
    kind = type(result) if type(result) in (list, tuple) else None
    results = result if kind else [result]
    if plans.last_launch is None or any(each.requires_grad for each in results):
        return None
    plan, addresses = plans.last_launch
    new = [position for position, *_ in plan.new]
    given = [at for at, address in enumerate(addresses) if address and at not in new]
    if (
        plan.copied
        or [addresses[position] for position in given] != [t.data_ptr() for t in tensors]
        or any(address & ALIGNMENT_BITS for address in addresses)
        or not all(addresses[position] for position in new)
        or any(position not in (*new, *given) for _, position, _ in plan.slots)
    ):
        return None
    looks = {
        (addresses[at], shape, strides, dtype): at for at, shape, strides, dtype, _ in plan.new
    }
    returned = []
    for each in results:
        same = [at for at, tensor in zip(given, tensors, strict=True) if tensor is each]
        if (look := (each.data_ptr(), tuple(each.shape), each.stride(), each.dtype)) in looks:
            same = [looks[look]]
        if len(same) != 1:
            return None
        returned += same
    return write_replay(plan, tensors[0].get_device(), given, returned, kind)
