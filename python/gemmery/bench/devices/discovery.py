"""Finds the device for an arch."""

import ctypes
import functools
from pathlib import Path

from gemmery.archs import Arch
from gemmery.bench.devices.cpu import CpuDevice, describe_cpu
from gemmery.bench.devices.device import Device, DeviceInfo
from gemmery.runtime import DeviceError
from gemmery.runtime.processor import supported_instruction_sets


@functools.cache
def visible_gpu(ordinal: int = 0) -> DeviceInfo:
    try:
        ctypes.CDLL("libcuda.so.1")  # first, since the bindings are slow to import
    except OSError:
        raise DeviceError("no NVIDIA driver is installed") from None
    from gemmery.bench.devices.cuda import describe_gpu

    return describe_gpu(ordinal)


def device_for(arch: Arch, ordinal: int = 0) -> DeviceInfo:
    """Raises DeviceError, with the reason, where nothing here runs that arch."""
    if arch.kind == "cpu":
        if arch.isa not in supported_instruction_sets():
            raise DeviceError(f"this processor cannot run {arch.isa}")
        return describe_cpu()
    if arch.kind != "nvidia":
        raise DeviceError(f"Gemmery cannot drive a {arch.name} device")
    gpu = visible_gpu(ordinal)
    if gpu.capability not in arch.capabilities:
        raise DeviceError(f"the {gpu.model} is sm_{gpu.capability}, and cannot run {arch.name}")
    return gpu


def open_device(info: DeviceInfo, verifier: Path) -> Device:
    if info.kind == "cpu":
        return CpuDevice(info)
    from gemmery.bench.devices.cuda import CudaDevice

    return CudaDevice(info, verifier)
