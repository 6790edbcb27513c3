"""What the tools' formats have in common: switches, numbers, and BLAS's column-major convention."""

from gemmery.contracts.problem_formats import Record, dtype_called
from gemmery.operations.gemm.fusion import LAYERS, parts_in

# C = A B in column-major order is C^T = B^T A^T in row-major order. So a BLAS call's m is our N,
# its n is our M, and its A is our B.
BLAS_SIZES = {"m": "n", "n": "m"}
_ORDER_BY_TRANSPOSITION = {"n": "r", "t": "c", "c": "c"}
_SWITCHES = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "y"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "n", "none"), False),
}


def switch(text: str | None) -> bool | None:
    """Reads a cell as on or off, or gives None if it is neither."""
    return _SWITCHES.get((text or "").lower())


def number(text: str | None) -> float | None:
    try:
        return float((text or "").replace(",", "."))
    except ValueError:
        return None


def layer_of(record: Record) -> dict[str, str]:
    """The needs that Gemmery's own columns state. Any other value in them is left alone."""
    needs = bias_of(record)
    if (has_residual := switch(record.get("residual"))) is not None:
        needs["residual"] = "yes" if has_residual else "no"
    if activation := record.get("activation", "").lower():
        needs["activation"] = "none" if switch(activation) is False else activation
    if "+" in (parts := record.get("parts", "")):
        needs["parts"] = "+".join(map(str, parts_in(parts)))
    if (variant := record.get("variant", "").lower()) in ("none", *LAYERS):
        needs["variant"] = variant
    return needs


def bias_of(record: Record) -> dict[str, str]:
    """The need that the column `bias` states, if it states one."""
    has_bias = switch(record.get("bias"))
    return {} if has_bias is None else {"bias": "yes" if has_bias else "no"}


def blas_layout(record: Record) -> str:
    try:
        a, b = (_ORDER_BY_TRANSPOSITION[record.get(k, "n").lower()] for k in ("transb", "transa"))
    except KeyError as error:
        raise ValueError(f"transA and transB are N or T, not {error}") from None
    return f"{a}{b}r"


def dense_keys(record: Record) -> set[str]:
    """The leading dimensions and batch strides of a BLAS call that say its matrices are dense."""
    m, n, k = (number(record.get(size)) or 0 for size in "mnk")
    layout = blas_layout(record)
    dense = {
        "lda": k if layout[1] == "c" else m, "ldb": n if layout[0] == "c" else k, "ldc": m,
        "ldd": m, "stride_a": m * k, "stride_b": n * k, "stride_c": m * n, "stride_d": m * n,
    }  # fmt: skip
    keys = {key for key, value in dense.items() if number(record.get(key)) == value}
    if number(record.get("batch_count", "1")) == 1:
        keys |= {key for key in dense if key.startswith("stride")}
    return keys


def blas_obstacle(record: Record, a_type: str, b_type: str) -> str:
    if 0 in [number(record.get(size)) for size in ("m", "n", "k", "batch_count")]:
        return "a size is 0"
    if (dtype_called(a_type) or a_type) != (dtype_called(b_type) or b_type):
        return f"A and B have different dtypes, {a_type} and {b_type}"
    return "" if dtype_called(a_type) else f"there is no dtype {a_type}"
