"""Cuts a batch or groups into single products."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gemmery.contracts.cases import Case
from gemmery.operations.gemm.signature import GemmSignature
from gemmery.runtime.abi import View
from gemmery.runtime.dtypes import bytes_of


@dataclass(frozen=True)
class Product:
    """The matrices of one product."""

    as_: list[View]
    bs: list[View]
    ds: list[View]
    scales: list[View | None]  # A's and B's
    old: View | None  # what C held before, where beta is not zero
    result: View
    bias: View | None = None
    residual: View | None = None
    up: View | None = None  # a gated layer's second weight


def _rows(view: View, first: int, count: int) -> View:
    address = view.address + bytes_of(view.dtype, first * view.strides[0])
    return view._replace(address=address, shape=(count, *view.shape[1:]))


def _layer(view: View, index: int) -> View:
    return View(_rows(view, index, 1).address, view.dtype, view.shape[1:], view.strides[1:])


def products(
    signature: GemmSignature, case: Case, inputs: Sequence[View], results: Sequence[View]
) -> Iterator[Product]:
    """Yields each product that is not empty, given views of all the inputs and the results."""
    names = [operand.name for operand in signature.operands(case) if operand.is_read]
    packed, first_row = signature.is_packed(case), 0
    for index, (m, _, _) in enumerate(case.shapes):
        named = [*zip(names, inputs, strict=True), ("result", results[index % len(results)])]
        if packed:
            for position, (name, view) in enumerate(named):
                if name in ("B", "scales of B"):
                    named[position] = name, _layer(view, index)
                elif view.shape[0] == case.m:  # a bias, or a scale for all of A, is shared
                    named[position] = name, _rows(view, first_row, m)
            first_row += m
        elif signature.variant.batching == "batched":
            named = [(name, _layer(view, index)) for name, view in named]
        else:
            count = len(inputs) // len(results)
            named = [*named[index * count :][:count], named[-1]]

        def called(wanted: str, among: list[tuple[str, View]] = named) -> list[View]:
            return [view for name, view in among if name == wanted]

        optional = "scales of A", "scales of B", "C", "bias", "residual", "up"
        *scales, old, bias, residual, up = (next(iter(called(name)), None) for name in optional)
        if all(named[-1][1].shape):
            matrices = called("A"), called("B"), called("D"), scales, old, named[-1][1]
            yield Product(*matrices, bias, residual, up)
