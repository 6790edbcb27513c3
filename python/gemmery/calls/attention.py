"""`Library.attention`. The kernels check the shapes, so that C and Python agree."""

import functools
from numbers import Integral, Real
from typing import Any

from ..runtime.abi import ABSENT, Binary, View, declared_arguments
from ..runtime.errors import OperandError, UnsupportedError
from ..runtime.plans import Arrays, Call, describes
from .caller import Caller
from .kernels import Kernel, find_kernels

HEAD_DIMS = (64, 96, 128, 192, 256)  # of the variants, each of which takes smaller heads too
NO_WINDOW = (-1, -1)
# The call's arrays. A program that was exported before there were masks has only the first seven.
_ARRAYS = (
    *("q", "k", "v", "lengths", "page_table", "out", "lse"),
    *("sinks", "cu_seqlens_q", "cu_seqlens_k", "starts", "q_offsets"),
)
_OUT, _LSE = 5, 6
_OF_A_LAYER = ("q", "k", "v", "sinks", "starts", "lengths", "q_offsets")  # and then its output
_OF_A_CACHE = ("lengths", "page_table", "starts", "q_offsets")
_ALIGNMENT = 16  # bytes, which TMA needs of an address and of each stride
_WIDEST_SPAN = 2**30


class AttentionCalls(Caller):
    """The method for attention."""

    def attention(
        self,
        q: Any,
        k: Any,
        v: Any,
        causal: bool = False,
        scale: float | None = None,
        *,
        window_size: tuple[int, int] = NO_WINDOW,
        softcap: float = 0.0,
        sinks: Any = None,
        starts: Any = None,
        lengths: Any = None,
        q_offsets: Any = None,
        cu_seqlens_q: Any = None,
        cu_seqlens_k: Any = None,
        page_table: Any = None,
        return_lse: bool = False,
        mask: Any = None,
        out: Any = None,
        kernel: str | None = None,
        options: str | None = None,
    ) -> Any:
        """Returns softmax(scale * q k') v, for arrays of (batch, tokens, heads, head_dim).

        Sequence i has the keys `starts[i]:lengths[i]`. Its last query stands at its last key, or
        else its first query at key `q_offsets[i]`. A query sees `window_size` keys to its left and
        right, where -1 is all. `sinks` has a logit for each head, which joins the denominator.

        With a `page_table`, k and v are (pages, page_size, heads, head_dim). Arrays that
        `cu_seqlens_q` or `cu_seqlens_k` packs are (tokens, heads, head_dim). With `return_lse`, the
        result is the output and the log-sum-exp.
        """
        if mask is not None:
            raise UnsupportedError(
                "mask: attention has only causal=, window_size=, starts=, lengths= and cu_seqlens"
            )
        if sinks is not None:
            sinks = in_fp32(sinks)
        if isinstance(window_size, list):
            window_size = tuple(window_size)
        arrays = (
            q, k, v, lengths, page_table, out, None,
            sinks, cu_seqlens_q, cu_seqlens_k, starts, q_offsets,
        )  # fmt: skip
        settings = (causal, scale, kernel, options, bool(return_lse), window_size, softcap)
        outputs = self._call("attention", arrays, (5, 6) if return_lse else (5,), settings)
        return tuple(outputs) if return_lse else outputs[0]


def in_fp32(sinks: Any) -> Any:
    """Models keep their sinks in 16 bits. Anything but an array is left for the checks to name."""
    if hasattr(sinks, "float"):
        return sinks.float()
    return sinks.astype("float32", copy=False) if hasattr(sinks, "astype") else sinks


