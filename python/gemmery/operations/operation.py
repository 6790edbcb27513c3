"""The contract that an operation meets. The benchmark knows nothing else about one."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gemmery.runtime.abi import View

if TYPE_CHECKING:
    from gemmery.bench.devices.device import Device

ELEMENT_BYTES = {"fp16": 2, "bf16": 2, "fp32": 4}
Shape = tuple[int, int, int]
Launch = Callable[[int], object]  # runs once, on the operand set with that index


def numpy_type(dtype: str) -> np.dtype[Any]:
    import ml_dtypes  # it takes a second to import, which a build with nothing to do is spared

    types: dict[str, type] = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}
    return np.dtype(types[dtype])


@dataclass(frozen=True, order=True)
class Case:
    """One problem in one dtype and layout."""

    dtype: str
    layout: str
    m: int
    n: int
    k: int
    batch: int = 1
    groups: tuple[Shape, ...] = ()  # m is then their sum, and n and k their largest

    @property
    def sizes(self) -> str:
        """As `problems=` takes them."""
        shapes = self.groups or ((self.m, self.n, self.k),)
        sizes = "+".join("x".join(map(str, shape)) for shape in shapes)
        return sizes if self.batch == 1 else f"{sizes}@{self.batch}"

    def __str__(self) -> str:
        return f"{self.dtype} {self.layout} {self.sizes}"


@dataclass(frozen=True)
class Operand:
    """A dense matrix."""

    name: str
    dtype: str
    shape: tuple[int, int]
    row_major: bool = True

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.elements * ELEMENT_BYTES[self.dtype]

    def view(self, address: int) -> View:
        strides = (self.shape[1], 1) if self.row_major else (1, self.shape[0])
        return View(address, self.dtype, self.shape, strides)

    def shaped(self, flat: NDArray[Any]) -> NDArray[Any]:
        return flat.reshape(self.shape, order="C" if self.row_major else "F")


@dataclass(frozen=True)
class Tolerance:
    """|out - ref| may reach relative * |ref| + absolute."""

    relative: float
    absolute: float


class Operation(ABC):
    name: str
    dtypes: tuple[str, ...]
    layouts: tuple[str, ...]
    source_digest = ""  # of a user's own definition, so that an edit to it is measured again

    @abstractmethod
    def operands(self, case: Case) -> tuple[Operand, ...]:
        """The inputs, then the output, which is row-major."""

    @abstractmethod
    def flops(self, case: Case) -> int: ...

    @abstractmethod
    def reference(self, inputs: Sequence[NDArray[Any]]) -> NDArray[np.float64]: ...

    @abstractmethod
    def tolerance(self, case: Case) -> Tolerance:
        """For inputs of zero mean and unit variance."""

    def bytes_moved(self, case: Case) -> int:
        return sum(operand.bytes for operand in self.operands(case))

    def download_inputs(
        self, device: Device, case: Case, inputs: Sequence[int]
    ) -> list[NDArray[Any]]:
        return [
            operand.shaped(device.download(address, operand.elements, operand.dtype))
            for operand, address in zip(self.operands(case)[:-1], inputs, strict=True)
        ]

    def write_reference(self, device: Device, case: Case, inputs: Sequence[int], to: int) -> None:
        """Leaves the result in device memory, as fp32."""
        result = self.reference(self.download_inputs(device, case, inputs))
        device.upload(to, np.ascontiguousarray(result, np.float32))

    def baseline_name(self, kind: str) -> str:
        """The vendor library and its version on this kind of device, or "" if there is none."""
        return ""

    def baseline(self, device: Device, case: Case, sets: Sequence[Sequence[int]]) -> Launch:
        """The vendor library on these sets of operand addresses."""
        raise NotImplementedError(f"{self.name} has no baseline")
