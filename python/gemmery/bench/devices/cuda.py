"""An NVIDIA GPU, through the driver API."""

import ctypes
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from gemmery.bench.devices import nvml
from gemmery.bench.devices.gpu import VISIBILITY, GpuDevice
from gemmery.contracts.device import DeviceInfo, Enqueue, Region, Timer
from gemmery.contracts.method import METHODS
from gemmery.machine import usable_cores
from gemmery.runtime import DeviceError
from gemmery.runtime.dtypes import numpy_type

# The peak dense 16-bit FLOPs per clock of one SM, by major compute capability.
_TENSOR_FLOPS = {8: 2048, 9: 4096, 12: 2048}
_NEWER_TENSOR_FLOPS = 16384
_UNMAPPED_BYTES = 256 << 20  # on each side, so that a read many lines away faults too
_MOST_WORKERS = 8
# In cuda-bindings 12 the plain name gives every MIG instance its whole GPU's UUID.
_get_uuid = getattr(cu, "cuDeviceGetUuid_v2", cu.cuDeviceGetUuid)


def checked(result: tuple[Any, ...]) -> Any:
    error, *values = result
    if error != cu.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"cuda: {error.name}")
    return values[0] if len(values) == 1 else values


def _driver_text() -> str:
    """Return the driver's version or, without NVML, the newest CUDA version that it supports."""
    major, minor = divmod(checked(cu.cuDriverGetVersion()) // 10, 100)
    return nvml.driver_version() or f"CUDA {major}.{minor}"


def describe_gpu(ordinal: int) -> DeviceInfo:
    checked(cu.cuInit(0))
    count = checked(cu.cuDeviceGetCount())
    if ordinal >= count:
        raise DeviceError(f"there is no GPU {ordinal}; {count} are visible")
    device = checked(cu.cuDeviceGet(ordinal))

    def attribute(name: str) -> int:
        which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(cu.cuDeviceGetAttribute(which, device)))

    major = attribute("COMPUTE_CAPABILITY_MAJOR")
    cycles = attribute("MULTIPROCESSOR_COUNT") * attribute("CLOCK_RATE") * 1e3
    transfers = attribute("MEMORY_CLOCK_RATE") * 1e3 * 2  # at double data rate
    is_exclusive = attribute("COMPUTE_MODE") != 0  # Such a GPU admits only one process.
    return DeviceInfo(
        kind="nvidia",
        model=checked(cu.cuDeviceGetName(128, device)).split(b"\0")[0].decode(),
        driver=_driver_text(),
        lock_key=f"GPU-{uuid.UUID(bytes=bytes(checked(_get_uuid(device)).bytes))}",
        cache_bytes=attribute("L2_CACHE_SIZE"),
        peak_flops=cycles * _TENSOR_FLOPS.get(major, _NEWER_TENSOR_FLOPS),
        peak_bytes=transfers * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8,
        method=METHODS["nvidia"],
        visibility=VISIBILITY["nvidia"],
        ordinal=ordinal,
        capability=10 * major + attribute("COMPUTE_CAPABILITY_MINOR"),
        most_workers=1 if is_exclusive else max(min(usable_cores() // 2, _MOST_WORKERS), 1),
    )


def enter_primary_context(ordinal: int) -> None:
    """The primary context is the one that each library's CUDA runtime adopts."""
    checked(cu.cuInit(0))
    context = checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(ordinal))))
    checked(cu.cuCtxSetCurrent(context))


def _mapped(kind: Any, size: int, page: int, held: ExitStack) -> Region:
    """Map memory in the middle of a reserved address range, so that stray accesses fault."""
    access = cu.CUmemAccessDesc()
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    access.location.type, access.location.id = kind.location.type, kind.location.id
    start = int(checked(cu.cuMemAddressReserve(size + 2 * _UNMAPPED_BYTES, page, 0, 0)))
    held.callback(cu.cuMemAddressFree, start, size + 2 * _UNMAPPED_BYTES)
    memory = checked(cu.cuMemCreate(size, kind, 0))
    held.callback(cu.cuMemRelease, memory)
    checked(cu.cuMemMap(address := start + _UNMAPPED_BYTES, size, 0, memory, 0))
    held.callback(cu.cuMemUnmap, address, size)
    held.callback(cu.cuCtxSynchronize)
    checked(cu.cuMemSetAccess(address, size, [access], 1))
    return Region(address, size)


