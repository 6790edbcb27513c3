"""The base class of GPU devices, which make inputs and compare outputs with the verifier."""

import ctypes
import struct
from collections.abc import Sequence
from ctypes import c_double, c_float, c_int64, c_uint64, c_void_p
from pathlib import Path

from gemmery.contracts.device import Comparison, Device, Span
from gemmery.contracts.operands import span_of
from gemmery.contracts.tolerance import Tolerance
from gemmery.runtime import DeviceError
from gemmery.runtime.abi import MOST_DIMENSIONS, View
from gemmery.runtime.dtypes import DTYPES

# HIP reads CUDA's variable when its own is unset.
VISIBILITY = {
    "nvidia": ("CUDA_VISIBLE_DEVICES",),
    "amd": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
}
_COMPARISON = struct.Struct("<QQdd")
_RESULT_BYTES = 256
_MOVE = struct.Struct(f"<QQ{3 * MOST_DIMENSIONS}q")


class GpuDevice(Device):
    replays_graphs = True

    def _load_verifier(self, verifier: Path) -> None:
        """Load the verifier's library. The device must already have its stream."""
        self._verifier = ctypes.CDLL(str(verifier))
        self._result = self.allocate(_RESULT_BYTES)
        self.launch_small_kernel()  # a kernel cannot be loaded while a graph is captured

    def run_verifier(self, function: str, *arguments: object) -> None:
        launch = getattr(self._verifier, f"verifier_{function}")
        if error := launch(c_void_p(self.stream), *arguments):
            raise DeviceError(f"device: error {error} in the verifier's {function}")

    def randomize(
        self, address: int, count: int, dtype: str, integers: bool, seed: int, scale: float = 1
    ) -> None:
        arguments = DTYPES[dtype].code, c_int64(count), int(integers), c_uint64(seed)
        self.run_verifier("randomize", c_void_p(address), *arguments, c_float(scale))

    def copy_elements(self, to: View, source: View) -> None:
        if not all(to.shape):
            return
        # The kernel's threads go along the last axis, so that must be the contiguous one.
        axes = sorted(zip(to.strides, source.strides, to.shape, strict=True), reverse=True)
        padded = [(0, 0, 1)] * (MOST_DIMENSIONS - len(axes)) + axes
        numbers = (number for column in zip(*padded, strict=True) for number in column)
        move = _MOVE.pack(to.address, source.address, *numbers)
        self.run_verifier("move", move, DTYPES[to.dtype].bits // 8)

    def compare(
        self, outputs: Sequence[int], dtype: str, expected: View, tolerance: Tolerance | None
    ) -> Comparison:
        bounds = (tolerance.relative, tolerance.absolute) if tolerance else (0, 0)
        common = (
            DTYPES[dtype].code, c_void_p(expected.address), c_int64(span_of(expected)),
            int(tolerance is None), *map(c_double, bounds),
        )  # fmt: skip
        self.fill(self._result, 0, _COMPARISON.size)
        for output in outputs:
            self.run_verifier("compare", c_void_p(output), *common, c_void_p(self._result))
        result = self.download(self._result, _COMPARISON.size, "uint8")
        return Comparison(*_COMPARISON.unpack(result.tobytes()))

    def checksums(self, spans: Sequence[Span]) -> list[int]:
        found: list[int] = []
        while batch := spans[len(found) :][: _RESULT_BYTES // 8]:
            self.fill(self._result, 0, _RESULT_BYTES)
            for index, span in enumerate(batch):
                self._add_checksum(*span, to=self._result + 8 * index)
            found += self.download(self._result, len(batch), "uint64").tolist()
        return found

    def _add_checksum(self, address: int, size: int, to: int) -> None:
        self.run_verifier("checksum", c_void_p(address), c_int64(size // 8), c_void_p(to))

    def read_through(self, address: int, size: int) -> None:
        self._add_checksum(address, size, to=self._result)

    def launch_small_kernel(self) -> None:
        self.run_verifier("increment", c_void_p(self._result))

    def stall(self) -> None:
        self.run_verifier("stall")