@describes("attention")
def _attention(
    binary: Binary,
    arrays: Arrays,
    causal: bool,
    scale: float | None,
    kernel: str | None,
    options: str | None,
    return_lse: bool,
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
) -> Call:
    given = {name: at for at, name in enumerate(_ARRAYS[: len(arrays)]) if arrays.has(at)}
    scalars = _scalars(causal, scale, window_size, softcap)
    packs_q, packs_k = "cu_seqlens_q" in given, "cu_seqlens_k" in given
    views = {
        name: _heads(binary, arrays, at, packs_k if at else packs_q)
        for at, name in enumerate("qkv")
    }
    views |= _small_inputs(arrays, given)
    q = views["q"]
    chosen = _variant_for(binary, q, causal, _cache_for(given), kernel)
    views["out"] = _batched(arrays.output("out", _OUT, q.shape[packs_q:], q.dtype), packs_q)
    if return_lse:
        shape = (q.shape[0], q.shape[2], q.shape[1])[packs_q:]
        views["lse"] = _batched(arrays.output("lse", _LSE, shape, "fp32"), packs_q)
    return _call_of(chosen, views, scalars)._replace(kernel=kernel, options=options)


@describes("layer_attention")
def _layer_attention(
    binary: Binary,
    arrays: Arrays,
    causal: bool,
    scale: float | None,
    window_left: int,
    softcap: float | None,
    cache: str,
) -> Call:
    """A model's call, in which q, k and v are (batch, heads, tokens, head_dim), as for sdpa."""
    views = {}
    for at, name in enumerate("qkv"):
        view = _heads(binary, arrays, at, is_packed=False)
        shape, strides = ((x[0], x[2], x[1], x[3]) for x in (view.shape, view.strides))
        views[name] = view._replace(shape=shape, strides=strides)
    views |= _small_inputs(arrays, {x: at for at, x in enumerate(_OF_A_LAYER) if arrays.has(at)})
    q = views["q"]
    views["out"] = arrays.output("out", len(_OF_A_LAYER), q.shape, q.dtype)
    scalars = _scalars(causal, scale, (window_left, -1), softcap)
    return _call_of(_variant_for(binary, q, causal, cache, None), views, scalars)


def _variant_for(binary: Binary, q: View, causal: bool, cache: str, forced: str | None) -> Kernel:
    # A single query sees the same keys under either mask, unless a cache's q_offsets place it.
    either = None if q.shape[1] == 1 else bool(causal)
    forced = forced if isinstance(forced, str) else None  # `describe` names any other type.
    return choose_variant(binary, q.dtype, int(q.shape[3]), either, cache, forced)


def _small_inputs(arrays: Arrays, given: dict[str, int]) -> dict[str, View]:
    """The views of the offsets, the page table and the sinks."""
    views = {}
    for name, at in given.items():
        if name not in ("q", "k", "v", "out"):
            view = arrays.view(name, at)
            views[name] = arrays.contiguous(at) if view.shape and view.strides[-1] != 1 else view
    return views


def _call_of(chosen: Kernel, views: dict[str, View], scalars: dict[str, Any]) -> Call:
    if scalars["scale"] is None:
        scalars["scale"] = int(views["q"].shape[3]) ** -0.5
    operands = [views.pop(tensor["name"], ABSENT) for tensor in chosen.tensors]
    while operands[-1] is ABSENT:
        operands.pop()
    dtypes = {scalar["name"]: scalar["dtype"] for scalar in chosen.scalars}
    if lacking := [*views, *(x for x in scalars.keys() - {"causal", *dtypes} if scalars[x])]:
        what = "window_size" if lacking[0].endswith("_span") else lacking[0]
        raise UnsupportedError(f"mask: this release is older than {what}=; package it again")
    arguments = declared_arguments(dtypes, {name: scalars[name] for name in dtypes})
    return Call(chosen.operation, operands, arguments)


def _scalars(causal: Any, scale: Any, window_size: Any, softcap: Any) -> dict[str, Any]:
    if not isinstance(causal, Real) or causal not in (False, True):
        raise OperandError(f"mask: causal is {causal!r:.60}, and must be True or False")
    for name, number in (("scale", scale), ("softcap", softcap)):
        if not isinstance(number, Real | None):
            raise OperandError(f"{name}: it is {number!r:.60}, and must be a number or None")
    sides = NO_WINDOW if window_size is None else window_size
    is_pair = isinstance(sides, tuple) and len(sides) == 2
    if not is_pair or not all(isinstance(side, Integral) and int(side) >= -1 for side in sides):
        raise OperandError(
            f"window_size: it is {sides!r:.60}, and must be (left, right), each -1 or more"
        )
    left, right = (min(int(side) + 1, _WIDEST_SPAN) for side in sides)
    floats = {"scale": scale if scale is None else float(scale), "softcap": float(softcap or 0)}
    return {"causal": 1 if causal else 0, "left_span": left, "right_span": right, **floats}


