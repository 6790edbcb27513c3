"""What decides whether a kernel's results are right."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gemmery.contracts.cases import Case
from gemmery.contracts.device import Device
from gemmery.contracts.distributions import NEGATIVE, POSITIVE, Distribution
from gemmery.contracts.operands import Array, Operand
from gemmery.contracts.tolerance import Tolerance
from gemmery.runtime import GemmeryError
from gemmery.runtime.abi import View


class OperationError(GemmeryError):
    """An operation's own code failed, which says nothing about any kernel."""


@dataclass(frozen=True)
class HardInputs:
    """Turns a case's random inputs, one for each operand that is read, into harder ones."""

    name: str
    make: Callable[[Case, Sequence[Array | None]], Sequence[Array | None]]  # None is no change
    # Whether it needs the input with this name. If not it gets None, since weights can be huge.
    reads: Callable[[str], bool] = lambda name: True
    widens: bool = True  # If not, `make` gets floats in their own type, which is much quicker.


class Checker(ABC):
    hard_inputs: tuple[HardInputs, ...] = ()
    distributions: tuple[Distribution, ...] = (POSITIVE, NEGATIVE)
    # A user's operation has no proven error bound. So its tolerance is tested, and elements that
    # miss it get a second look with `evaluate`.
    is_users = False
    states_tolerance = True  # False for the default tolerance, which may widen for long sums

    @abstractmethod
    def write_reference(
        self, device: Device, case: Case, inputs: Sequence[View], expected: Sequence[View]
    ) -> None:
        """Computes the expected outputs from the inputs. All the views are dense."""

    @abstractmethod
    def tolerance(self, case: Case, output: Operand) -> Tolerance | None:
        """The bound for standard normal inputs, or None if the result must be exact."""

    @abstractmethod
    def edge_cases(self, dtype: str, layout: str) -> list[Case]:
        """Small problems. The first has round sizes, and the second has odd ones."""

    def hard_inputs_for(self, case: Case) -> Sequence[HardInputs]:
        return self.hard_inputs

    def evaluate(self, device: Device, case: Case, inputs: Sequence[Array]) -> Sequence[Array]:
        """Runs a user's reference on arrays of any precision, without rounding the results."""
        raise NotImplementedError

    def is_exact(self, case: Case, init: str) -> bool:
        """Whether results on that kind of input must equal the rounded reference exactly."""
        return False

    def complete_inputs(  # noqa: B027 (most inputs are independent)
        self, device: Device, case: Case, inputs: Sequence[View]
    ) -> None:
        """Rewrites the generated inputs that must follow from the others."""

    def audit(  # noqa: B027 (a reference that NumPy or PyTorch computes needs none)
        self, device: Device, case: Case, inputs: Sequence[View], scratch: Sequence[View]
    ) -> None:
        """Raises OperationError unless a reference kernel agrees with NumPy on these inputs."""
