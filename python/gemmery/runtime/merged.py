"""A release for several archs, which picks a library by the operands' device."""

import ctypes
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .abi import Binary
from .errors import DeviceError, OperandError
from .release import Origin, Release

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # among the CUDA driver's device attributes


@dataclass(frozen=True)
class Part:
    """One architecture of a merged release."""

    target: str  # the arch, or for the cpu its instruction set
    devices: tuple[str, ...] | range  # names, or NVIDIA's compute capabilities, as in 90 for 9.0
    kernels: tuple[str, ...]
    release: Release | None
    load_error: str = ""  # why this machine cannot load it


class MergedRelease(Release):
    """Several architectures' releases, with the best first. Only the parts have a `binary`."""

    def __init__(self, parts: Sequence[Part], origin: Origin, name: str = "") -> None:
        self._parts, self.origin, self.name = tuple(parts), origin, name
        self.arch = "+".join(part.target for part in parts)
        self.kernels = tuple(dict.fromkeys(name for part in parts for name in part.kernels))

    @property
    def parts(self) -> Mapping[str, Release]:
        return {part.target: part.release for part in self._parts if part.release}

    @property
    def operations(self) -> Mapping[str, Any]:
        return {name: x for part in self.parts.values() for name, x in part.operations.items()}

    def binary_for(self, array: Any) -> Binary:
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if torch and isinstance(array, torch.Tensor):
            return self.part_on(array.device).binary
        if cupy and isinstance(array, cupy.ndarray):
            return self._best(_cupy_device(cupy, array.device)).binary
        return self._for_host_arrays().binary

    def part_on(self, device: Any) -> Release:
        return self._best(_torch_device(sys.modules["torch"], device))

    def _best(self, device: str | int) -> Release:
        fitting = [part for part in self._parts if device in part.devices]
        for part in fitting:
            if part.release is not None:
                return part.release
        if fitting:
            raise DeviceError(fitting[-1].load_error)
        name = f"sm_{device}" if isinstance(device, int) else device
        raise DeviceError(f"device: a is on {name}, and this library is for {self.arch}")

    def _for_host_arrays(self) -> Release:
        """The part for NumPy arrays: the cpu's, or else a GPU's, which copies them both ways."""
        loaded = [part for part in self._parts if part.release]
        if not any("cpu" in part.devices for part in loaded):
            if capability := _current_capability():
                return self._best(capability)
            amd = [part.target for part in loaded if part.target.startswith("gfx")]
            if len(amd) > 1:
                raise OperandError(f"device: NumPy arrays do not say which of {amd}; use `parts`")
            if amd:
                return self._best(amd[0])
        return self._best("cpu")


def _torch_device(torch: Any, device: Any) -> str | int:
    if device.type != "cuda":
        return str(device.type)
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return int(properties.major * 10 + properties.minor)


def _cupy_device(cupy: Any, device: Any) -> str | int:
    if cupy.cuda.runtime.is_hip:
        name: bytes = cupy.cuda.runtime.getDeviceProperties(device.id)["gcnArchName"]
        return name.decode().partition(":")[0]
    return int(device.compute_capability)


def _current_capability() -> int:
    """The compute capability of this thread's NVIDIA GPU, or else of the first, or else 0."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or (
        driver.cuCtxGetDevice(ctypes.byref(device)) and driver.cuDeviceGet(ctypes.byref(device), 0)
    ):
        return 0
    driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    return major.value * 10 + minor.value
