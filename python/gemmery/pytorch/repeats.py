"""Repeats a call at the least cost to the host, for a model's layers and for compiled code.

Routing a layer's call and finding its plan take longer than launching it. Both depend only on the
tensors' metadata, so the outcome is cached, and one guard in C++ tells whether it still holds.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ..runtime.plans import ALIGNMENT_BITS, Plan, plans
from .rules import autocast_dtype
from .tensors import PLAIN_TYPES, launch_plan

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


def repeat(site: object, tensors: Sequence[Any], call: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `call(*arguments)`, which is a new tensor or None. Dynamo traces this.

    What `call` does may depend only on `site`, the metadata of `tensors`, grad mode and autocast.
    If it returns None, or makes one launch on `tensors` in order, later calls skip it.
    """
    if _is_dynamo_compiling() or type(first := tensors[0]) not in PLAIN_TYPES or has_active_mode():
        return call(*arguments)
    count, plan = len(tensors), _UNKNOWN
    try:
        cast = _is_any_autocast_enabled() and autocast_dtype(first)
        key = (site, count, first.shape, tensors[count > 1].shape, _is_grad_enabled(), cast)
        for matches, outcome in plans.by_key.get(key, ()):
            if matches(*tensors):
                plan = outcome
                break
    except (AttributeError, RuntimeError, TypeError):  # One is not a dense tensor.
        return call(*arguments)
    if plan is _UNKNOWN:
        return _call_and_remember(key, tensors, call, arguments)
    if plan is None:
        return None
    addresses = [0]
    for tensor in tensors:
        if not (address := tensor.data_ptr()) or address & ALIGNMENT_BITS:
            return call(*arguments)
        addresses.append(address)
    return launch_plan(plan, first.get_device(), addresses)[0]


def _call_and_remember(
    key: Hashable, tensors: Sequence[Any], call: Callable[..., Any], arguments: Sequence[Any]
) -> Any:
    plans.last_launch = None
    result, plan = call(*arguments), None
    if not all(type(t) in PLAIN_TYPES and t.layout is torch.strided for t in tensors):
        return result
    if result is None or (plan := _plan_behind(result, tensors)):
        guards = _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        plans.add(key, [(guards.check, plan), *plans.by_key.get(key, ())][:_MOST_GUARDS_PER_KEY])
    return result


def _plan_behind(result: Any, tensors: Sequence[Any]) -> Plan | None:
    """The last launch's plan, renumbered for (result, *tensors), if it used exactly those."""
    if plans.last_launch is None or result.requires_grad:
        return None
    plan, addresses = plans.last_launch
    used = [position for position, address in enumerate(addresses) if address]
    like = (tuple(result.shape), result.stride(), result.dtype)
    if (
        plan.copied
        or [addresses[position] for position in used] != [t.data_ptr() for t in (*tensors, result)]
        or plan.new != [(used[-1], *like, False)]
        or any(address & ALIGNMENT_BITS for address in addresses)
    ):
        return None
    renumbered, order = copy.copy(plan), [used[-1], *used[:-1]]
    renumbered.slots = [(slot, order.index(at), offset) for slot, at, offset in plan.slots]
    renumbered.new = [(0, *plan.new[0][1:])]
    return renumbered
