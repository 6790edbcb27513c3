"""What `gemmery.load` returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from . import pickles  # noqa: F401
from .calls import (  # noqa: F401 (they register their calls)
    attention,
    layers,
    quantized,
)
from .calls.declared import roles_in
from .calls.gemm_variants import variants_of
from .calls.operands import Settings
from .calls.preshuffle import Preshuffled, shuffle
from .frameworks import adapter_for, caller_for, callers, join_pytorch_when_imported
from .quantization.formats import PackedWeight
from .quantization.weights import pack_weight
from .runtime.abi import Binary, Choice
from .runtime.dtypes import DTYPES, dtype_named
from .runtime.errors import OperandError, UnsupportedError
from .runtime.origins import Origin, library_from
from .runtime.plans import Plan

_DEFAULTS = tuple(Settings())


def _settings(given: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(Settings(**given)) if given else _DEFAULTS


def _listed(operands: Any) -> Sequence[Any]:
    if not isinstance(operands, (list, tuple)) or isinstance(operands, Preshuffled):
        return (operands,)
    if not operands:
        raise OperandError("operands: a list of them is empty")
    return operands


def _unwrapped(bs: Sequence[Any]) -> tuple[tuple[int, ...], Sequence[Any]]:
    """The warp tile for which the Bs are preshuffled, which may be empty, and their arrays."""
    tiles = [tuple(b.warp_tile) if isinstance(b, Preshuffled) else () for b in bs]
    if tiles.count(tiles[0]) < len(tiles):
        raise OperandError("preshuffle: the Bs are not all preshuffled alike")
    return tiles[0], [b.array for b in bs] if tiles[0] else bs


def _as_column(array: Any) -> Any:
    """What is no array is left for the call to refuse."""
    return array[..., None] if hasattr(array, "ndim") else array


def _type_named(dtype: Any) -> str | None:
    """From our name for it, or a framework's dtype."""
    if dtype is None or (isinstance(dtype, str) and dtype in DTYPES):
        return dtype
    return dtype_named("out_dtype", getattr(dtype, "__name__", str(dtype)).removeprefix("torch."))


