"""Writes what `launch_plan` does for one plan as straight-line code, which takes half the time."""

import functools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch.autograd import profiler

from ..runtime.plans import ALIGNMENT_BITS, Plan
from .tensors import empty_on_cpu, empty_on_gpu

# It takes the given tensors and any new scalars. It returns None if it cannot serve the call.
Replay = Callable[[Sequence[Any], tuple[Any, ...]], Any]
_SOURCE = """
def replay(tensors, scalars):
    {given}, = tensors
    {reading}
    if ({any_bits}) & {alignment} or not ({all_set}):
        return None
    if {has_moved} or profiler._is_profiler_enabled:
        return None
    {writing_scalars}
    {allocating}
    {pointing}
    if call.workspace_bytes:
        workspace = empty((call.workspace_bytes,), (1,), torch.uint8)
        call.launch({stream}, workspace.data_ptr())
    else:
        call.launch({stream}, 0)
    {counting_writes}
    return {results}
"""


@functools.cache
def _compiled(source: str) -> CodeType:
    return compile(source, "<gemmery's replay of a launch>", "exec")


def write_replay(
    plan: Plan, gpu: int, given: Sequence[int], returned: Sequence[int], kind: Any
) -> Replay:
    """Repeats a plan's launch. `given` and `returned` are positions, and `gpu` is -1 on the cpu.

    `kind` is list or tuple, or None to return one tensor. In the code, t3 is the tensor at position
    3 and a3 is its address.
    """
    names: dict[str, Any] = {"torch": torch, "profiler": profiler, "plan": plan, "call": plan.call}
    names |= {"gpu": gpu, "first_scalars": plan.scalars}
    if gpu < 0:
        names |= {"empty": empty_on_cpu, "threads": torch.get_num_threads}
    else:
        names |= {"empty": empty_on_gpu, "device": torch._C._cuda_getDevice}
        names |= {"stream_of": torch._C._cuda_getCurrentRawStream}
    allocating, pointing = [], []
    for at, shape, strides, dtype, zeroed in plan.new:
        names |= {f"shape{at}": shape, f"strides{at}": strides, f"dtype{at}": dtype}
        made = f"empty(shape{at}, strides{at}, dtype{at}){'.zero_()' * zeroed}"
        allocating += [f"t{at} = {made}", f"a{at} = t{at}.data_ptr()"]
    for index, (slot, at, offset) in enumerate(plan.slots):
        names[f"slot{index}"] = slot
        pointing.append(f"slot{index}.value = a{at}{f' + {offset}' * bool(offset)}")
    results = "".join(f"t{at}, " for at in returned)
    # Autograd may have saved a given output's old values.
    written = (f"torch.autograd.graph.increment_version(t{at})" for at in returned if at in given)
    scalars = "plan.scalars = scalars or first_scalars; plan.apply_scalars()"
    source = _SOURCE.format(
        given=", ".join(f"t{at}" for at in given),
        reading="; ".join(f"a{at} = t{at}.data_ptr()" for at in given),
        any_bits=" | ".join(f"a{at}" for at in given),
        alignment=ALIGNMENT_BITS,
        all_set=" and ".join(f"a{at}" for at in given),
        has_moved="threads() != call.threads" if gpu < 0 else "device() != gpu",
        writing_scalars=scalars * bool(plan.scalars),
        allocating="; ".join(allocating),
        pointing="; ".join(pointing),
        stream="0" if gpu < 0 else "stream_of(gpu)",
        counting_writes="; ".join(written),
        results={None: f"t{returned[0]}", list: f"[{results}]", tuple: f"({results})"}[kind],
    )
    exec(_compiled(source), names)
    replay: Replay = names["replay"]
    return replay