class CudaDevice(GpuDevice):
    def __init__(self, info: DeviceInfo, verifier: Path) -> None:
        super().__init__(info)
        enter_primary_context(info.ordinal)
        # The stream is non-blocking, so a kernel that launches on the default stream fails.
        self._stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        self.stream = int(self._stream)
        self._events = [checked(cu.cuEventCreate(0)) for _ in range(2)]
        self._load_verifier(verifier)
        self._spare_pages: list[Region] = []
        # cuda-bindings 13 calls only cuEventElapsedTime_v2, which drivers before 570 lack.
        self._time_between = ctypes.CDLL("libcuda.so.1").cuEventElapsedTime

    def _wait(self) -> None:
        checked(cu.cuStreamSynchronize(self._stream))

    def free_bytes(self) -> int:
        return int(checked(cu.cuMemGetInfo())[0])

    def allocate(self, size: int) -> int:
        return int(checked(cu.cuMemAlloc(size)))

    def free(self, address: int) -> None:
        self._wait()
        checked(cu.cuMemFree(address))

    @contextmanager
    def guarded(self, size: int) -> Iterator[Region]:
        """Map memory between unmapped ranges. Mapping is slow, so single pages are kept."""
        kind = cu.CUmemAllocationProp()
        kind.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        kind.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        kind.location.id = self.info.ordinal
        least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        page, spares = checked(cu.cuMemGetAllocationGranularity(kind, least)), self._spare_pages
        with ExitStack() as held:
            if size > page:
                yield _mapped(kind, -(-size // page) * page, page, held)
                return
            region = spares.pop() if spares else _mapped(kind, page, page, held)
            held.pop_all()
            held.callback(spares.append, region)
            held.callback(cu.cuCtxSynchronize)
            yield region

    def wait_for_all_streams(self) -> None:
        checked(cu.cuCtxSynchronize())

    def fill(self, address: int, byte: int, size: int) -> None:
        checked(cu.cuMemsetD8Async(address, byte, size, self._stream))

    def copy(self, to: int, source: int, size: int) -> None:
        checked(cu.cuMemcpyDtoDAsync(to, source, size, self._stream))

    def upload(self, to: int, array: NDArray[Any]) -> None:
        checked(cu.cuMemcpyHtoDAsync(to, array.ctypes.data, array.nbytes, self._stream))
        self._wait()

    def download(self, address: int, count: int, dtype: str) -> NDArray[Any]:
        array = np.empty(count, numpy_type(dtype))
        checked(cu.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, self._stream))
        self._wait()
        return array

    def _elapsed(self) -> float:
        self._wait()
        milliseconds = ctypes.c_float()
        events = (c_void_p(int(event)) for event in self._events)
        checked((cu.CUresult(self._time_between(byref(milliseconds), *events)),))
        return milliseconds.value / 1e3

    def stopwatch(self, enqueue: Enqueue) -> Timer:
        checked(cu.cuEventRecord(self._events[0], self._stream))
        enqueue()
        checked(cu.cuEventRecord(self._events[1], self._stream))
        return self._elapsed

    def _end_capture(self) -> Any:
        ended = cu.cuStreamEndCapture(self._stream)
        if ended[0] == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNJOINED:
            raise DeviceError("stream: it left work on another stream than the call's")
        return checked(ended)

    @contextmanager
    def timer(self, enqueue: Enqueue) -> Iterator[Timer]:
        # The events are nodes of the graph, so the graph's launch latency is not timed.
        as_node = cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL.value
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        with ExitStack() as cleanup:
            checked(cu.cuStreamBeginCapture(self._stream, mode))
            try:
                checked(cu.cuEventRecordWithFlags(self._events[0], self._stream, as_node))
                enqueue()
                checked(cu.cuEventRecordWithFlags(self._events[1], self._stream, as_node))
            finally:
                graph = self._end_capture()
                cleanup.callback(cu.cuGraphDestroy, graph)
            executable = checked(cu.cuGraphInstantiate(graph, 0))
            cleanup.callback(cu.cuGraphExecDestroy, executable)
            checked(cu.cuGraphUpload(executable, self._stream))

            def replay() -> float:
                checked(cu.cuGraphLaunch(executable, self._stream))
                return self._elapsed()

            yield replay

    def clock_mhz(self) -> int | None:
        return nvml.sm_clock_mhz(self.info.lock_key)
