"""Device memory surrounded by poisoned guard bands."""

import numpy as np

from gemmery.contracts.device import Device, Span
from gemmery.runtime import UnsupportedError

POISON = 0xFF  # NaN in most floating-point types, and -1 in a signed integer
GUARD_BYTES = 8192


def require_memory(device: Device, needed: int) -> None:
    if needed > (free := device.free_bytes() * 0.95):
        raise UnsupportedError(
            f"memory: it needs {needed / 2**30:.1f} GiB, and the device spares {free / 2**30:.1f}"
        )


def padded(size: int) -> int:
    """Round a size up so that whatever follows is aligned for any kernel."""
    return -(-size // 1024) * 1024


class Buffer:
    """Copies of a region, with a poisoned guard band on both sides of each."""

    def __init__(self, device: Device, size: int, copies: int = 1) -> None:
        self.size = size
        self._device = device
        self._stride = padded(size) + GUARD_BYTES
        self._total = GUARD_BYTES + copies * self._stride
        self._base = device.allocate(self._total)
        self.poison_all()

    def address(self, copy: int = 0) -> int:
        return self._base + GUARD_BYTES + copy * self._stride

    def poison_all(self) -> None:
        self._device.fill(self._base, POISON, self._total)

    def poison(self, size: int, copy: int = 0) -> None:
        """Poison the first `size` bytes of a copy, and a guard band on each side of them."""
        self._device.fill(self.address(copy) - GUARD_BYTES, POISON, size + 2 * GUARD_BYTES)

    def overrun(self, size: int, copy: int = 0) -> str | None:
        start = self.address(copy)
        for side, band in (
            ("before the start", start - GUARD_BYTES),
            ("past the end", start + size),
        ):
            if np.any(self._device.download(band, GUARD_BYTES, "uint8") != POISON):
                return side
        return None

    def with_guard_bands(self, copy: int = 0) -> Span:
        return self.address(copy) - GUARD_BYTES, GUARD_BYTES + self._stride

    def free(self) -> None:
        self._device.free(self._base)


class Workspace:
    """Scratch memory that candidates share. It grows to fit each of them."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.buffer = Buffer(device, 0)

    def reserve(self, size: int) -> None:
        if size > self.buffer.size:
            require_memory(self._device, size)
            self.free()
            self.buffer = Buffer(self._device, size)

    def free(self) -> None:
        self.buffer.free()
