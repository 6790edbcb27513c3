"""What the build and the Triton process send each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

QUESTION, ANSWER = "question", "answer"  # the files in a request's folder
# A constant is an integer, a bool or a word. Words such as None, 0.5 and tl.float32 mean those.
Constants = Mapping[str, int | str]


@dataclass(frozen=True)
class Parameter:
    """One parameter of a @triton.jit function."""

    name: str
    is_constexpr: bool
    annotation: str  # its type in Triton's spelling, if it states one
    is_const: bool
    specializes_one: bool
    specializes_multiples: bool
    default: int | str | None


@dataclass(frozen=True)
class Description:
    identity: str  # a hash of Triton, the function and the user's files, with no path
    files: Mapping[str, str]  # the hash of each of those files
    parameters: Sequence[Parameter]
    configs: Sequence[Constants]  # the autotuner's
    heuristics: Sequence[str]  # the names that heuristics compute, in order
    options: Sequence[str]  # the compiler's, such as num_warps


@dataclass(frozen=True)
class Number:
    """A number's value in a sample call, and the C++ that computes it in any call."""

    value: float
    cpp: str
    varies: bool = True


@dataclass(frozen=True)
class Tensor:
    dtype: str
    cpp: str  # its address
    shape: Sequence[Number]
    strides: Sequence[Number]


@dataclass(frozen=True)
class Binary:
    """A cubin or an AMD code object, and how to launch it."""

    image: bytes
    name: str
    threads: int
    shared_bytes: int
    cluster: int
    scratch_bytes: int  # for each block
    tensor_memory: int
    is_cooperative: bool
    overlaps_previous: bool
    is_narrowed: bool  # it has 32-bit integers, since it did not compile with 64
    registers: int
    spill_bytes: int
    compiler_note: str | None
