"""AITER's tables of shapes, tuned or not. They are row-major, with the weight as N by K."""

from gemmery.contracts.problem_formats import Record, Translation, dtype_called
from gemmery.operations.gemm.shape_files import cells

_MARKS = frozenset(
    ("cu_num", "kernelid", "solidx", "libtype", "q_dtype_w", "outdtype", "scaleab", "bpreshuffle")
)
# These columns describe the device and the kernel that AITER's tuner chose.
_INERT = frozenset((
    "gfx", "cu_num", "kernelid", "kernelname", "solidx", "libtype", "us", "soltimes", "tflops",
    "bw", "errratio", "err_ratio",
))  # fmt: skip
KEYS = _MARKS | _INERT | {"splitk"}
_LARGEST_EXPONENT = 16


def wrote(record: Record) -> bool:
    """Whether AITER wrote the record. Its untuned batched tables have only B, M, N and K."""
    return not _MARKS.isdisjoint(record) or cells.number(record.get("b")) is not None


def translate(record: Record) -> Translation:
    needs, given = cells.bias_of(record), {}
    settled = {*_INERT, *needs}
    if needs and not _MARKS.isdisjoint(record):
        needs["activation"] = "none"
    obstacle = remark = ""
    if not _MARKS.isdisjoint(record) and "layout" not in record:
        given["layout"] = "rcr"
    if weight_type := record.get("q_dtype_w"):
        given["dtype"] = weight_type
        obstacle = "" if dtype_called(weight_type) else f"there is no dtype {weight_type}"
        settled.add("q_dtype_w")
    if output := dtype_called(record.get("outdtype", "")):
        needs["output"] = output
        settled.add("outdtype")
    for key, need, on, off in (
        ("scaleab", "scales", "tensor or rowcol", "none"),
        ("bpreshuffle", "preshuffle", "yes", "no"),
    ):
        if (is_on := cells.switch(record.get(key))) is not None:
            needs[need] = on if is_on else off
            settled.add(key)
    if "splitk" in record:
        given["split_k"], remark = _parts(record)
        settled.add("splitk")
    renamed = {"b": "batch"} if record.keys().isdisjoint(("batch", "batch_count")) else {}
    return Translation(renamed, given, frozenset(settled), needs, obstacle, remark)


def _parts(record: Record) -> tuple[str, str]:
    """Reads splitK, which is an exponent for Composable Kernel's backends and otherwise a count."""
    split = cells.number(record["splitk"])
    # The tables that have no libtype are Composable Kernel's, but for those with an outdtype.
    library = record.get("libtype", "asm" if "outdtype" in record else "ck").lower()
    if split is None or split < 0 or split % 1:
        raise ValueError(f"splitK is {record['splitk']!r:.40}, and not a whole number from 0 up")
    if not library.startswith("ck") and ("libtype" in record or "kernelid" not in record):
        return str(max(int(split), 1)), ""
    if split > _LARGEST_EXPONENT:
        raise ValueError(f"AITER's splitK is an exponent, so {split:g} is too many parts")
    remark = "AITER's splitK is read as an exponent: 0 is no split, and 3 is eight parts"
    return str(2 ** int(split)), remark
