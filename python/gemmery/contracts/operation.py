"""The interface of an operation, which is all that the pipeline knows about one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from gemmery.archs import Arch
from gemmery.contracts.cases import Case
from gemmery.contracts.checker import Checker
from gemmery.contracts.device import Device
from gemmery.contracts.ops import Op
from gemmery.contracts.parameters import Parameter, Value
from gemmery.contracts.signature import Signature
from gemmery.runtime.abi import View

Launch = Callable[[int], object]  # runs once, on the set of operands with that index


@dataclass(frozen=True)
class Baseline:
    """What an operation's kernels are raced against, on one kind of device."""

    name: Callable[[], str]  # the library and its version, or "" where it is not installed
    launcher: Callable[[Device, Case, Sequence[Sequence[View]]], Launch]
    dtypes: tuple[str, ...] | None = None  # the dtypes that it supports, if not all
    # Gives a function that fills the library's own caches for a case, while kernels compile.
    warm_up: Callable[[Case], Callable[[], object]] | None = None


class Operation(ABC):
    name: str  # in the C ABI
    dtypes: tuple[str, ...]
    layouts: tuple[str, ...] = ("r",)
    synonyms: tuple[tuple[str, str], ...] = ()  # other spellings of dtypes and layouts
    # The checker hash covers both of these, so an edit to either verifies the kernels again.
    source_digest = ""  # a hash of the user's code that defines the operation, or a shipped name
    source_files: tuple[str, ...] = ()  # Gemmery's code that does, as patterns under the package

    @property
    @abstractmethod
    def signature(self) -> Signature: ...

    @property
    @abstractmethod
    def checker(self) -> Checker: ...

    @property
    def baselines(self) -> Mapping[str, Baseline]:
        """The baseline for each kind of device."""
        return MappingProxyType({})

    def flops(self, case: Case) -> int:
        """The floating-point operations of a problem. With 0, kernels are rated in bytes."""
        return 0

    def bytes_moved(self, case: Case) -> int:
        operands = self.signature.operands(case)
        return sum(each.bytes * (each.is_read + each.is_written) for each in operands)

    def least_bytes_moved(self, case: Case) -> int:
        """What any right kernel moves. One that seems to move it above the peak rate is wrong."""
        return self.bytes_moved(case)

    def kernel_name(self, dtype: str, layout: str, spelled: str) -> str:
        return f"{self.name}_{dtype}_{layout}_{spelled}"

    def advice_on(self, word: str) -> str | None:
        """Advice for a user who asks for a dtype or a layout that the operation lacks."""
        return None

    def needs_general_kernel(self, dtype: str) -> bool:
        """Whether a release promises to take every shape, stride and alignment."""
        return False

    # The rest serves an operation that has variants, each of which is an operation too.

    # This variant's value of each variant parameter. Rules, templates and restrictions read them.
    variant_values: Mapping[str, Value] = MappingProxyType({})

    def variant_parameters(self, ops: Mapping[str, Op]) -> tuple[Parameter, ...]:
        return ()

    def variant(
        self, values: Mapping[str, Value], arch: Arch, ops: Mapping[str, Op]
    ) -> "Operation":
        """The variant with these values. Raises InputError if there is none."""
        return self

    def features(self, dtype: str) -> frozenset[str]:
        """The words that a family must list in its `variants` to implement this variant."""
        return frozenset()

    def refusal(self, dtype: str, layout: str) -> str | None:
        return None
