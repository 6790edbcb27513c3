"""What each of a library's kernels computes, and the lookup through which calls find them."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..runtime.abi import Binary
from ..runtime.errors import OperandError
from .old_traits import description_in


class Kernel(NamedTuple):
    """A kernel's traits. The fields from `kind` on are the `description` among them."""

    name: str
    operation: str  # the name that the C ABI knows this variant by
    layout: str
    kind: str  # what the variants of one operation have in common, such as "attention"
    dtype: str  # of the input
    variant: Mapping[str, Any] = {}  # what tells the variants of a kind apart
    tensors: Sequence[Mapping[str, Any]] = ()  # of a declared operation
    scalars: Sequence[Mapping[str, Any]] = ()
    has_method: bool = False  # whether it is declared by Gemmery, which has its own call for it
    projections: int = 1  # the most linear layers that one call may list


def read_kernels(traits: Mapping[str, Mapping[str, Any]]) -> list[Kernel]:
    """The kernels that have these traits, by name, as a library or a manifest lists them."""
    kernels = []
    for name, each in traits.items():
        # A field that a later Gemmery added is ignored.
        fields = {key: x for key, x in description_in(each).items() if key in Kernel._fields}
        kernels.append(Kernel(name, each["operation"], each["layout"], **fields))
    return kernels


@functools.cache
def _kernels_of(binary: Binary) -> list[Kernel]:
    return read_kernels(binary.traits)


def find_kernels(
    binary: Binary,
    kind: str | None = None,
    dtype: str | None = None,
    *,
    operation: str | None = None,
    forced: str | None = None,
    **variant: object,
) -> list[Kernel]:
    """The kernels that match every argument that is not None, in the library's order.

    If the kernel named `forced` is among them, it is the only one.
    """
    wanted = {key: value for key, value in variant.items() if value is not None}.items()
    found = [
        kernel
        for kernel in _kernels_of(binary)
        if kind in (None, kernel.kind)
        and dtype in (None, kernel.dtype)
        and operation in (None, kernel.operation)
        and kernel.variant.items() >= wanted
    ]
    return [kernel for kernel in found if kernel.name == forced] or found


def only_variant(kernels: Sequence[Kernel], *keys: str) -> Kernel:
    """One of the kernels. If they differ in any of `keys`, the caller is asked to choose."""
    for key in keys:
        if len(values := {kernel.variant[key] for kernel in kernels}) > 1:
            argument = "out_dtype" if key == "output" else key
            raise OperandError(f"variant: pass {argument}=, as one of {', '.join(sorted(values))}")
    return min(kernels, key=lambda kernel: kernel.operation)


def listing(kernels: Iterable[Kernel]) -> str:
    """The kernels' operations and dtypes, for a message."""
    return ", ".join(sorted({f"{kernel.operation} ({kernel.dtype})" for kernel in kernels}))