class Library:
    """A release, or one kernel. It may be used from several threads at once.

    The variants' `settings` are `gemm`'s: alpha, beta, kernel and options. The methods only list
    their arguments, since torch.compile traces them. The calls' descriptions do the checking.
    """

    def __init__(
        self, binary: Binary, origin: Origin, manifest: Mapping[str, Any] | None = None
    ) -> None:
        self._binary, self._origin = binary, origin
        self._choices = (manifest or {}).get("choices", ())  # a release's tuned problems
        self._is_batch_invariant = bool((manifest or {}).get("batch_invariant"))
        self._roles = roles_in(binary)

    def __reduce__(self) -> tuple[Any, ...]:
        return library_from, tuple(self._origin)

    def __copy__(self) -> "Library":
        return self

    def __deepcopy__(self, copies: object) -> "Library":
        return self

    def __repr__(self) -> str:
        return f"<gemmery.Library: {len(self.kernels)} kernels for {self.arch}>"

    @property
    def arch(self) -> str:
        return self._binary.arch

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(self._binary.traits)

    def _binary_for(self, first: Any) -> Binary:
        """Every plan goes through here, since a merged release has one for each device."""
        return self._binary

    def _part_on(self, device: Any) -> "Library":
        """The library of one arch that would serve this PyTorch device."""
        return self

    def _loaded_parts(self) -> Sequence["Library"]:
        return (self,)

    def _call(
        self, name: str, arrays: Sequence[Any], written: Sequence[int], settings: tuple[Any, ...]
    ) -> list[Any]:
        caller = callers.get(type(arrays[0])) or caller_for(arrays[0])
        return caller(self, name, arrays, written, settings)

    def gemm(
        self,
        a: Any,
        b: Any,
        out: Any = None,
        *,
        alpha: float = 1.0,
        beta: float = 0.0,
        kernel: str | None = None,
        options: str | None = None,
    ) -> Any:
        """Returns alpha * a @ b + beta * out, for `a` of (..., K) and `b` of (K, N).

        `kernel` forces one of `kernels`, and `options` sets its run-time options.
        """
        if type(b) is Preshuffled:
            return self.fused_gemm(
                a, b, out=out, alpha=alpha, beta=beta, kernel=kernel, options=options
            )
        return self._call("gemm", (a, b, out), (2,), (alpha, beta, kernel, options))[0]

    def select(self, a: Any, b: Any, out: Any = None) -> Choice:
        """Which kernel `gemm` would run on these operands, with which options."""
        plan = Plan(adapter_for(a), self._binary_for(a), "gemm", (a, b, out), (2,), _DEFAULTS)
        return plan.call.choice

    def linear(
        self,
        x: Any,
        weight: Any,
        bias: Any = None,
        activation: str | None = None,
        residual: Any = None,
        *,
        out: Any = None,
        scale_x: Any = None,
        scale_weight: Any = None,
        out_dtype: Any = None,
        accumulation: str | None = None,
        kernel: str | None = None,
        options: str | None = None,
    ) -> Any:
        """Returns activation(x @ weight.T + bias) + residual, for a `weight` of (N, K).

        `activation` is relu, silu, gelu or gelu_tanh. The scales, `out_dtype` and `accumulation`
        are for fp8, as in `scaled_gemm`, but `scale_weight` lies as the weight does.
        """
        weight = getattr(
            weight, "packed", weight
        )  # A packed layer's weight carries its PackedWeight.
        if type(weight) is PackedWeight:
            if any([x is not None for x in (scale_x, scale_weight, out_dtype, accumulation)]):  # noqa: C419
                raise OperandError("weight: a packed one has its own scales, and keeps x's dtype")
            packed = (activation, kernel, options, weight.format, *weight.shape)
            tensors = (x, weight.array, bias, residual, out)
            return self._call("quantized_linear", tensors, (4,), packed)[0]
        is_vector = getattr(weight, "ndim", 2) == 1
        if is_vector:
            weight = weight[None]
            bias, residual, out = [_as_column(each) for each in (bias, residual, out)]
        arrays, settings = (x, weight, bias, residual, out), (activation, kernel, options)
        if scale_x is None and scale_weight is None and out_dtype is None and accumulation is None:
            [y] = self._call("linear", arrays, (4,), settings)
        else:
            given = (*settings, _type_named(out_dtype), accumulation)
            [y] = self._call("scaled_linear", (*arrays, scale_x, scale_weight), (4,), given)
        return y[..., 0] if is_vector else y

    def gated_linear(
        self,
        x: Any,
        gate_weight: Any,
        up_weight: Any = None,
        activation: str | None = "silu",
        *,
        out: Any = None,
        kernel: str | None = None,
        options: str | None = None,
    ) -> Any:
        """Returns activation(x @ gate_weight.T) * (x @ up_weight.T), for weights of (N, K).

        Without `up_weight`, `gate_weight` is (2 N, K): the gate's rows, and then the up's.
        """
        gate_weight = getattr(gate_weight, "packed", gate_weight)
        up_weight = getattr(up_weight, "packed", up_weight)
        settings = (activation, kernel, options)
        if type(gate_weight) is not PackedWeight and type(up_weight) is not PackedWeight:
            return self._call("gated_linear", (x, gate_weight, up_weight, out), (3,), settings)[0]
        up = gate_weight if up_weight is None else up_weight
        if type(gate_weight) is not type(up) or gate_weight[1:] != up[1:]:
            raise OperandError("up_weight: it must be packed as gate_weight is, and have its shape")
        arrays = (x, gate_weight.array, None if up_weight is None else up.array, out)
        return self._call(
            "quantized_gated_linear", arrays, (3,), (*settings, up.format, *up.shape)
        )[0]

    def pack_weight(self, tensors: Any, format: str | None = None, **config: Any) -> PackedWeight:
        """Packs one layer's quantised weight, once, for `linear` or `gated_linear`.

        `format` is gptq, awq or compressed-tensors, with the layer's tensors by name and the
        checkpoint's quantization_config. A format such as int4_g128 rounds an (N, K) array instead.
        """
        return pack_weight(tensors, format, config)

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
        variant = (warp_tile, len(as_), len(bs), op, a_op, b_op, _type_named(out_dtype), op_scale)
        return self._call("fused_gemm", arrays, (len(arrays) - 1,), variant + _settings(settings))[
            0
        ]

    def batched_gemm(
        self,
        a: Any,
        b: Any,
        out: Any = None,
        **settings: Any,
    ) -> Any:
        """For `a` of (batch, M, K) and `b` of (batch, K, N). Either may be one matrix for all."""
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
        """With `ends`, rows ends[g - 1]:ends[g] of `a` are multiplied by b[g].

        Without, `a` and `b` are lists with a matrix for each group, as are each of `ds`, the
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
        variant = (warp_tile, count, op, accumulation, _type_named(out_dtype))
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
        """For fp8 operands, with fp32 scales whose shapes say what they apply to."""
        given = (accumulation, _type_named(out_dtype), *_settings(settings))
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

    def preshuffle(self, b: Any, warp_tile: tuple[int, int] | None = None) -> Preshuffled:
        """Reorders a (K, N) or (groups, K, N) array, once, for `gemm` or `grouped_gemm`."""
        dtype = adapter_for(b).view("b", b, b).dtype
        variants = (v for v in variants_of(self._binary_for(b)).values() if v["input"] == dtype)
        held = {tuple(variant["preshuffle"]) for variant in variants} - {()}
        fitting = held if warp_tile is None else held & {tuple(warp_tile)}
        if not fitting:
            raise UnsupportedError(
                f"preshuffle: for {dtype}, this library has the warp tiles {sorted(held)}"
            )
        if len(fitting) > 1:
            raise OperandError(f"preshuffle: pass warp_tile=, as one of {sorted(held)}")
        [chosen] = fitting
        return Preshuffled(shuffle(b, *chosen), chosen)

    def elementwise(
        self, op: str, x: Any, *others: Any, out: Any = None, out_dtype: Any = None
    ) -> Any:
        """`op` is convert, square or add. The output has x's type, unless it is given."""
        settings = (op, _type_named(out_dtype))
        return self._call("elementwise", (x, *others, out), (len(others) + 1,), settings)[0]

    def attention(
        self,
        q: Any,
        k: Any,
        v: Any,
        causal: bool = False,
        scale: float | None = None,
        *,
        lengths: Any = None,
        page_table: Any = None,
        return_lse: bool = False,
        mask: Any = None,
        out: Any = None,
        kernel: str | None = None,
        options: str | None = None,
    ) -> Any:
        """Returns softmax(scale * q k') v, for arrays of (batch, tokens, heads, head_dim).

        With int32 `lengths`, k and v are a cache of which each sequence uses that many tokens. With
        a `page_table` too, they are (pages, page_size, heads, head_dim). With `return_lse`, the
        result is the output and the log-sum-exp.
        """
        if mask is not None:
            raise UnsupportedError("mask: attention has only causal= and lengths=, and no other")
        arrays = (q, k, v, lengths, page_table, out, None)
        settings = (causal, scale, kernel, options, bool(return_lse))
        outputs = self._call("attention", arrays, (5, 6) if return_lse else (5,), settings)
        return tuple(outputs) if return_lse else outputs[0]

    def run(
        self,
        operation: str,
        first: Any,
        *rest: Any,
        kernel: str | None = None,
        options: str | None = None,
        **scalars: float,
    ) -> Any:
        """Runs any operation on its tensors, in their order, with its scalars by name.

        Returns the output, or a tuple of several. Where the operation was declared, outputs at the
        end of the list may be left out, and are then allocated.
        """
        given = len(rest) + 1
        count, written = self._roles.get(operation, (given, (given - 1,)))
        arrays = (first, *rest, *[None] * (count - given))
        settings = (operation, kernel, options, tuple(scalars), *scalars.values())
        outputs = self._call("run", arrays, written, settings)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


join_pytorch_when_imported()
