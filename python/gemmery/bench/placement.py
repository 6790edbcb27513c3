"""Chooses the devices that measure, and pins a worker to one of them."""

from collections.abc import Mapping, Sequence

from gemmery.archs import Arch
from gemmery.bench.devices.cpu import worker_environment
from gemmery.bench.devices.discovery import device_for
from gemmery.contracts.device import DeviceInfo
from gemmery.errors import InputError
from gemmery.runtime import DeviceError

_MOST_DEVICES = 64


def model_and_driver(device: DeviceInfo) -> str:
    """Name a device's model and driver. Times are comparable only where both match."""
    return f"{device.model} ({device.driver})"


def visible_devices(arch: Arch) -> list[DeviceInfo]:
    """List the devices that run the arch, or raise the first one's DeviceError if none does."""
    found: dict[str, DeviceInfo] = {}
    errors = []
    for ordinal in range(_MOST_DEVICES):
        try:
            device = device_for(arch, ordinal)
        except DeviceError as error:  # a later device may be of another generation
            errors.append(error)
            continue
        if device.lock_key in found and device.kind == "cpu":  # every ordinal is the same cpu
            break
        found.setdefault(device.lock_key, device)
    if not found:
        raise errors[0]
    return list(found.values())


def named_devices(arch: Arch, ordinals: Sequence[int]) -> list[DeviceInfo]:
    devices = [device_for(arch, ordinal) for ordinal in ordinals]
    makes = dict.fromkeys(map(model_and_driver, devices))
    if len(makes) > 1:
        raise InputError(
            f"devices={','.join(map(str, ordinals))}: times on different models cannot be ranked "
            f"together, and these are {' and '.join(makes)}"
        )
    return list({device.lock_key: device for device in devices}.values())


def pinned_environment(device: DeviceInfo, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment variables that make a process see only this device."""
    added = worker_environment() if device.kind == "cpu" else {}
    if variables := device.visibility:
        listed = next(filter(None, map(environment.get, variables)), None)
        added[variables[0]] = (
            listed.split(",")[device.ordinal].strip() if listed else str(device.ordinal)
        )
    return added
