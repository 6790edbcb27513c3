"""The host's processor as a device."""

import ctypes
import mmap
import os
import platform
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.bench.verification.mismatches import within_tolerance
from gemmery.contracts.device import Comparison, Device, DeviceInfo, Enqueue, Region, Span, Timer
from gemmery.contracts.method import METHODS
from gemmery.contracts.operands import span_of
from gemmery.contracts.tolerance import Tolerance
from gemmery.machine import available_memory, usable_cores
from gemmery.runtime.abi import View
from gemmery.runtime.dtypes import numpy_type
from gemmery.runtime.processor import cpu_field

_PAGE = mmap.PAGESIZE
_UNMAPPED_BYTES = 64 << 20  # on each side, so that a read many lines away faults too
_LIBC = ctypes.CDLL(None, use_errno=True)
_FASTEST_CLOCK = 6.5e9
# The fp64 reference and the baseline's fp32 copies need memory too.
_WORKING_MEMORY_FACTOR = 5


def thread_count() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return int(requested) if requested.isdecimal() and int(requested) else usable_cores()


def worker_environment() -> dict[str, str]:
    """Give kernels and baselines the same number of threads, which spin only briefly when idle."""
    threads = dict.fromkeys(("OMP", "OPENBLAS", "MKL"), str(thread_count()))
    spinning = {"GOMP_SPINCOUNT": "20000", "OPENBLAS_THREAD_TIMEOUT": "22"}
    return {f"{library}_NUM_THREADS": count for library, count in threads.items()} | spinning


def describe_cpu() -> DeviceInfo:
    flags = {*cpu_field("flags").split(), *cpu_field("Features").split()}
    flops_a_cycle = (
        2048 if flags & {"amx_bf16", "sme"} else 256 if flags & {"avx512_bf16", "bf16"} else 64
    )
    return DeviceInfo(
        kind="cpu",
        model=cpu_field("model name") or f"{platform.machine()} {cpu_field('CPU part')}",
        driver=f"{thread_count()} threads",
        lock_key="cpu",
        cache_bytes=_last_level_cache_bytes(),
        peak_flops=thread_count() * _FASTEST_CLOCK * flops_a_cycle,
        peak_bytes=None,
        method=METHODS["cpu"],
    )


def _last_level_cache_bytes() -> int:
    """Sum the last-level caches of the cores that this process may use."""
    instances = {}
    for core in os.sched_getaffinity(0):
        caches = Path(f"/sys/devices/system/cpu/cpu{core}/cache")
        for size in sorted(caches.glob("index*/size"))[-1:]:
            sharers = size.with_name("shared_cpu_list").read_text()
            instances[sharers] = int(size.read_text().strip().removesuffix("K")) << 10
    return sum(instances.values()) or 64 << 20


def _array_at(address: int, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype)


def _strided(view: View) -> NDArray[Any]:
    """Wrap a view as an array of unsigned integers, so that a copy keeps every bit."""
    dtype = np.dtype(f"u{numpy_type(view.dtype).itemsize}")
    flat = _array_at(view.address, span_of(view), dtype)
    strides = [stride * dtype.itemsize for stride in view.strides]
    return np.lib.stride_tricks.as_strided(flat, view.shape, strides)


class CpuDevice(Device):
    def __init__(self, info: DeviceInfo) -> None:
        super().__init__(info)
        self._blocks: dict[int, NDArray[np.uint8]] = {}
        self._scratch = ctypes.create_string_buffer(_PAGE)

    def free_bytes(self) -> int:
        return available_memory() // _WORKING_MEMORY_FACTOR

    def allocate(self, size: int) -> int:
        block = np.empty(size + _PAGE, np.uint8)
        address: int = -(-block.ctypes.data // _PAGE) * _PAGE
        self._blocks[address] = block
        return address

    def free(self, address: int) -> None:
        del self._blocks[address]

    @contextmanager
    def guarded(self, size: int) -> Iterator[Region]:
        size = -(-max(size, 1) // _PAGE) * _PAGE
        with mmap.mmap(-1, size + 2 * _UNMAPPED_BYTES, mmap.MAP_PRIVATE) as mapping:
            start = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
            for side in (start, start + _UNMAPPED_BYTES + size):
                if _LIBC.mprotect(ctypes.c_void_p(side), ctypes.c_size_t(_UNMAPPED_BYTES), 0):
                    raise OSError(ctypes.get_errno(), "cannot protect the guard pages")
            yield Region(start + _UNMAPPED_BYTES, size)

    def fill(self, address: int, byte: int, size: int) -> None:
        ctypes.memset(address, byte, size)

    def copy(self, to: int, source: int, size: int) -> None:
        ctypes.memmove(to, source, size)

    def copy_elements(self, to: View, source: View) -> None:
        _strided(to)[...] = _strided(source)

    def upload(self, to: int, array: NDArray[Any]) -> None:
        self.copy(to, array.ctypes.data, array.nbytes)

    def download(self, address: int, count: int, dtype: str) -> NDArray[Any]:
        return _array_at(address, count, numpy_type(dtype)).copy()

    def randomize(
        self, address: int, count: int, dtype: str, integers: bool, seed: int, scale: float = 1
    ) -> None:
        random = np.random.default_rng(seed)
        if integers:
            values = (np.arange(-2, 3) * scale).astype(numpy_type(dtype))
            self.upload(address, values[random.integers(5, size=count, dtype=np.int8)])
        else:
            wide = np.float64 if dtype == "fp64" else np.float32
            normal = random.standard_normal(count, wide) * wide(scale)
            self.upload(address, normal.astype(numpy_type(dtype)))

    def compare(
        self, outputs: Sequence[int], dtype: str, expected: View, tolerance: Tolerance | None
    ) -> Comparison:
        count = span_of(expected)
        reference = _array_at(expected.address, count, numpy_type(expected.dtype))
        first, *others = (_array_at(address, count, numpy_type(dtype)) for address in outputs)
        # Most kernels give the same bits each time, and equal bits need comparing only once.
        distinct = [
            first,
            *(o for o in others if not np.array_equal(o.view("u1"), first.view("u1"))),
        ]
        mismatches = sum(
            count - np.count_nonzero(within_tolerance(o, reference, tolerance)) for o in distinct
        )
        with np.errstate(all="ignore"):
            values, finite = (
                first.astype(np.result_type(reference, np.float32)),
                np.isfinite(reference),
            )
            error = np.abs(values - reference).max(initial=0, where=finite)
            largest = np.abs(reference).max(initial=0, where=finite)
        return Comparison(
            int(mismatches), int(np.count_nonzero(values)), float(error), float(largest)
        )

    def checksums(self, spans: Sequence[Span]) -> list[int]:
        return [zlib.crc32((ctypes.c_char * size).from_address(start)) for start, size in spans]

    def read_through(self, address: int, size: int) -> None:
        _array_at(address, size // 8, np.dtype(np.uint64))[::8].max(initial=0)  # one per line

    def launch_small_kernel(self) -> None:
        ctypes.memset(self._scratch, 0, _PAGE)

    def stopwatch(self, enqueue: Enqueue) -> Timer:
        began = time.perf_counter()
        enqueue()
        seconds = time.perf_counter() - began
        return lambda: seconds

    @contextmanager
    def timer(self, enqueue: Enqueue) -> Iterator[Timer]:
        yield lambda: self.stopwatch(enqueue)()

    def clock_mhz(self) -> int | None:
        clock = cpu_field.__wrapped__("cpu MHz")
        return round(float(clock)) if clock else None
