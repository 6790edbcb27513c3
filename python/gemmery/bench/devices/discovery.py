"""Finds the device for an arch."""

import ctypes
import functools
import importlib.util
import os
import pkgutil
from pathlib import Path

from gemmery.archs import Arch
from gemmery.bench.devices.cpu import CpuDevice, describe_cpu
from gemmery.contracts.device import Device, DeviceInfo
from gemmery.locations import rocm_roots
from gemmery.runtime import DeviceError
from gemmery.runtime.processor import supported_instruction_sets


@functools.cache
def _nvidia_gpu(ordinal: int) -> DeviceInfo:
    try:
        ctypes.CDLL("libcuda.so.1")  # tried first, since the bindings are slow to import
    except OSError:
        raise DeviceError("no NVIDIA driver is installed") from None
    from gemmery.bench.devices.cuda import describe_gpu

    return describe_gpu(ordinal)


@functools.cache
def _amd_gpu(ordinal: int) -> DeviceInfo:
    if importlib.util.find_spec("hip") is None:
        raise DeviceError("an AMD GPU needs hip-python, which `pip install gemmery[amd]` brings")
    from gemmery.bench.devices.hip import describe_gpu

    return describe_gpu(ordinal)


def visible_gpu(ordinal: int = 0) -> DeviceInfo:
    """Describe an NVIDIA GPU or, if there is none and ROCm is installed, an AMD GPU."""
    try:
        return _nvidia_gpu(ordinal)
    except DeviceError:
        if not any(path.exists() for path in (Path("/dev/kfd"), *rocm_roots())):
            raise
    return _amd_gpu(ordinal)


def device_for(arch: Arch, ordinal: int = 0) -> DeviceInfo:
    """Describe the device that runs an arch, or raise DeviceError with the reason.

    Tests may replace the lookup by setting GEMMERY_DEVICES to `module:function`.
    """
    finder = os.environ.get("GEMMERY_DEVICES")
    found: DeviceInfo = (pkgutil.resolve_name(finder) if finder else real_device)(arch, ordinal)
    return found


def real_device(arch: Arch, ordinal: int) -> DeviceInfo:
    if arch.kind == "cpu":
        if arch.isa not in supported_instruction_sets():
            raise DeviceError(f"this processor cannot run {arch.isa}")
        return describe_cpu()
    gpu = _nvidia_gpu(ordinal) if arch.kind == "nvidia" else _amd_gpu(ordinal)
    if gpu.gfx != arch.name and gpu.capability not in arch.capabilities:
        raise DeviceError(f"the {gpu.model} is {gpu.arch}, and cannot run {arch.name}")
    return gpu


def warm_up(info: DeviceInfo) -> None:
    """Do the slow part of opening a device, which needs no verifier."""
    if info.kind == "nvidia":
        from gemmery.bench.devices.cuda import enter_primary_context

        enter_primary_context(info.ordinal)


def open_device(info: DeviceInfo, verifier: Path) -> Device:
    if info.kind == "cpu":
        return CpuDevice(info)
    if info.kind == "amd":
        from gemmery.bench.devices.hip import HipDevice

        return HipDevice(info, verifier)
    from gemmery.bench.devices.cuda import CudaDevice

    return CudaDevice(info, verifier)
