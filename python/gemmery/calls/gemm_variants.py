"""The calls for GEMM's variants: fused, batched, grouped, scaled and streamed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from ..runtime.abi import Binary, View
from ..runtime.errors import OperandError, UnsupportedError
from ..runtime.plans import Arrays, Call, describes
from .caller import Caller
from .gemm_abi import fitted_scales, variant_arguments
from .kernels import Kernel, find_kernels, listing, only_variant
from .operands import as_matrix, check_out_dtype, dtype_argument
from .preshuffle import Preshuffled

STREAMING_NUMBERS = (
    "tiles_per_chunk_m", "tile_idx_pivot_m", "num_chunks", "rows_per_chunk", "pivot_rows",
    "free_multiprocessors", "timeout_ms",
)  # fmt: skip


class Settings(NamedTuple):
    """The keywords that `gemm` and all its variants take."""

    alpha: float = 1.0
    beta: float = 0.0
    kernel: str | None = None
    options: str | None = None

    def check(self, has_out: bool, op_scale: float = 1.0) -> None:
        for name, scalar in (("alpha", self.alpha), ("beta", self.beta), ("op_scale", op_scale)):
            if not isinstance(scalar, Real):
                given = type(scalar).__name__
                raise OperandError(f"scalar: {name} is a {given}, not a real number")
        if not has_out and self.beta != 0:
            raise OperandError("beta: it scales the old contents of out, and no out was given")


DEFAULT_SETTINGS = tuple(Settings())


def _settings(given: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(Settings(**given)) if given else DEFAULT_SETTINGS


def _listed(operands: Any) -> Sequence[Any]:
    if not isinstance(operands, (list, tuple)) or isinstance(operands, Preshuffled):
        return (operands,)
    if not operands:
        raise OperandError("operands: a list of them is empty")
    return operands


def _unwrapped(bs: Sequence[Any]) -> tuple[tuple[int, ...], Sequence[Any]]:
    """The warp tile for which the Bs are preshuffled, or () if they are not, and their arrays."""
    tiles = [tuple(b.warp_tile) if isinstance(b, Preshuffled) else () for b in bs]
    if tiles.count(tiles[0]) < len(tiles):
        raise OperandError("preshuffle: the Bs are not all preshuffled alike")
    return tiles[0], [b.array for b in bs] if tiles[0] else bs


class GemmVariantCalls(Caller):
    """The methods for GEMM's variants. Their `settings` are alpha, beta, kernel and options."""

    def fused_gemm(
        self,
        a: Any,
        b: Any,
        *ds: Any,
        op: str | None = None,
        a_op: str | None = None,
        b_op: str | None = None,
        op_scale: float = 1.0,
        out: Any = None,
        out_dtype: Any = None,
        **settings: Any,
    ) -> Any:
        """Returns op(alpha * a_op(*a) @ b_op(*b), *ds) + beta * out.

        `a` and `b` are arrays, or lists of them. A D has the output's shape, or is one row. An op
        need be named only where the library holds several that take these operands.
        """
        as_, (warp_tile, bs) = _listed(a), _unwrapped(_listed(b))
        arrays = (*as_, *bs, *ds, out)
        variant = (
            warp_tile,
            len(as_),
            len(bs),
            op,
            a_op,
            b_op,
            dtype_argument(out_dtype),
            op_scale,
        )
        written = (len(arrays) - 1,)
        return self._call("fused_gemm", arrays, written, variant + _settings(settings))[0]

    def batched_gemm(self, a: Any, b: Any, out: Any = None, **settings: Any) -> Any:
        """Multiplies `a` of (batch, M, K) by `b` of (batch, K, N). Either may be one matrix."""
        warp_tile, [b] = _unwrapped([b])
        return self._call("batched_gemm", (a, b, out), (2,), (warp_tile, *_settings(settings)))[0]

    def grouped_gemm(
        self,
        a: Any,
        b: Any,
        ends: Any = None,
        *,
        ds: Sequence[Any] = (),
        op: str | None = None,
        scale_a: Any = None,
        scale_b: Any = None,
        accumulation: str | None = None,
        out: Any = None,
        out_dtype: Any = None,
        **settings: Any,
    ) -> Any:
        """Multiplies rows ends[g - 1]:ends[g] of `a` by b[g], for each group g.

        Without `ends`, `a` and `b` are lists with a matrix for each group, as are each of `ds`, the
        scales, `out` and the result.
        """
        if not isinstance(ds, (list, tuple)):
            raise OperandError(f"type: ds is a {type(ds).__name__}, not a list of the Ds")
        count = len(_listed(a)) if ends is None else 1
        columns = [a, b, scale_a, scale_b, ends, *ds, out]
        if ends is None:
            columns = [[None] * count if column is None else column for column in columns]
        else:
            columns = [[column] for column in columns]
        if any(not isinstance(x, (list, tuple)) or len(x) != count for x in columns):
            raise OperandError("groups: without ends, the operands are lists of one length")
        warp_tile, columns[1] = _unwrapped(columns[1])
        arrays = [column[group] for group in range(count) for column in columns]
        written = tuple(range(len(columns) - 1, len(arrays), len(columns)))
        variant = (warp_tile, count, op, accumulation, dtype_argument(out_dtype))
        outputs = self._call("grouped_gemm", arrays, written, variant + _settings(settings))
        return outputs if ends is None else outputs[0]

    def scaled_gemm(
        self,
        a: Any,
        b: Any,
        scale_a: Any = None,
        scale_b: Any = None,
        *,
        accumulation: str | None = None,
        out: Any = None,
        out_dtype: Any = None,
        **settings: Any,
    ) -> Any:
        """Multiplies fp8 operands. The shapes of the fp32 scales say what each applies to."""
        given = (accumulation, dtype_argument(out_dtype), *_settings(settings))
        return self._call("scaled_gemm", (a, b, scale_a, scale_b, out), (4,), given)[0]

    def streamed_gemm(
        self,
        a: Any,
        b: Any,
        chunk_signals: Any,
        status: Any,
        *,
        tiles_per_chunk_m: int = 0,
        tile_idx_pivot_m: int = 0,
        num_chunks: int | None = None,
        rows_per_chunk: int = 0,
        pivot_rows: int = 0,
        free_multiprocessors: int = 0,
        timeout_ms: int = 10_000,
        out: Any = None,
        **settings: Any,
    ) -> Any:
        """Multiplies each chunk of a's rows once its int32 signal is not zero.

        A wait that passes the time limit writes 1 + its chunk to the int32 `status`, and the rows
        that did not arrive come out as NaN.
        """
        if isinstance(a, np.ndarray):
            raise UnsupportedError("streamed: the operands must be on the device, not NumPy arrays")
        given = (
            tiles_per_chunk_m, tile_idx_pivot_m, num_chunks, rows_per_chunk, pivot_rows,
            free_multiprocessors, timeout_ms, *_settings(settings),
        )  # fmt: skip
        return self._call("streamed_gemm", (a, b, out, chunk_signals, status), (2, 4), given)[0]


