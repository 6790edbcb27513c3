"""The adapter for PyTorch's plain tensors, which are used in place and on the current stream.

Eager calls on small matrices are bound by the host, so `launch_if_plain` and `launch_plan` are
written for speed. Whatever needs PyTorch's dispatcher is in `custom_op`.
"""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.autograd import profiler

from ..runtime.abi import Binary, View
from ..runtime.dtypes import DTYPES, dtype_named
from ..runtime.errors import DeviceError, OperandError, refuse_kind
from ..runtime.plans import ALIGNMENT_BITS, Plan, first_scalars, plans

PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
_WIDEST_ELEMENT = 8
_LARGEST_TENSOR = 1 << 40  # bytes
_is_grad_enabled = torch.is_grad_enabled
_increment_version = torch.autograd.graph.increment_version
_get_num_threads = torch.get_num_threads
# Inductor's own allocators take a third of torch.empty's time.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu
empty_on_gpu = torch._C._dynamo.guards._empty_strided_cuda


def framework_type(dtype: str) -> Any:
    return getattr(torch, DTYPES[dtype].framework_name)


def view_without_address(operand: str, tensor: Any, first: Any) -> View:
    if not isinstance(tensor, torch.Tensor):
        refuse_kind(torch.Tensor, operand, tensor)
    if tensor.device != first.device:
        raise DeviceError(f"device: {operand} is on {tensor.device}, and a is on {first.device}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise OperandError(f"strides: {operand} is not a dense tensor")
    dtype = dtype_named(operand, str(tensor.dtype).removeprefix("torch."))
    return View(0, dtype, tuple(tensor.shape), tensor.stride())


def view(operand: str, tensor: Any, first: Any) -> View:
    found = view_without_address(operand, tensor, first)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return found  # A wrapper has no memory of its own. Only `select` brings one here.
    return found._replace(address=tensor.data_ptr())


def check_device(binary: Binary, device: Any) -> None:
    if device.type != ("cpu" if binary.arch == "cpu" else "cuda"):
        raise DeviceError(f"device: a is on {device}, and this library is for {binary.arch}")
    # PyTorch for ROCm calls its GPUs "cuda" too.
    if device.type == "cuda" and binary.arch.startswith("gfx") != bool(torch.version.hip):
        built = "ROCm" if torch.version.hip else "CUDA"
        raise DeviceError(f"device: this PyTorch is for {built}, and the library for {binary.arch}")


def planning_context(
    binary: Binary, first: Any, outputs: Sequence[Any]
) -> AbstractContextManager[Any]:
    check_device(binary, first.device)
    return torch.cuda.device(first.device) if first.is_cuda else nullcontext()


def launch_if_plain(
    library: Any,
    name: str,
    tensors: Sequence[Any],
    written: Sequence[int],
    settings: tuple[Any, ...],
    dispatched: bool = False,
) -> list[Any] | None:
    """Launches a call and returns its outputs, or None if a tensor needs PyTorch's dispatcher.

    With `dispatched`, the dispatcher has already dealt with whatever is special about the tensors.
    """
    tracking, split = _is_grad_enabled(), first_scalars.get(name)
    scalars = settings[split:] if split else ()
    key_parts: list[Any] = [library, name, settings[:split] if scalars else settings]
    addresses = []
    try:
        for tensor in tensors:
            if tensor is None:
                key_parts.append(None)
                addresses.append(0)
                continue
            if not dispatched and (
                type(tensor) not in PLAIN_TYPES
                or (tracking and tensor.requires_grad)
                or tensor.is_neg()
            ):
                return None
            address = tensor.data_ptr()
            # A tensor with no memory, such as a functional one, gives its bare offset.
            if (
                address < _LARGEST_TENSOR
                and not dispatched
                and address <= tensor.storage_offset() * _WIDEST_ELEMENT
            ):
                return None
            addresses.append(address)
            alignment = address & ALIGNMENT_BITS
            key_parts += tensor.get_device(), tensor.dtype, tensor.shape, tensor.stride(), alignment
        key = tuple(key_parts)
        plan = plans.by_key.get(key)
    except (RuntimeError, TypeError):  # A tensor has no strides, or a setting is unhashable.
        if dispatched:
            _plan(library, name, tensors, written, settings)  # names the one at fault
            raise
        return None
    if plan is None:
        plan = plans.add(key, _plan(library, name, tensors, written, settings))
    if scalars:
        plan.scalars = scalars
    plans.last_launch = plan, addresses
    copies = plan.copied and _copy_inputs(plan, tensors, addresses)
    made = launch_plan(plan, tensors[0].get_device(), addresses)
    del copies  # The copies had to live until the launch.
    return made if len(made) == len(written) == 1 else _outputs(plan, tensors, made, written)


def _copy_inputs(plan: Plan, tensors: Sequence[Any], addresses: list[int]) -> list[Any]:
    copies = []
    for position, shape, outer_axis in plan.copied:
        whole = tensors[position].expand(shape).movedim(outer_axis, 0)
        copies.append(whole.clone(memory_format=torch.contiguous_format))
        addresses[position] = copies[-1].data_ptr()
    return copies


def _outputs(
    plan: Plan, tensors: Sequence[Any], made: Sequence[Any], written: Sequence[int]
) -> list[Any]:
    """The tensors at the positions `written`, whether the caller gave them or they were `made`."""
    outputs = {}
    for position in written:
        outputs[position] = given = tensors[position]
        if given is not None:  # Autograd may have saved its old values.
            _increment_version(given)
    for index, output in enumerate(made):
        outputs[plan.new[index][0]] = output
    return list(outputs.values())


def _plan(
    library: Any, name: str, tensors: Sequence[Any], written: Sequence[int], settings: Sequence[Any]
) -> Plan:
    adapter, binary = sys.modules[__name__], library._release.binary_for(tensors[0])
    plan = Plan(adapter, binary, name, tensors, written, settings)
    # A call of `run` shows under its operation's name.
    shown = plan.call.operation if name.startswith("run") else name
    plan.label = f"{library._release.name or 'gemmery'}::{shown}"
    return plan


def launch_plan(plan: Plan, gpu: int, addresses: list[int]) -> list[Any]:
    """Launches a plan, and returns the outputs that it allocated. `gpu` is -1 on the cpu."""
    if gpu < 0:
        empty, stream = empty_on_cpu, 0
    elif gpu == torch._C._cuda_getDevice():
        empty, stream = empty_on_gpu, torch._C._cuda_getCurrentRawStream(gpu)
    else:
        with torch.cuda.device(gpu):
            return launch_plan(plan, gpu, addresses)

    if plan.scalars:
        plan.apply_scalars()
    made = []
    for position, shape, strides, dtype, zeroed in plan.new:
        made.append(output := empty(shape, strides, dtype))
        addresses[position] = output.data_ptr()
        if zeroed:
            output.zero_()
    for slot, position, offset in plan.slots:  # This is `point_at`, without the cost of a call.
        slot.value = addresses[position] + offset
    call = plan.call
    if gpu < 0 and call.threads != _get_num_threads():
        call.plan(_get_num_threads())
    # The workspace is allocated for each call, since a kept one would race between streams.
    workspace = empty((call.workspace_bytes,), (1,), torch.uint8) if call.workspace_bytes else None
    address = 0 if workspace is None else workspace.data_ptr()
    if profiler._is_profiler_enabled and not plans.is_labelled:
        with torch._C._profiler._RecordFunctionFast(plan.label):
            call.launch(stream, address)
    else:
        call.launch(stream, address)
    return made
