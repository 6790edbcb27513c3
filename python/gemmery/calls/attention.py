"""Describes a call of `attention`. The kernels check the shapes, so that C and Python agree."""

from numbers import Real

from ..runtime.abi import Binary, View, declared_arguments
from ..runtime.errors import OperandError, UnsupportedError
from ..runtime.plans import Arrays, Call, describes
from .operands import Settings, check_settings

HEAD_DIMS = (64, 128)
_LENGTHS, _PAGE_TABLE, _OUT, _LSE = range(3, 7)  # positions, after those of q, k and v
_ALIGNMENT = 16  # bytes, which TMA needs of an address and of each stride


def operation_name(head_dim: int, causal: bool, cache: str) -> str:
    """With a cache, the mask is an argument of the call and no part of the name."""
    suffixes = {"none": "_causal" if causal else "", "contiguous": "_cached", "paged": "_paged"}
    return f"attention_h{head_dim}{suffixes[cache]}"


def dtypes_of(binary: Binary, operation: str) -> set[str]:
    return {each["dtype"] for each in binary.traits.values() if each["operation"] == operation}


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
    check_settings(Settings(kernel=kernel, options=options))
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
    """One that the kernels could not address is copied."""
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


def _operation(
    binary: Binary, q: View, head_dim: int, causal: bool, cache: str, kernel: str | None
) -> str:
    held = {each["operation"] for each in binary.traits.values()}
    if not any(name.startswith("attention_h") for name in held):
        raise UnsupportedError(
            f"operation: this library for {binary.arch} has no attention; "
            "`scons sweep=attention package` builds it for sm_90a and cpu"
        )
    names = [operation_name(head_dim, causal, cache)]
    if q.shape[1] == 1:  # One query sees every key, whatever the mask.
        names = [operation_name(head_dim, each, cache) for each in (False, True)]
    if kernel in binary.traits and binary.traits[kernel]["operation"] in names:
        return str(binary.traits[kernel]["operation"])
    for name in names:
        if q.dtype in dtypes_of(binary, name):
            return name
    if dtypes := sorted(dtype for name in names for dtype in dtypes_of(binary, name)):
        raise UnsupportedError(f"dtype: q is {q.dtype}; this library has {', '.join(dtypes)}")
    raise UnsupportedError(
        "operation: this library lacks the variant "
        f"{{head_dim: {head_dim}, causal: {str(causal).lower()}, cache: {cache}}} of attention"
    )
