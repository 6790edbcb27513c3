"""The driver version and clocks from NVML, which some containers lack."""

import functools

import pynvml


@functools.cache
def _initialize() -> None:
    pynvml.nvmlInit()


@functools.cache
def _handle(uuid: str) -> object | None:
    try:
        _initialize()
        handle: object = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    except pynvml.NVMLError:
        return None
    return handle


def driver_version() -> str | None:
    try:
        _initialize()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


def sm_clock_mhz(uuid: str) -> int | None:
    if (handle := _handle(uuid)) is None:
        return None
    try:
        return int(pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM))
    except pynvml.NVMLError:  # not every GPU reports its clock
        return None
