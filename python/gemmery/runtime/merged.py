"""A release for several archs, which picks a library by the operands' device."""

import ctypes
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..library import Library
from .abi import Binary
from .errors import DeviceError, OperandError
from .origins import Origin

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # among the CUDA driver's device attributes


@dataclass(frozen=True)
class Part:
    target: str  # the arch, or for the cpu its instruction set
    devices: tuple[str, ...] | range  # names, or NVIDIA's compute capabilities, as in 90 for 9.0
    kernels: tuple[str, ...]
    library: Library | None
    obstacle: str = ""  # why this machine cannot load it


class MergedLibrary(Library):
    """Its parts come best first."""

    def __init__(self, parts: Sequence[Part], origin: Origin) -> None:
        self._parts, self._origin = tuple(parts), origin
        self._roles = {
            name: roles for part in self.parts.values() for name, roles in part._roles.items()
        }

    @property
    def arch(self) -> str:
        return "+".join(part.target for part in self._parts)

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for part in self._parts for name in part.kernels))

    @property
    def parts(self) -> Mapping[str, Library]:
        """Those that this machine has loaded, by arch or instruction set."""
        return {part.target: part.library for part in self._parts if part.library}

    def _binary_for(self, first: Any) -> Binary:
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if torch and isinstance(first, torch.Tensor):
            return self._part_on(first.device)._binary
        if cupy and isinstance(first, cupy.ndarray):
            return self._best(_cupy_device(cupy, first.device))._binary
        return self._for_host_arrays()._binary

    def _part_on(self, device: Any) -> Library:
        return self._best(_torch_device(sys.modules["torch"], device))

    def _loaded_parts(self) -> Sequence[Library]:
        return tuple(self.parts.values())

    def _best(self, device: str | int) -> Library:
        fitting = [part for part in self._parts if device in part.devices]
        for part in fitting:
            if part.library is not None:
                return part.library
        if fitting:
            raise DeviceError(fitting[-1].obstacle)
        name = f"sm_{device}" if isinstance(device, int) else device
        raise DeviceError(f"device: a is on {name}, and this library is for {self.arch}")

    def _for_host_arrays(self) -> Library:
        """With no library for this cpu, a GPU's copies them to the current device and back."""
        loaded = [part for part in self._parts if part.library]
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
    """That of this thread's NVIDIA GPU, or else the first one's. It is 0 where there is none."""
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