@dataclass(frozen=True)
class Product:
    """The positions, among a call's arrays, of one product, one batch or one set of groups."""

    as_: Sequence[int]
    bs: Sequence[int]
    out: int
    ds: Sequence[int] = ()
    scales: Sequence[int] = ()
    ends: int | None = None


class _Views:
    """One product's operands, as the C ABI takes them."""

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

    def scales_as(self, kind: str) -> list[View] | None:
        return fitted_scales(kind, self.scales, math.prod(self.shape[:-1]), self.bs[0].shape)

    def listed(self, variant: Mapping[str, Any]) -> Iterator[View]:
        yield from (*self.as_, *self.bs, *self.ds, *(self.scales_as(variant["scales"]) or ()))
        out, ends = self.product.out, self.product.ends
        if ends is not None:
            yield self._arrays.view("ends", ends)
        # No kernel writes the rows past the last end, and only the device knows where that is.
        output = self._arrays.output("out", out, self.shape, variant["output"], ends is not None)
        yield self._folded("out", output)


def _kernel_for(
    binary: Binary, asked_for: Mapping[str, Any], forced: str | None, views: Sequence[_Views]
) -> Kernel:
    """A kernel of the one variant that fits. A None in `asked_for` matches any value."""
    first = views[0]
    dtype = first.as_[0].dtype
    wanted: dict[str, Any] = {
        "batching": "", "streamed": False, "preshuffle": [],
        "a_tensors": len(first.as_), "b_tensors": len(first.bs), "d_tensors": len(first.ds),
        **asked_for,
    }  # fmt: skip
    found = [
        kernel
        for kernel in find_kernels(binary, "gemm_variant", dtype, forced=forced, **wanted)
        if all(each.scales_as(kernel.variant["scales"]) is not None for each in views)
    ]
    if not found:
        asked = "".join(f", {key}={value}" for key, value in wanted.items() if value)
        scales = [s.shape for s in first.scales if s]
        raise UnsupportedError(
            f"variant: none has input={dtype}{asked}{f' and scales of {scales}' * bool(scales)}; "
            f"this library has {listing(find_kernels(binary, 'gemm_variant')) or 'no variant'}"
        )
    # Kinds of scales that fit the same shapes compute the same result.
    return only_variant(found, "op", "a_op", "b_op", "output", "accumulation")


def _describe(
    binary: Binary,
    arrays: Arrays,
    products: Sequence[Product],
    given: Sequence[Any],
    wanted: dict[str, Any],
    **arguments: float,
) -> Call:
    settings = Settings(*given)
    views = [_Views(arrays, each, wanted.get("batching") == "batched") for each in products]
    outs = [arrays.view("out", each.out) for each in products if arrays.has(each.out)]
    if outs:
        check_out_dtype(wanted.get("output"), outs[0])
        wanted["output"] = outs[0].dtype
    settings.check(len(outs) == len(products), arguments.get("op_scale", 1.0))
    kernel = _kernel_for(binary, wanted, settings.kernel, views)
    operands = [view for each in views for view in each.listed(kernel.variant)]
    struct = variant_arguments(settings.alpha, settings.beta, **arguments)
    return Call(kernel.operation, operands, struct, settings.kernel, settings.options)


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
    """The arrays are the As, the Bs, the Ds and the output."""
    first_d, out = a_count + b_count, len(arrays) - 1
    product = Product(range(a_count), range(a_count, first_d), out, range(first_d, out))
    wanted = {"preshuffle": list(warp_tile), "op": op, "a_op": a_op, "b_op": b_op, "output": output}
    return _describe(binary, arrays, [product], settings, wanted, op_scale=op_scale)


@describes("batched_gemm")
def _batched(binary: Binary, arrays: Arrays, warp_tile: Sequence[int], *settings: Any) -> Call:
    wanted = {"preshuffle": list(warp_tile), "batching": "batched"}
    return _describe(binary, arrays, [Product([0], [1], 2)], settings, wanted)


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
    return _describe(binary, arrays, products, settings, wanted)


@describes("scaled_gemm")
def _scaled(
    binary: Binary, arrays: Arrays, accumulation: str | None, output: str | None, *settings: Any
) -> Call:
    wanted = {"op": "", "accumulation": accumulation, "output": output}
    return _describe(binary, arrays, [Product([0], [1], 4, scales=(2, 3))], settings, wanted)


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
