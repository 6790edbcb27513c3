"""What an operation's calls look like: its sizes, its tensors and its scalars."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from gemmery.contracts.cases import Case, Shape
from gemmery.contracts.operands import Operand
from gemmery.contracts.problem_formats import ProblemFormats
from gemmery.runtime.abi import View
from gemmery.runtime.dtypes import DTYPES

MOST_SIZES = 16  # as kMostSizes in dispatch.hpp
Call = tuple[Sequence[View], ctypes.Structure | None]  # the C ABI's operands and arguments


@dataclass(frozen=True)
class Scalar:
    """A number that a call passes. Kernels are timed with `default`, and verified with `others`."""

    name: str
    default: float
    dtype: str = "fp32"
    others: tuple[float, ...] | None = None
    limits: tuple[int, int] | None = None  # the range of an integer whose C type is not `dtype`

    @property
    def is_float(self) -> bool:
        return DTYPES[self.dtype].is_float

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the most that an integer can be."""
        half = 2 ** (DTYPES[self.dtype].bits - 1)
        return self.limits or (-half, half - 1)

    @property
    def is_guessed(self) -> bool:
        """Whether `tried` holds guesses, for which the operation may be undefined."""
        return self.others is None and not self.is_float and not isinstance(self.default, bool)

    @property
    def tried(self) -> tuple[float, ...]:
        """The values to verify besides the default.

        Unless `others` lists them, a flag is flipped and a count is halved. A float is tried as
        0.5, which is in the range of most scales, rates and epsilons.
        """
        if self.others is not None:
            return self.others
        if isinstance(self.default, bool):
            return (not self.default,)
        if self.is_float:
            return (0.25 if self.default == 0.5 else 0.5,)
        return (int(self.default) // 2 + (self.default <= 0),)


@dataclass(frozen=True)
class SizeSource:
    """Where dispatch reads a size from a call. Negative positions count from the end."""

    operand: int
    axis: int
    offset: int = 0  # If not 0, the size is the int32 at this offset in the call's arguments.

    def read(self, call: Call) -> int:
        views, arguments = call
        if self.offset and arguments:
            return ctypes.c_int32.from_buffer(arguments, self.offset).value
        return views[self.operand].shape[self.axis]

    @property
    def as_cpp(self) -> str:
        return f"{{{self.operand}, {self.axis}, {self.offset}}}"


class Signature(ABC):
    sizes: tuple[str, ...]  # a problem's columns
    size_defaults: Mapping[str, int] = MappingProxyType({})  # for sizes that a problem may omit
    scalars: tuple[Scalar, ...] = ()
    # The run-time options that a problem may fix, each with its value in a family that lacks it.
    pins: Mapping[str, int] = MappingProxyType({})
    size_sources: tuple[SizeSource, ...]
    # The offset in its arguments of an int32 that tells problems apart too, or 0 for none.
    setting_offset = 0
    ordered: tuple[int, ...] = ()  # the operands whose order a layout's letters give
    implementation = "Implementation"  # the C++ type with a kernel's `plan` and `run`
    exports_template = ""  # a template with more exports for a library of one kernel
    # What an existing kernel that implements this operation may be passed besides the sizes: each
    # tensor, and each number with its dtype. If it is empty, a `kernel:` block cannot name it.
    entry_arguments: Mapping[str, str] = MappingProxyType({})

    @abstractmethod
    def operands(self, case: Case) -> tuple[Operand, ...]: ...

    @property
    def formats(self) -> ProblemFormats:
        """The other tools' files that its problems can come from."""
        return ProblemFormats()

    def case(self, dtype: str, layout: str, *extents: int) -> Case:
        given: Shape = (*extents, *(self.size_defaults[n] for n in self.sizes[len(extents) :]))
        return Case(dtype, layout, self.sizes, given)

    def scalars_of(self, case: Case) -> dict[str, float]:
        return {scalar.name: scalar.default for scalar in self.scalars} | dict(case.scalars)

    def call(self, case: Case, views: Sequence[View]) -> Call:
        """The C ABI's operands and arguments, given a view of each of the case's operands."""
        return views, None

    def omissions(self, case: Case) -> list[Case]:
        """The same problem with optional operands left out, in each way that is to be verified."""
        return []

    def refusal(self, case: Case) -> str | None:
        """Why the operation is undefined at these sizes, or None if it is defined."""
        return "it takes neither groups nor a batch" if case.groups or case.batch > 1 else None

    def headers(self) -> list[str]:
        return ["common/operands.hpp"]

    def definition(self, dtype: str, layout: str) -> str:
        """The C++ that precedes a family's own, in a kernel's namespace."""
        return f"using Element = gemmery::{dtype.capitalize()};\n"

    def c_declarations(self) -> str:
        """What a C caller needs besides gemmery.h."""
        return ""

    def traits(self, dtype: str) -> dict[str, object]:
        """The fields of a kernel's description that the name and the variant do not give."""
        return {}
