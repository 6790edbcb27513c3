"""Lets PyTorch work on the benchmark's own memory and stream, as a reference or a baseline."""

import ctypes
import functools
import importlib.metadata
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

from gemmery.contracts.device import Device
from gemmery.contracts.operands import span_of
from gemmery.contracts.operation import Launch
from gemmery.runtime import UnsupportedError
from gemmery.runtime.abi import View
from gemmery.runtime.dtypes import DTYPES, bytes_of

_RACED_LAUNCHES = 4


def pytorch_name() -> str:
    """PyTorch's name and version, or "". It reads metadata, since the import takes seconds."""
    try:
        return f"PyTorch {importlib.metadata.version('torch')}"
    except importlib.metadata.PackageNotFoundError:
        return ""


def pytorch_reaches(device: Device) -> bool:
    import torch

    return device.kind == "cpu" or bool(torch.cuda.is_available())


def pytorch_tensor(device: Device, view: View) -> Any:
    """A PyTorch tensor that shares the view's memory."""
    import torch

    dtype = getattr(torch, DTYPES[view.dtype].framework_name)
    size = bytes_of(view.dtype, span_of(view)) or 8  # PyTorch takes no empty buffer
    if device.kind == "cpu":
        raw = torch.frombuffer((ctypes.c_char * size).from_address(view.address), dtype=torch.uint8)
    else:
        layout = {"shape": (size,), "typestr": "|u1", "data": (view.address, False), "version": 2}
        raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device="cuda")
    return raw.view(dtype).as_strided(view.shape, view.strides)


def pytorch_stream(device: Device) -> AbstractContextManager[object]:
    """Puts PyTorch's work on the device's stream."""
    import torch

    if device.kind == "cpu":
        return nullcontext()
    stream: AbstractContextManager[object] = torch.cuda.stream(
        torch.cuda.ExternalStream(device.stream)
    )
    return stream


def pytorch_launch(device: Device, prepare: Callable[[], Launch]) -> Launch:
    """Wraps the launch that `prepare` returns, so that it runs on the device's stream."""
    if not pytorch_reaches(device):
        raise UnsupportedError(f"device: {pytorch_name()} was not built for this GPU")
    run = prepare()

    def launch(index: int) -> None:
        with pytorch_stream(device):
            run(index)

    return launch


def fastest(device: Device, launches: Sequence[Launch], set_count: int) -> Launch:
    """The fastest launch, leaving out any backend for which PyTorch raises RuntimeError."""
    seconds, refusals = {}, []
    for launch in launches:
        try:
            device.stopwatch(functools.partial(launch, 0))()
        except RuntimeError as error:
            refusals.append(str(error).partition("\n")[0])
            continue

        def enqueue(launch: Launch = launch) -> None:
            for index in range(_RACED_LAUNCHES):
                launch(index % set_count)

        with device.timer(enqueue) as timer:
            seconds[launch] = min(timer(), timer())
    if not seconds:
        raise UnsupportedError(f"baseline: none of them takes this problem: {refusals[0]}")
    return min(seconds, key=seconds.__getitem__)