def _cache_for(given: dict[str, int]) -> str:
    of_a_cache = [name for name in _OF_A_CACHE if name in given]
    if "cu_seqlens_k" in given:
        if "cu_seqlens_q" not in given:
            raise OperandError("cu_seqlens_q: cu_seqlens_k needs them too")
        if of_a_cache:
            raise OperandError(f"cu_seqlens_k: packed keys take no {of_a_cache[0]}")
        return "none"
    if "page_table" in given and "lengths" not in given:
        raise OperandError("lengths: a page_table needs them too")
    if "page_table" in given:
        return "paged"
    return "contiguous" if of_a_cache or "cu_seqlens_q" in given else "none"


def _batched(view: View, is_packed: bool) -> View:
    """The kernels take packed tokens as a batch of one."""
    return view._replace(shape=(1, *view.shape), strides=(0, *view.strides)) if is_packed else view


def _heads(binary: Binary, arrays: Arrays, at: int, is_packed: bool) -> View:
    """The view of q, k or v, or of a copy if the kernels cannot address it in place."""
    view = arrays.view(name := _ARRAYS[at], at)
    if len(view.shape) != 4 - is_packed:
        axes = "tokens, heads, head_dim"
        wanted = f"({axes}), since it is packed" if is_packed else f"(batch, {axes})"
        raise OperandError(f"rank: {name} has rank {len(view.shape)}, and must be {wanted}")
    outer = [s for n, s in zip(view.shape[:-1], view.strides, strict=False) if n != 1]
    is_aligned = binary.arch == "cpu" or all(
        offset % _ALIGNMENT == 0 for offset in (view.address, *(s * 2 for s in outer))
    )
    if not (view.strides[-1] == 1 and is_aligned and all(stride >= 0 for stride in outer)):
        view = arrays.contiguous(at)
    return _batched(view, is_packed)


def takes_masks(kernel: Kernel) -> bool:
    """False for an older release, which has only the causal mask, lengths and whole heads."""
    return any(scalar["name"] == "softcap" for scalar in kernel.scalars)


@functools.lru_cache(maxsize=256)
def choose_variant(
    binary: Binary, dtype: str, head_dim: int, causal: bool | None, cache: str, forced: str | None
) -> Kernel:
    """A kernel of the variant with the smallest heads that serves the call."""
    if not find_kernels(binary, "attention"):
        raise UnsupportedError(
            f"operation: this library for {binary.arch} has no attention; "
            "`scons sweep=attention package` builds it for sm_90a and cpu"
        )
    if head_dim % 8 or not 0 < head_dim <= HEAD_DIMS[-1]:
        raise UnsupportedError(
            f"head_dim: it is {head_dim}, and attention takes multiples of 8 up to {HEAD_DIMS[-1]}"
        )
    # A variant with a cache takes either mask.
    found = find_kernels(
        binary, "attention", causal=causal if cache == "none" else None, cache=cache
    )
    kernels = [
        each
        for each in found
        if each.variant["head_dim"] == head_dim
        or (each.variant["head_dim"] > head_dim and takes_masks(each))
    ]
    if not kernels:
        least = next(size for size in HEAD_DIMS if size >= head_dim)
        variant = f"head_dim: {least}, causal: {str(bool(causal)).lower()}, cache: {cache}"
        raise UnsupportedError(
            f"operation: this library lacks the variant {{{variant}}} of attention"
        )
    fitting = [x for x in kernels if x.name == forced] or [x for x in kernels if x.dtype == dtype]
    if fitting:
        return min(fitting, key=lambda each: (each.variant["head_dim"], each.variant["causal"]))
    dtypes = sorted({each.dtype for each in kernels})
    raise UnsupportedError(f"dtype: q is {dtype}; this library has {', '.join(dtypes)}")
