"""What the benchmark and the operations ask of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from gemmery.contracts.method import Method
from gemmery.contracts.operands import Array, span_of
from gemmery.contracts.tolerance import Tolerance
from gemmery.runtime.abi import View
from gemmery.runtime.dtypes import numpy_type

Enqueue = Callable[[], object]  # puts launches on the device's stream
Timer = Callable[[], float]  # runs them, and gives their seconds
Span = tuple[int, int]  # an address and a size in bytes


@dataclass(frozen=True)
class DeviceInfo:
    kind: str
    model: str
    driver: str  # on a cpu, the number of threads
    lock_key: str
    cache_bytes: int
    peak_flops: float  # ceilings that no true measurement passes
    peak_bytes: float | None
    method: Method
    # The first of these environment variables that is set lists the visible devices.
    visibility: tuple[str, ...] = ()
    ordinal: int = 0
    capability: int = 0  # NVIDIA's, as in 90 for 9.0
    gfx: str = ""  # AMD's
    most_workers: int = 1  # the processes that may run untimed checks on it at once
    bench: str = "gemmery.bench.worker:Bench"  # the class that a worker uses for this device

    @property
    def arch(self) -> str:
        return self.gfx or f"sm_{self.capability}"


@dataclass(frozen=True)
class Comparison:
    mismatches: int
    non_zero: int
    largest_error: float  # Both maxima skip elements whose reference is not finite.
    largest_reference: float

    @property
    def max_rel(self) -> float:
        return self.largest_error / (self.largest_reference or 1)


@dataclass(frozen=True)
class Region:
    address: int
    size: int
    margin: int = 0  # poisoned bytes on each side, on a device that cannot leave them unmapped


class Device(ABC):
    """A CPU or a GPU. Addresses are plain integers, and work is ordered on one stream."""

    stream = 0
    replays_graphs = False  # whether `timer` captures the launches once and replays them

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self.kind = info.kind

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def guarded(self, size: int) -> AbstractContextManager[Region]:
        """Allocates at least `size` bytes, with unmapped pages on both sides if possible."""

    @abstractmethod
    def fill(self, address: int, byte: int, size: int) -> None: ...

    @abstractmethod
    def copy(self, to: int, source: int, size: int) -> None: ...

    @abstractmethod
    def copy_elements(self, to: View, source: View) -> None:
        """Copies between tensors of one shape and dtype, with any strides."""

    @abstractmethod
    def upload(self, to: int, array: Array) -> None: ...

    @abstractmethod
    def download(self, address: int, count: int, dtype: str) -> Array: ...

    def read(self, view: View) -> Array:
        flat = self.download(view.address, span_of(view), view.dtype)
        return np.lib.stride_tricks.as_strided(
            flat, view.shape, [stride * flat.itemsize for stride in view.strides]
        )

    def write(self, dense: View, values: Array) -> None:
        slowest_first = sorted(range(len(dense.shape)), key=lambda axis: -dense.strides[axis])
        with np.errstate(all="ignore"):
            laid_out = values.transpose(slowest_first).astype(numpy_type(dense.dtype), order="C")
        self.upload(dense.address, laid_out)

    @abstractmethod
    def randomize(
        self, address: int, count: int, dtype: str, integers: bool, seed: int, scale: float = 1
    ) -> None:
        """Writes standard normal values, or integers from -2 to 2, multiplied by `scale`."""

    @abstractmethod
    def compare(
        self, outputs: Sequence[int], dtype: str, expected: View, tolerance: Tolerance | None
    ) -> Comparison:
        """Compares each dense output with the reference, as `within_tolerance` does."""

    @abstractmethod
    def checksums(self, spans: Sequence[Span]) -> list[int]:
        """A checksum of each span of device memory. The sizes must be multiples of 8 bytes."""

    @abstractmethod
    def read_through(self, address: int, size: int) -> None:
        """Reads the memory, only to fill the cache with it."""

    @abstractmethod
    def launch_small_kernel(self) -> None:
        """Launches a stand-in for a model's norm or activation, which no later kernel overlaps."""

    def wait_for_all_streams(self) -> None:  # noqa: B027 (the cpu has no queue)
        """Waits for every stream, including any that a kernel created."""

    def stall(self) -> None:  # noqa: B027 (the cpu has no queue)
        """Keeps the stream busy while the host queues work behind it."""

    @abstractmethod
    def stopwatch(self, enqueue: Enqueue) -> Timer:
        """Queues the work now. The returned function waits for it and gives a rough time."""

    @abstractmethod
    def timer(self, enqueue: Enqueue) -> AbstractContextManager[Timer]:
        """A timer for repeated, precise measurements, with no host time between launches."""

    @abstractmethod
    def clock_mhz(self) -> int | None: ...

    def run_verifier(self, function: str, *arguments: object) -> None:
        """On a GPU, launches a kernel of verifier.cu with these ctypes arguments."""
        raise NotImplementedError(f"the {self.kind} has no verifier library")
