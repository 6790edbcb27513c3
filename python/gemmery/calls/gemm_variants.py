"""Finds the variant that a call means among a library's kernels, and lists its operands."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ..runtime.abi import Binary, View
from ..runtime.errors import OperandError, UnsupportedError
from ..runtime.plans import Arrays, Call, describes
from .gemm_abi import SCALINGS, scale_shapes, variant_arguments
from .operands import Settings, as_matrix, check_out_dtype, check_settings

STREAMING_NUMBERS = (
    "tiles_per_chunk_m", "tile_idx_pivot_m", "num_chunks", "rows_per_chunk", "pivot_rows",
    "free_multiprocessors", "timeout_ms",
)  # fmt: skip


@dataclass(frozen=True)
class Product:
    """The positions of one product's arrays. With a further dimension, those are a batch or
    packed groups.
    """

    as_: Sequence[int]
    bs: Sequence[int]
    out: int
    ds: Sequence[int] = ()
    scales: Sequence[int] = ()
    ends: int | None = None


def fitted_to(view: View, shape: tuple[int, ...]) -> View | None:
    """The view in that shape, if the two differ only in dimensions of 1."""
    given = [(n, stride) for n, stride in zip(view.shape, view.strides, strict=True) if n != 1]
    if [n for n, _ in given] != [n for n in shape if n != 1]:
        return None
    strides = iter(stride for _, stride in given)
    return View(
        view.address, view.dtype, shape, tuple(1 if n == 1 else next(strides) for n in shape)
    )


class _Views:
    """One product's, as the C ABI takes them."""

    def __init__(self, arrays: Arrays, product: Product, batched: bool) -> None:
        self.product, self._arrays, self._batched = product, arrays, batched
        view = arrays.view
        as_ = [view("a", a) for a in product.as_]
        self.bs = [view("b", b) for b in product.bs]
        a, b = as_[0].shape, self.bs[0].shape
        ranks = {2, 3} if batched else {3} if product.ends is not None else {2}
        if len(b) not in ranks or (len(a) not in ranks if batched else not a) or a[-1] != b[-2]:
            form = "(batch, M, K) and (batch, K, N)" if batched else "(..., K) and (K, N)"
            form = "(rows, K) and (groups, K, N)" if ranks == {3} else form
            raise OperandError(f"shape: a is {a} and b is {b}; they must be {form}")
        self.shape = (*a[:-1], b[-1])
        if batched:
            counts = (shape[0] for shape in (a, b) if len(shape) == 3 and shape[0] != 1)
            self.shape = (next(counts, 1), a[-2], b[-1])
            self.bs = [self._folded("b", each) for each in self.bs]
        self.as_ = [self._folded("a", each) for each in as_]
        self.ds = [self._folded("d", view("d", d)) for d in product.ds]
        self.scales = [arrays.optional("a scale", s) for s in product.scales] or [None, None]

    def _folded(self, name: str, view: View) -> View:
        if not view.shape:
            raise OperandError(f"shape: {name} has no dimensions")
        if not self._batched:
            return as_matrix(name, view)
        return (
            view if len(view.shape) == 3 else View(*view[:2], (1, *view.shape), (0, *view.strides))
        )

    def scales_as(self, scales: str) -> list[View] | None:
        """None, unless the given scales are of that kind."""
        if [s is not None for s in self.scales] != [bool(kind) for kind in SCALINGS[scales]]:
            return None
        *stack, k, n = self.bs[0].shape
        of_a, of_b = scale_shapes(scales, math.prod(self.shape[:-1]), n, k)
        shapes = of_a, (*stack, *of_b)
        fitted = [fitted_to(s, shape) for s, shape in zip(self.scales, shapes, strict=True) if s]
        return None if None in fitted else [view for view in fitted if view]

    def listed(self, variant: Mapping[str, Any]) -> Iterator[View]:
        yield from (*self.as_, *self.bs, *self.ds, *(self.scales_as(variant["scales"]) or ()))
        out, ends = self.product.out, self.product.ends
        if ends is not None:
            yield self._arrays.view("ends", ends)
        # No kernel writes the rows past the last end, and only the device knows where that is.
        output = self._arrays.output("out", out, self.shape, variant["output"], ends is not None)
        yield self._folded("out", output)


def variants_of(binary: Binary) -> dict[tuple[str, str], Mapping[str, Any]]:
    """By operation and input type."""
    return {
        (traits["operation"], traits["variant"]["input"]): traits["variant"]
        for traits in binary.traits.values()
        if "variant" in traits
    }


def _find(
    binary: Binary, asked_for: Mapping[str, object], kernel: str | None, views: Sequence[_Views]
) -> tuple[str, Mapping[str, Any]]:
    """A value of None in `asked_for` leaves that choice to the library."""
    first = views[0]
    wanted = {
        "batching": "", "streamed": False, "input": first.as_[0].dtype, "preshuffle": [],
        "a_tensors": len(first.as_), "b_tensors": len(first.bs), "d_tensors": len(first.ds),
    } | {key: value for key, value in asked_for.items() if value is not None}  # fmt: skip
    held, forced = variants_of(binary), binary.traits.get(kernel or "")
    found = {
        name: variant
        for (name, _), variant in held.items()
        if variant.items() >= wanted.items()
        and all(each.scales_as(variant["scales"]) is not None for each in views)
        and (forced is None or forced["operation"] == name)
    }
    if not found:
        asked = ", ".join(f"{key}={value}" for key, value in wanted.items() if value)
        scales = [s.shape for s in first.scales if s]
        names = ", ".join(sorted({f"{name} ({dtype})" for name, dtype in held})) or "no variant"
        raise UnsupportedError(
            f"variant: none has {asked}{f' and scales of {scales}' * bool(scales)}; "
            f"this library has {names}"
        )
    # Kinds of scales that fit the same shapes compute the same.
    for key in ("op", "a_op", "b_op", "output", "accumulation"):
        if len(values := {variant[key] for variant in found.values()}) > 1:
            argument = "out_dtype" if key == "output" else key
            raise OperandError(f"variant: pass {argument}=, as one of {', '.join(sorted(values))}")
    return min(found.items(), key=lambda item: item[0])


