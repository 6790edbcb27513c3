"""`Library.attention`. The kernels check the shapes, so that C and Python agree."""

from numbers import Real
from typing import Any

from ..runtime.abi import Binary, View, declared_arguments
from ..runtime.errors import OperandError, UnsupportedError
from ..runtime.plans import Arrays, Call, describes
from .caller import Caller
from .kernels import Kernel, find_kernels

HEAD_DIMS = (64, 128)
_LENGTHS, _PAGE_TABLE, _OUT, _LSE = range(3, 7)  # positions, after those of q, k and v
_ALIGNMENT = 16  # bytes, which TMA needs of an address and of each stride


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


@describes("attention")
def _attention(
    binary: Binary,
    arrays: Arrays,
    causal: bool,
    scale: float | None,
    kernel: str | None,
    options: str | None,
    return_lse: bool,
) -> Call:
    if not isinstance(causal, Real) or causal not in (False, True):
        raise OperandError(f"mask: causal is {causal!r:.60}, and must be True or False")
    if not isinstance(scale, Real | None):
        raise OperandError(f"scale: it is {scale!r:.60}, and must be a number or None")
    q, k, v = (_heads(binary, arrays, position, name) for position, name in enumerate("qkv"))
    batch, q_len, heads, _ = q.shape
    head_dim = int(q.shape[3])
    if head_dim not in HEAD_DIMS:
        raise UnsupportedError(f"head_dim: it is {head_dim}, and attention takes 64 or 128")
    if arrays.has(_PAGE_TABLE) and not arrays.has(_LENGTHS):
        raise OperandError("lengths: a page_table needs them too")
    cache = "paged" if arrays.has(_PAGE_TABLE) else "contiguous" if arrays.has(_LENGTHS) else "none"
    operation = _operation(binary, q, head_dim, bool(causal), cache, kernel)

    operands = [q, k, v]
    for position, name in ((_LENGTHS, "lengths"), (_PAGE_TABLE, "page_table")):
        if view := arrays.optional(name, position):
            is_strided = view.shape and view.strides[-1] != 1
            operands.append(arrays.contiguous(position) if is_strided else view)
    operands.append(arrays.output("out", _OUT, q.shape, q.dtype))
    if return_lse:
        operands.append(arrays.output("lse", _LSE, (batch, heads, q_len), "fp32"))
    dtypes = {"scale": "fp32"} | ({} if cache == "none" else {"causal": "int32"})
    values = {"scale": head_dim**-0.5 if scale is None else float(scale), "causal": int(causal)}
    arguments = declared_arguments(dtypes, {name: values[name] for name in dtypes})
    return Call(operation, operands, arguments, kernel, options)


def _heads(binary: Binary, arrays: Arrays, position: int, name: str) -> View:
    """The view of q, k or v, or of a copy if the kernels cannot address it in place."""
    view = arrays.view(name, position)
    if len(view.shape) != 4:
        raise OperandError(
            f"rank: {name} has rank {len(view.shape)}, and must be (batch, tokens, heads, head_dim)"
        )
    outer = [s for n, s in zip(view.shape[:3], view.strides, strict=False) if n != 1]
    is_aligned = binary.arch == "cpu" or all(
        offset % _ALIGNMENT == 0 for offset in (view.address, *(s * 2 for s in outer))
    )
    if view.strides[3] == 1 and is_aligned and all(stride >= 0 for stride in outer):
        return view
    return arrays.contiguous(position)


def attention_kernels(
    binary: Binary, head_dim: int, causal: bool | None, cache: str, forced: str | None = None
) -> list[Kernel]:
    """The kernels of one variant, in every dtype. Those for a cache take either mask."""
    causal = causal if cache == "none" else None
    return find_kernels(
        binary, "attention", forced=forced, head_dim=head_dim, causal=causal, cache=cache
    )


def _operation(
    binary: Binary, q: View, head_dim: int, causal: bool, cache: str, forced: str | None
) -> str:
    if not find_kernels(binary, "attention"):
        raise UnsupportedError(
            f"operation: this library for {binary.arch} has no attention; "
            "`scons sweep=attention package` builds it for sm_90a and cpu"
        )
    # A single query sees every key, so either mask serves it.
    kernels = attention_kernels(
        binary, head_dim, None if q.shape[1] == 1 else causal, cache, forced
    )
    if not kernels:
        raise UnsupportedError(
            "operation: this library lacks the variant "
            f"{{head_dim: {head_dim}, causal: {str(causal).lower()}, cache: {cache}}} of attention"
        )
    if fitting := [each for each in kernels if each.dtype == q.dtype or each.name == forced]:
        return min(fitting, key=lambda each: each.variant["causal"]).operation
    dtypes = sorted({each.dtype for each in kernels})
    raise UnsupportedError(f"dtype: q is {q.dtype}; this library has {', '.join(dtypes)}")
