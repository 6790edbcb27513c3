"""An AMD GPU, through hip-python."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from hip import hip
from numpy.typing import NDArray

from gemmery.bench.devices.gpu import VISIBILITY, GpuDevice
from gemmery.bench.verification.buffers import GUARD_BYTES
from gemmery.contracts.device import DeviceInfo, Enqueue, Region, Timer
from gemmery.contracts.method import METHODS
from gemmery.runtime import DeviceError
from gemmery.runtime.dtypes import numpy_type

# The peak dense 16-bit FLOPs per clock of one compute unit.
_MATRIX_FLOPS = {"gfx90a": 1024, "gfx942": 2048}
_NEWER_MATRIX_FLOPS = 4096
# The last-level cache. HIP reports only the L2, and documents that it may report 0.
_CACHE_BYTES = {"gfx90a": 8 << 20}
_INFINITY_CACHE_BYTES = 256 << 20
PCI_DEVICES = Path("/sys/bus/pci/devices")


def checked(result: tuple[Any, ...]) -> Any:
    error, *values = result
    if error != hip.hipError_t.hipSuccess:
        raise DeviceError(f"hip: {error.name}")
    return values[0] if values else None


def _text(field: object) -> str:
    return (field.decode() if isinstance(field, bytes) else str(field)).partition("\0")[0]


def _properties(ordinal: int) -> Any:
    try:
        return checked(hip.hipGetDeviceProperties(ordinal))
    except TypeError:  # hip-python 6 and 7 fill the caller's struct
        properties = hip.hipDeviceProp_t()
        checked(hip.hipGetDeviceProperties(properties, ordinal))
        return properties


def _partition_mode(card: str) -> str:
    """Return the GPU's partition mode, such as CPX, or "" for a whole GPU."""
    try:
        mode = (PCI_DEVICES / f"{card}.0/current_compute_partition").read_text().strip()
    except OSError:
        return ""
    return mode if mode in ("DPX", "TPX", "QPX", "CPX") else ""


def describe_gpu(ordinal: int) -> DeviceInfo:
    try:
        count = checked(hip.hipGetDeviceCount())
        if ordinal >= count:
            raise DeviceError(f"there is no GPU {ordinal}; {count} are visible")
        properties = _properties(ordinal)
        address = _text(checked(hip.hipDeviceGetPCIBusId(64, ordinal)))
    except RuntimeError as error:  # how hip-python reports a missing library or function
        raise DeviceError(
            f"no HIP runtime of ROCm 6 or later is installed ({error}); hip-python 10 looks under "
            "ROCM_PATH, and earlier versions on LD_LIBRARY_PATH"
        ) from None
    arch = _text(properties.gcnArchName).partition(":")[0]
    cycles = properties.multiProcessorCount * properties.clockRate * 1e3
    # The partitions of an MI300 differ only in their PCI function, which the properties lack.
    card, _, function = address.partition(".")
    return DeviceInfo(
        kind="amd",
        model=f"{_text(properties.name) or arch} {_partition_mode(card)}".strip(),
        driver=f"HIP {checked(hip.hipDriverGetVersion())}",
        lock_key=f"AMD-{card.replace(':', '-')}-{function}".removesuffix("-0"),
        cache_bytes=_CACHE_BYTES.get(arch, _INFINITY_CACHE_BYTES),
        peak_flops=cycles * _MATRIX_FLOPS.get(arch, _NEWER_MATRIX_FLOPS),
        peak_bytes=None,  # the memory clock that HIP reports does not give the data rate
        method=METHODS["amd"],
        visibility=VISIBILITY["amd"],
        ordinal=ordinal,
        gfx=arch,
    )


class HipDevice(GpuDevice):
    def __init__(self, info: DeviceInfo, verifier: Path) -> None:
        super().__init__(info)
        checked(hip.hipSetDevice(info.ordinal))
        self._stream = checked(hip.hipStreamCreate())
        self.stream = int(self._stream)
        self._events = [checked(hip.hipEventCreate()) for _ in range(2)]
        self._load_verifier(verifier)

    def _wait(self) -> None:
        checked(hip.hipStreamSynchronize(self._stream))

    def free_bytes(self) -> int:
        return int(checked(hip.hipMemGetInfo()))

    def allocate(self, size: int) -> int:
        return int(checked(hip.hipMalloc(size)))

    def free(self, address: int) -> None:
        self._wait()
        checked(hip.hipFree(address))

    @contextmanager
    def guarded(self, size: int) -> Iterator[Region]:
        """Allocate with guard bytes. A stray read finds NaN, which shows only if it is used."""
        size = -(-max(size, 1) // 256) * 256
        start = self.allocate(size + 2 * GUARD_BYTES)
        try:
            yield Region(start + GUARD_BYTES, size, GUARD_BYTES)
        finally:
            self.free(start)

    def fill(self, address: int, byte: int, size: int) -> None:
        checked(hip.hipMemsetAsync(address, byte, size, self._stream))

    def copy(self, to: int, source: int, size: int) -> None:
        """Copy between any two addresses, on the host or the device."""
        checked(
            hip.hipMemcpyAsync(to, source, size, hip.hipMemcpyKind.hipMemcpyDefault, self._stream)
        )

    def upload(self, to: int, array: NDArray[Any]) -> None:
        self.copy(to, array.ctypes.data, array.nbytes)
        self._wait()

    def download(self, address: int, count: int, dtype: str) -> NDArray[Any]:
        array = np.empty(count, numpy_type(dtype))
        self.copy(array.ctypes.data, address, array.nbytes)
        self._wait()
        return array

    def _elapsed(self) -> float:
        self._wait()
        return float(checked(hip.hipEventElapsedTime(*self._events))) / 1e3

    def stopwatch(self, enqueue: Enqueue) -> Timer:
        checked(hip.hipEventRecord(self._events[0], self._stream))
        enqueue()
        checked(hip.hipEventRecord(self._events[1], self._stream))
        return self._elapsed

    @contextmanager
    def timer(self, enqueue: Enqueue) -> Iterator[Timer]:
        """Capture a graph. The events lie outside it, so a replay's time includes its launch."""
        mode = hip.hipStreamCaptureMode.hipStreamCaptureModeGlobal
        with ExitStack() as cleanup:
            checked(hip.hipStreamBeginCapture(self._stream, mode))
            try:
                enqueue()
            finally:
                graph = checked(hip.hipStreamEndCapture(self._stream))
                cleanup.callback(hip.hipGraphDestroy, graph)
            executable = checked(hip.hipGraphInstantiateWithFlags(graph, 0))
            cleanup.callback(hip.hipGraphExecDestroy, executable)

            def replay() -> None:
                checked(hip.hipGraphLaunch(executable, self._stream))

            checked(hip.hipGraphUpload(executable, self._stream))
            yield lambda: self.stopwatch(replay)()

    def clock_mhz(self) -> int | None:
        return None
