"""The contract that an operation meets. The pipeline knows nothing else about one."""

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
    dtypes: tuple[str, ...] | None = None  # those that it has, if not all


class Operation(ABC):
    name: str  # in the C ABI
    dtypes: tuple[str, ...]
    layouts: tuple[str, ...] = ("r",)
    synonyms: tuple[tuple[str, str], ...] = ()  # other spellings of those, each with its meaning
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
        """By kind of device."""
        return MappingProxyType({})

    def flops(self, case: Case) -> int:
        """With none, it is rated in bytes."""
        return 0

    def bytes_moved(self, case: Case) -> int:
        operands = self.signature.operands(case)
        return sum(each.bytes * (each.is_read + each.is_written) for each in operands)

    def kernel_name(self, dtype: str, layout: str, spelled: str) -> str:
        return f"{self.name}_{dtype}_{layout}_{spelled}"

    def advice_on(self, word: str) -> str | None:
        """For a dtype or a layout that it lacks, what to do instead."""
        return None

    def needs_general_kernel(self, dtype: str) -> bool:
        """Whether a release promises to take every shape, stride and alignment."""
        return False

    # The rest serves an operation that has variants, each of which is an operation too.

    # This one's value of each variant parameter that rules, templates and restrictions may read.
    variant_values: Mapping[str, Value] = MappingProxyType({})

    def variant_parameters(self, ops: Mapping[str, Op]) -> tuple[Parameter, ...]:
        return ()

    def variant(
        self, values: Mapping[str, Value], arch: Arch, ops: Mapping[str, Op]
    ) -> "Operation":
        """Raises InputError for a combination that does not exist."""
        return self

    def features(self, dtype: str) -> frozenset[str]:
        """What a family must list among its `variants` to serve this."""
        return frozenset()

    def refusal(self, dtype: str, layout: str) -> str | None:
        return None
