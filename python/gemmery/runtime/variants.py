"""Finds the variant that a call means among a library's kernels, and lists its operands."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .abi import Binary, PlannedCall, View, variant_arguments
from .dtypes import SCALINGS, scale_shapes
from .errors import OperandError, UnsupportedError
from .operands import Settings, as_matrix, check_out_dtype, check_settings
from .preshuffling import Preshuffled


@dataclass
class Product:
    """One product's arrays; or, where they have a further dimension, a batch or packed groups."""

    as_: Sequence[Any]
    bs: Sequence[Any]
    ds: Sequence[Any] = ()
    scales: tuple[Any, Any] = (None, None)
    ends: Any = None
    out: Any = None


@dataclass
class Request:
    """What the caller said of the variant. None leaves the choice to the library."""

    products: list[Product]
    settings: Settings
    wanted: dict[str, object]
    arguments: dict[str, float] = field(default_factory=dict)


def _fitted(view: View, shape: tuple[int, ...]) -> View | None:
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

    def __init__(self, adapter: Any, first: Any, product: Product, batched: bool) -> None:
        def view(name: str, array: Any) -> Any:
            return adapter.view(name, array, first)

        self.product, self._view, self._batched = product, view, batched
        self.warp_tile = next((b.warp_tile for b in product.bs if isinstance(b, Preshuffled)), ())
        as_ = [view("a", a) for a in product.as_]
        self.bs = [view("b", b.array if isinstance(b, Preshuffled) else b) for b in product.bs]
        a, b = as_[0].shape, self.bs[0].shape
        ranks = {2, 3} if batched else {3} if product.ends is not None else {2}
        if len(b) not in ranks or (len(a) not in ranks if batched else not a) or a[-1] != b[-2]:
            form = "(batch, M, K) and (batch, K, N)" if batched else "(..., K) and (K, N)"
            form = "(rows, K) and (groups, K, N)" if ranks == {3} else form
            raise OperandError(f"shape: a is {a} and b is {b}; they must be {form}")
        self.shape = (*a[:-1], b[-1])
        if batched:
            counts = {shape[0] for shape in (a, b) if len(shape) == 3} - {1}
            self.shape = (min(counts, default=1), a[-2], b[-1])
            self.bs = [self._folded("b", each) for each in self.bs]
        self.as_ = [self._folded("a", each) for each in as_]
        self.ds = [self._folded("d", view("d", d)) for d in product.ds]
        self.scales = [s if s is None else view("a scale", s) for s in product.scales]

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
        fitted = [_fitted(s, shape) for s, shape in zip(self.scales, shapes, strict=True) if s]
        return None if None in fitted else [view for view in fitted if view]

    def listed(self, scales: str, out: Any) -> Iterator[View]:
        yield from (*self.as_, *self.bs, *self.ds, *(self.scales_as(scales) or ()))
        if self.product.ends is not None:
            yield self._view("ends", self.product.ends)
        output = self._view("out", out)
        if output.shape != self.shape:
            raise OperandError(f"shape: out is {output.shape}, and the product is {self.shape}")
        yield self._folded("out", output)


def variants_of(binary: Binary) -> dict[tuple[str, str], Mapping[str, Any]]:
    """By operation and input type."""
    return {
        (traits["operation"], traits["variant"]["input"]): traits["variant"]
        for traits in binary.traits.values()
        if "variant" in traits
    }


def _find(
    binary: Binary, request: Request, views: Sequence[_Views]
) -> tuple[str, Mapping[str, Any]]:
    first = views[0]
    wanted = {
        "batching": "", "streamed": False, "input": first.as_[0].dtype,
        "preshuffle": list(first.warp_tile), "a_tensors": len(first.as_),
        "b_tensors": len(first.bs), "d_tensors": len(first.ds),
    } | {key: value for key, value in request.wanted.items() if value is not None}  # fmt: skip
    if any(each.warp_tile != first.warp_tile for each in views):
        raise OperandError("preshuffle: the groups' Bs are not all preshuffled alike")
    held, forced = variants_of(binary), binary.traits.get(request.settings.kernel or "")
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


def run_variant(adapter: Any, binary: Binary, request: Request) -> list[Any]:
    """Gives each product's output."""
    settings, products = request.settings, request.products
    check_settings(settings, request.arguments.get("op_scale", 1.0))
    first, batched = products[0].as_[0], request.wanted.get("batching") == "batched"
    views = [_Views(adapter, first, product, batched) for product in products]
    outs = [adapter.view("out", p.out, first) for p in products if p.out is not None]
    if outs:
        check_out_dtype(request.wanted.get("output"), outs[0])
        request.wanted["output"] = outs[0].dtype
    if len(outs) < len(products) and settings.beta != 0:
        raise OperandError("beta: it scales the old contents of out, and no out was given")
    operation, variant = _find(binary, request, views)
    outputs = [
        adapter.empty(first, each.shape, variant["output"]) if p.out is None else p.out
        for p, each in zip(products, views, strict=True)
    ]
    operands = [
        v
        for each, out in zip(views, outputs, strict=True)
        for v in each.listed(variant["scales"], out)
    ]
    arguments = variant_arguments(settings.alpha, settings.beta, **request.arguments)
    run_operation(adapter, binary, operation, first, operands, outputs, settings, arguments)
    return outputs


def run_operation(
    adapter: Any,
    binary: Binary,
    operation: str,
    first: Any,
    operands: Sequence[View],
    outputs: Sequence[Any],
    settings: Settings,
    arguments: Any = None,
) -> None:
    with adapter.writing(binary, first, outputs):
        call = PlannedCall(
            binary, operands, arguments,
            operation=operation, kernel=settings.kernel, options=settings.options,
        )  # fmt: skip
        adapter.launch(call, first, [operand.address for operand in operands])
