"""Which of this machine's devices measure, and how a worker is tied to one."""

from collections.abc import Mapping, Sequence

from gemmery.archs import Arch
from gemmery.bench.devices.cpu import worker_environment
from gemmery.bench.devices.discovery import device_for
from gemmery.contracts.device import DeviceInfo
from gemmery.errors import InputError
from gemmery.runtime import DeviceError

_MOST_DEVICES = 64


def make_of(device: DeviceInfo) -> str:
    """Times may be compared only where this is the same."""
    return f"{device.model} ({device.driver})"


def visible_devices(arch: Arch) -> list[DeviceInfo]:
    """Each that runs the arch. Raises DeviceError, with the first one's reason, if none does."""
    found: dict[str, DeviceInfo] = {}
    errors = []
    for ordinal in range(_MOST_DEVICES):
        try:
            device = device_for(arch, ordinal)
        except DeviceError as error:  # a later one may be of another generation
            errors.append(error)
            continue
        if device.lock_key in found and device.kind == "cpu":  # it answers to every ordinal
            break
        found.setdefault(device.lock_key, device)
    if not found:
        raise errors[0]
    return list(found.values())


def named_devices(arch: Arch, ordinals: Sequence[int]) -> list[DeviceInfo]:
    devices = [device_for(arch, ordinal) for ordinal in ordinals]
    makes = dict.fromkeys(map(make_of, devices))
    if len(makes) > 1:
        raise InputError(
            f"devices={','.join(map(str, ordinals))}: times on different models cannot be ranked "
            f"together, and these are {' and '.join(makes)}"
        )
    return list({device.lock_key: device for device in devices}.values())


def pinned_environment(device: DeviceInfo, environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to an environment so that a process sees this device and no other."""
    added = worker_environment() if device.kind == "cpu" else {}
    if variables := device.visibility:
        listed = next(filter(None, map(environment.get, variables)), None)
        added[variables[0]] = (
            listed.split(",")[device.ordinal].strip() if listed else str(device.ordinal)
        )
    return added