def _describe(
    binary: Binary,
    arrays: Arrays,
    products: Sequence[Product],
    given: Sequence[Any],
    wanted: dict[str, object],
    **arguments: float,
) -> Call:
    settings = Settings(*given)
    check_settings(settings, arguments.get("op_scale", 1.0))
    views = [_Views(arrays, each, wanted.get("batching") == "batched") for each in products]
    outs = [arrays.view("out", each.out) for each in products if arrays.has(each.out)]
    if outs:
        check_out_dtype(wanted.get("output"), outs[0])
        wanted["output"] = outs[0].dtype
    if len(outs) < len(products) and settings.beta != 0:
        raise OperandError("beta: it scales the old contents of out, and no out was given")
    operation, variant = _find(binary, wanted, settings.kernel, views)
    operands = [view for each in views for view in each.listed(variant)]
    struct = variant_arguments(settings.alpha, settings.beta, **arguments)
    return Call(operation, operands, struct, settings.kernel, settings.options)


@describes("fused_gemm")
def _fused(
    binary: Binary,
    arrays: Arrays,
    warp_tile: Sequence[int],
    a_count: int,
    b_count: int,
    op: str | None,
    a_op: str | None,
    b_op: str | None,
    output: str | None,
    op_scale: float,
    *settings: Any,
) -> Call:
    """Its arrays are the As, the Bs, the Ds and the output."""
    first_d, out = a_count + b_count, len(arrays) - 1
    product = Product(range(a_count), range(a_count, first_d), out, range(first_d, out))
    wanted = {"preshuffle": list(warp_tile), "op": op, "a_op": a_op, "b_op": b_op, "output": output}
    return _describe(binary, arrays, [product], settings, {**wanted}, op_scale=op_scale)


@describes("batched_gemm")
def _batched(binary: Binary, arrays: Arrays, warp_tile: Sequence[int], *settings: Any) -> Call:
    wanted = {"preshuffle": list(warp_tile), "batching": "batched"}
    return _describe(binary, arrays, [Product([0], [1], 2)], settings, {**wanted})


@describes("grouped_gemm")
def _grouped(
    binary: Binary,
    arrays: Arrays,
    warp_tile: Sequence[int],
    groups: int,
    op: str | None,
    accumulation: str | None,
    output: str | None,
    *settings: Any,
) -> Call:
    """Each group's arrays are a, b, the two scales, the ends, the Ds and the output."""
    width = len(arrays) // groups
    products = [
        Product(
            [at], [at + 1], at + width - 1, range(at + 5, at + width - 1), (at + 2, at + 3),
            at + 4 if arrays.has(at + 4) else None,
        )
        for at in range(0, len(arrays), width)
    ]  # fmt: skip
    wanted = {
        "preshuffle": list(warp_tile), "batching": "grouped", "accumulation": accumulation,
        "output": output, "op": op if op or products[0].ds else "",
    }  # fmt: skip
    return _describe(binary, arrays, products, settings, {**wanted})


@describes("scaled_gemm")
def _scaled(
    binary: Binary, arrays: Arrays, accumulation: str | None, output: str | None, *settings: Any
) -> Call:
    wanted = {"op": "", "accumulation": accumulation, "output": output}
    return _describe(binary, arrays, [Product([0], [1], 4, scales=(2, 3))], settings, {**wanted})


@describes("streamed_gemm")
def _streamed(binary: Binary, arrays: Arrays, *given: Any) -> Call:
    pointers = {
        "chunk_signals": arrays.view("chunk_signals", 3),
        "status": arrays.view("status", 4),
    }
    for name, view in pointers.items():
        if (
            view.dtype != "int32"
            or len(view.shape) != 1
            or view.shape[0] < 1
            or (view.shape[0] > 1 and view.strides != (1,))
        ):
            raise OperandError(f"streamed: {name} must be a contiguous int32 vector, not empty")
    signals = int(pointers["chunk_signals"].shape[0])
    numbers = dict(zip(STREAMING_NUMBERS, given, strict=False))
    if numbers["num_chunks"] is None:
        numbers["num_chunks"] = signals
    for name, number in numbers.items():
        most = signals if name == "num_chunks" else 2**31 - 1
        if not isinstance(number, Integral) or not 0 <= int(number) <= most:
            raise OperandError(f"{name}: {number!r} is not a whole number from 0 to {most}")
    settings = given[len(numbers) :]
    call = _describe(
        binary, arrays, [Product([0], [1], 2)], settings, {"streamed": True}, **numbers
    )
    return call._replace(pointers=pointers)
